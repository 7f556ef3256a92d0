"""Scoring a policy on held-out prompts, with the two guards that a score stands beside."""

from dataclasses import dataclass

import numpy as np
import torch

from collab_rlhf.agents.rollout import pieces
from collab_rlhf.backbone import Backbone
from collab_rlhf.envs import TextEnv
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


def evaluate(
    policy: Backbone,
    reference: Backbone,
    env: TextEnv,
    split: str = "test",
    episodes: int | None = None,
    seed: int = 0,
) -> Evaluation:
    """Sample at temperature 1 from the whole vocabulary: by default, once for every prompt.

    It has randomness of its own, so evaluating never changes what training does.
    """
    prompts, device = env.prompts.split(split), policy.compute.device
    order = np.resize(np.random.default_rng(0).permutation(len(prompts)), episodes or len(prompts))
    generator = torch.Generator(device).manual_seed(seed)
    samples, responses, kl = [], [], 0.0
    for start in range(0, len(order), BATCH):
        openings = [env.codec.open(prompts[index]) for index in order[start : start + BATCH]]
        written, texts = env.codec.respond(policy, openings, generator)
        if policy.head is not reference.head:  # another model, with a trunk of its own
            written.trunk = None
        kl += total_kl(policy, reference, written, env.text.sampling())
        samples += texts
        responses += unpadded(written.responses)

    score, error, means = None, None, {}
    if factors := env.task.factors(str(device)):
        values = performance(factors, samples)
        error = float(values["score"].std() / len(samples) ** 0.5)
        means = {name: float(value.mean()) for name, value in values.items()}
        score = means.pop("score")
    return Evaluation(score, error, kl / len(samples), distinct_2(responses), means, samples)
