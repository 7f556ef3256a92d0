"""Using what a run trained: evaluating it, sampling from it and exporting it."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from collab_rlhf import files, models
from collab_rlhf.agents import LMPolicy
from collab_rlhf.agents.checkpoint import read_checkpoint
from collab_rlhf.agents.evaluation import Evaluation, evaluate
from collab_rlhf.backbone import Backbone, load_backbone
from collab_rlhf.devices import resolve_device
from collab_rlhf.envs import TextEnv, TextSpec, TokenSpace
from collab_rlhf.envs.codec import Codec
from collab_rlhf.envs.factory import job_of, make_text_env
from collab_rlhf.envs.prompts import Prompt, Prompts, read_prompts
from collab_rlhf.errors import InputError
from collab_rlhf.experiments.options import Job
from collab_rlhf.experiments.runs import Run, is_run
from collab_rlhf.experiments.training import FINAL_EPISODES


def load_policy(run: Run, device: str = "auto") -> LMPolicy:
    """The run's policy. No reward is built, so none of its judges is needed."""
    if not run.checkpoint.exists():
        raise InputError(f"{run.folder} has no checkpoint yet.")
    recorded = run.record["text"]
    text = TextSpec(**recorded | {"end_tokens": tuple(recorded["end_tokens"])})
    policy = LMPolicy(
        text.observation_space(), TokenSpace(text), lambda _: 0.0, **run.record["policy"]
    )
    policy.load_state_dict(read_checkpoint(run.checkpoint, "policy")[0])
    return policy.to(resolve_device(device))


def text_env_of(job: Job, **overrides: Any) -> TextEnv:
    limits = {"max_new_tokens": job.max_new_tokens, "max_prompt_tokens": job.max_prompt_tokens}
    task = job_of(job.task, job.prompts is not None, **{"model": job.model} | limits | overrides)
    return make_text_env(task, job.prompts, job.eval_prompts, job.prompt_column, job.encoding)


def _frozen(name: str, device: str) -> Backbone:
    return load_backbone(name, models.compute_for(name, device, "auto"))


@dataclass
class Subject:
    """A run's policy or any model, with its reference and the task that it is judged on."""

    policy: Backbone
    reference: Backbone
    env: TextEnv

    @classmethod
    def open(cls, target: str, job: Job) -> Self:
        """`job` holds the user's flags. Its `prompts`, if any, are all held out."""
        if is_run(target):
            run = Run.open(target)
            flags = {k: v for k, v in vars(job).items() if v != getattr(Job, k, None)}
            if job.prompts and run.settings.prompts is None:
                flags["task"] = job.task or run.settings.task or "reviews"
            policy = load_policy(run, job.device)
            flags["model"] = policy.text.model
            env = text_env_of(dataclasses.replace(run.settings, **flags))
            subject = cls(policy.snapshot(), policy.views.reference, env)
        else:
            env = text_env_of(job, model=target)
            base = job.model or job_of(job.task, job.prompts is not None).model
            vocabularies = (models.load_tokenizer(name).get_vocab() for name in (base, target))
            if next(vocabularies) != next(vocabularies):
                if job.model:
                    raise InputError(f"{target!r} and --model {base!r} differ in vocabulary.")
                base = target  # the task's model is no ancestor of this one
            subject = cls(_frozen(target, job.device), _frozen(base, job.device), env)
        if job.prompts and not job.eval_prompts:
            rows = read_prompts(job.prompts, job.prompt_column, job.encoding)
            env.prompts = Prompts(rows, rows, rows)
        return subject

    def evaluate(self, split: str, episodes: int | None, seed: int) -> Evaluation:
        if episodes is not None and episodes < 1:
            raise InputError(f"--episodes must be 1 or more, not {episodes}.")
        episodes = episodes or min(max(len(self.env.prompts.split(split)), 256), FINAL_EPISODES)
        return evaluate(self.policy, self.reference, self.env, split, episodes, seed)


def sample_both(
    run: Run, prompt: str, count: int, seed: int | None, device: str
) -> list[list[str]]:
    """Rows of the prompt as it was read, the base model's response and the policy's."""
    if not prompt.strip() or count < 1:
        raise InputError("Give a prompt that is not empty, and --samples of 1 or more.")
    policy = load_policy(run, device)
    # The task's cut shapes training prompts. A typed prompt is read whole, as far as it fits.
    room = models.context_length(policy.text.model) - policy.text.max_new_tokens
    codec = Codec(dataclasses.replace(policy.text, max_prompt_tokens=room, keep="end"))
    chat = run.record.get("chat", False)
    opening = codec.open(Prompt([{"role": "user", "content": prompt}] if chat else prompt))
    generator = torch.Generator(policy.device)
    generator.seed() if seed is None else generator.manual_seed(seed)
    before, after = (
        codec.respond(backbone, [opening] * count, generator)[1]
        for backbone in (policy.views.reference, policy.snapshot())
    )
    return [[opening.text, b.response, a.response] for b, a in zip(before, after, strict=True)]


def export(run: Run, folder: Path) -> None:
    """Write a plain Hugging Face model and its tokenizer."""
    files.require_vacant(folder)
    policy = load_policy(run, "cpu")
    policy.plain_model().save_pretrained(folder)
    models.plain_tokenizer(policy.model_name).save_pretrained(folder)
