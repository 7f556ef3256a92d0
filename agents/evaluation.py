"""Scoring a policy on held-out prompts, with the two guards that a score stands beside."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from collab_rlhf import processes
from collab_rlhf.agents.rollout import pieces
from collab_rlhf.backbone import Backbone
from collab_rlhf.envs import TextEnv
from collab_rlhf.envs.codec import Opening
from collab_rlhf.envs.scores import performance
from collab_rlhf.guards import distinct_2, inside_guards
from collab_rlhf.head import Sampling
from collab_rlhf.rewards import Sample
from collab_rlhf.sampling import Generation, real_positions
from collab_rlhf.tokens import unpadded

BATCH = 64


@dataclass
class Evaluation:
    score: float | None  # None where the task has no score
    score_error: float | None  # the standard error over responses
    kl: float
    distinct_2: float
    factors: dict[str, float]
    samples: list[Sample]

    @property
    def inside_guards(self) -> bool:
        return inside_guards(self.kl, self.distinct_2)

    def figures(self) -> dict[str, float | None]:
        shown = ("score", "score_error", "kl", "distinct_2")
        return {name: getattr(self, name) for name in shown} | self.factors


@torch.no_grad()
def total_kl(
    policy: Backbone, reference: Backbone, written: Generation, sampling: Sampling
) -> float:
    """KL(policy ‖ reference) over the whole vocabulary, summed over every response's tokens."""
    total = 0.0
    for piece in pieces(written) if policy is not reference else ():
        real = real_positions(piece.responses)
        ours = policy.head.distributions(piece.of(written.hidden)[real], real[1], sampling)
        theirs = reference.head.distributions(piece.hidden(reference)[real], real[1], sampling)
        for p, q in zip(ours, theirs, strict=True):
            total -= float(q.sub_(p).nan_to_num_(0.0).mul_(p.exp_()).sum())
    return total


class Responses(NamedTuple):
    samples: list[Sample]
    tokens: list[list[int]]
    kl: float  # summed over them


Respond = Callable[[list[Opening], torch.Generator], Responses]


def sampled(policy: Backbone, reference: Backbone, env: TextEnv) -> Respond:
    """Responses at temperature 1 from the whole vocabulary."""

    def respond(openings: list[Opening], generator: torch.Generator) -> Responses:
        written, samples = env.codec.respond(policy, openings, generator)
        if policy.head is not reference.head:  # another model, with a trunk of its own
            written.trunk = None
        kl = total_kl(policy, reference, written, env.text.sampling())
        return Responses(samples, unpadded(written.responses), kl)

    return respond


def evaluate(
    policy: Backbone,
    reference: Backbone,
    env: TextEnv,
    split: str = "test",
    episodes: int | None = None,
    seed: int = 0,
    respond: Respond | None = None,
) -> Evaluation:
    """Score the policy's own responses or those of `respond`: by default, one for every prompt.

    It has randomness of its own, so evaluating never changes what training does.
    """
    prompts, device = env.prompts.split(split), policy.compute.device
    order = np.resize(np.random.default_rng(0).permutation(len(prompts)), episodes or len(prompts))
    own = np.array_split(order, processes.count())[processes.index()]
    generator = torch.Generator(device).manual_seed(seed + processes.index())
    respond = respond or sampled(policy, reference, env)
    batches = [
        respond([env.codec.open(prompts[index]) for index in own[start : start + BATCH]], generator)
        for start in range(0, len(own), BATCH)
    ]
    samples = [sample for batch in batches for sample in batch.samples]

    score, error, means = None, None, {}
    if factors := env.task.factors(str(device)):
        shares = processes.gathered([performance(factors, samples)])
        values = {name: np.concatenate([share[name] for share in shares]) for name in shares[0]}
        error = float(values["score"].std() / len(order) ** 0.5)
        means = {name: float(value.mean()) for name, value in values.items()}
        score = means.pop("score")
    batches = processes.gathered(batches)
    kl = sum(batch.kl for batch in batches) / len(order)
    diversity = distinct_2([tokens for batch in batches for tokens in batch.tokens])
    return Evaluation(score, error, kl, diversity, means, [s for b in batches for s in b.samples])
