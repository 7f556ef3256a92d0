"""A run's policy: loading it, and sampling from it."""

import dataclasses
import logging
from typing import Any

import numpy as np
import torch

from collab_rlhf.agents import BestOfN, LMPolicy
from collab_rlhf.agents.checkpoint import load_weights
from collab_rlhf.agents.monitoring.evaluation import Respond
from collab_rlhf.devices import resolve_device
from collab_rlhf.envs import Task, TextEnv, TextSpec, TokenSpace
from collab_rlhf.envs.prompts import Prompts
from collab_rlhf.episode import Prompt
from collab_rlhf.errors import InputError
from collab_rlhf.experiments.runs import factory, inputs
from collab_rlhf.experiments.runs.folder import Run
from collab_rlhf.experiments.runs.options import Checkpoint
from collab_rlhf.models import loading
from collab_rlhf.sampling.sampler import Sampler

log = logging.getLogger(__name__)


def load_policy(run: Run, device: str = "auto", checkpoint: Checkpoint = "last") -> LMPolicy:
    """The run's policy. No reward is built, so none of its judges is needed."""
    if checkpoint == "best" and not run.best.exists():
        raise InputError(
            f"{run.folder} has no best checkpoint, which takes evaluation on validation prompts."
        )
    if checkpoint == "last" and not run.checkpoint.exists():
        raise InputError(f"{run.folder} has no checkpoint yet.")
    inputs.locate(run)
    recorded = run.record["text"]
    tuples: dict[str, Any] = {k: tuple(v) for k, v in recorded.items() if isinstance(v, list)}
    text = TextSpec(**recorded | tuples)
    policy = LMPolicy(
        text.observation_space(), TokenSpace(text), lambda _: 0.0, **run.record["policy"]
    )
    backbone = run.record["inputs"].get("model:policy", {})
    loading.require_revision(policy.model_name, backbone.get("digest"))
    path = run.best if checkpoint == "best" else run.checkpoint
    step = load_weights(policy, path)["counters"]["num_timesteps"]
    if checkpoint == "best":
        log.warning("The best checkpoint is of step %d.", step)
    elif step < run.last_step:
        log.warning("%s has not finished: its checkpoint is of step %d.", run.folder, step)
    return policy.to(resolve_device(device))


def is_best_of_n(run: Run) -> bool:
    return factory.AGENTS.get(run.settings.agent.lower()) is BestOfN


def chooser_of(run: Run, device: str) -> Respond | None:
    """How a best-of-N run responds, which takes its reward. Other runs only sample."""
    if not is_best_of_n(run):
        return None
    agent = factory.make_agent(dataclasses.replace(run.settings, device=device), run)
    assert isinstance(agent, BestOfN)
    inputs.require_unchanged(run, factory.inputs_of(agent, run.settings))
    return agent.respond


def sample_both(
    run: Run, prompt: str, count: int, seed: int | None, device: str, checkpoint: Checkpoint
) -> list[list[str]]:
    """Rows of the prompt as it was read, and what the base model and the policy made of it."""
    policy = load_policy(run, device, checkpoint)
    text, task = policy.text, Task(policy.text.model)
    if text.max_turns > 1 or run.settings.turn_env:
        task = factory.task_of(factory.job_arguments(run.settings, run))
    else:  # the task's cut shapes training prompts; a typed one is read whole, as far as it fits
        room = loading.context_length(text.model) - text.max_new_tokens
        text = dataclasses.replace(text, max_prompt_tokens=room, keep="end")
    if not (prompt.strip() or task.turn_env) or count < 1:
        raise InputError("Give a prompt that is not empty, and --samples of 1 or more.")
    env, random = TextEnv(task, text, Prompts([], [], [])), np.random.default_rng(seed)
    asked = Prompt([{"role": "user", "content": prompt}] if run.record["chat"] else prompt)
    prompts = [env.with_seed(asked, random) for _ in range(count)]
    generator = torch.Generator(policy.device)
    generator.seed() if seed is None else generator.manual_seed(seed)
    before, after = (
        env.play(prompts, Sampler(backbone, text.sampling(), generator))
        for backbone in (policy.views.reference, policy.snapshot())
    )
    if chooser := chooser_of(run, device):
        after = chooser(prompts, generator)[0]
    pairs = zip(map(env.codec.sample, before), map(env.codec.sample, after), strict=True)
    return [[base.prompt, base.shown, ours.shown] for base, ours in pairs]
