"""Scoring a policy on held-out prompts, with the two guards that a score stands beside."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from collab_rlhf import processes
from collab_rlhf.agents import kl
from collab_rlhf.agents.batch import Batch
from collab_rlhf.envs import TextEnv
from collab_rlhf.envs.scores import performance
from collab_rlhf.episode import Episode, Prompt
from collab_rlhf.guards import Guards, distinct_2
from collab_rlhf.models.backbone import Backbone
from collab_rlhf.rewards import Sample
from collab_rlhf.sampling.sampler import Sampler

BATCH = {"cpu": 64, "cuda": 256}


@dataclass
class Evaluation:
    score: float | None  # None where the task has no score
    score_error: float | None  # the standard error over responses
    kl: float | None  # None where the model that it began as is not known
    distinct_2: float
    factors: dict[str, float]
    samples: list[Sample]
    guards: Guards | None

    @property
    def inside_guards(self) -> bool | None:
        if self.guards is None or self.kl is None:
            return None
        return self.guards.hold(self.kl, self.distinct_2)

    def metrics(self) -> dict[str, float | None]:
        shown = ("score", "score_error", "kl", "distinct_2")
        return {name: getattr(self, name) for name in shown} | self.factors


# From prompts to their episodes, and the KL of each.
Respond = Callable[[list[Prompt], torch.Generator], tuple[list[Episode], list[float]]]


def sampled(policy: Backbone, reference: Backbone, env: TextEnv) -> Respond:
    """At temperature 1 from the whole vocabulary."""

    def respond(
        prompts: list[Prompt], generator: torch.Generator
    ) -> tuple[list[Episode], list[float]]:
        sampler = Sampler(policy, env.text.sampling(), generator)
        batch = Batch.of(episodes := env.play(prompts, sampler), sampler)
        if policy.head is not reference.head:  # another model, with a trunk of its own
            batch.trunk = None
        return episodes, kl.exact(policy, reference, batch, sampler.sampling)

    return respond


def evaluate(
    policy: Backbone,
    reference: Backbone | None,
    env: TextEnv,
    split: str = "test",
    episodes: int | None = None,
    seed: int = 0,
    respond: Respond | None = None,
) -> Evaluation:
    """Score the policy's own responses or those of `respond`: by default, one for every prompt.

    Each prompt counts the same, however many responses it got.
    It has randomness of its own, so evaluating never changes what training does.
    """
    prompts, device = env.prompts.split(split), policy.compute.device
    order = np.resize(np.random.default_rng(0).permutation(len(prompts)), episodes or len(prompts))
    own = np.array_split(order, processes.count())[processes.index()]
    generator = torch.Generator(device).manual_seed(seed + processes.index())
    respond = respond or sampled(policy, reference or policy, env)
    factors = env.task.factors(str(device))
    with processes.failing_together():
        starts = range(0, len(own), size := BATCH[device.type])
        batches = [respond([prompts[i] for i in own[at : at + size]], generator) for at in starts]
        played = [episode for batch, _ in batches for episode in batch]
        samples = list(map(env.codec.sample, played))
        values: dict[str, Any] = performance(factors, samples) if factors else {}
    values["kl"] = [each for _, kls in batches for each in kls]
    if env.text.max_turns > 1:
        values["turns"] = [len(episode.turn_starts) for episode in played]
    if env.make_turn_env:
        values["turn_env"] = [episode.turn_reward for episode in played]

    shares, weights = processes.gathered([values]), 1 / np.bincount(order)[order]
    values = {name: np.concatenate([share[name] for share in shares]) for name in values}
    means = {name: float(np.average(value, weights=weights)) for name, value in values.items()}
    error = float(values["score"].std() / len(order) ** 0.5) if factors else None
    score, mean_kl = means.pop("score", None), means.pop("kl")
    diversity = distinct_2(processes.gathered([episode.actions for episode in played]))
    samples, guards = processes.gathered(samples), env.task.guards
    return Evaluation(
        score, error, mean_kl if reference else None, diversity, means, samples, guards
    )
