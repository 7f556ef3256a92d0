"""The rewards that the study sets against a task's own committee."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from collab_rlhf.envs import Task
from collab_rlhf.envs.scores import Factor, performance
from collab_rlhf.errors import InputError
from collab_rlhf.experiments.studies.flaws import FLAWS, Flawed
from collab_rlhf.rewards import Committee, Judge, Member, Sample, Senior, Verdict
from collab_rlhf.rewards.committee.joins import Join
from collab_rlhf.rewards.committee.members import center_and_scale


@dataclass(eq=False)
class GDPO(Committee):
    """GDPO's normalisation (arXiv 2601.05242): each member's scores, and then their sum.

    PPO has one response to a prompt, so the group is the rollout.
    """

    def _tabulate(self, verdicts: list[list[Verdict]]) -> tuple[np.ndarray, np.ndarray]:
        if not self.calibrated:
            return super()._tabulate(verdicts)
        for member, own in zip(self.members, verdicts, strict=True):
            given = [verdict.score for verdict in own if verdict.score is not None]
            member.center, member.scale = center_and_scale(given or [0.0])
            member.provisional = False
        scores, weights = super()._tabulate(verdicts)
        self.center, self.scale = center_and_scale(self._terms(scores, weights).sum(1))
        return scores, weights

    def frozen(self) -> Self:
        plain = Committee([member.judge for member in self.members], "mean")
        plain.typical = self.typical
        return plain  # type: ignore[return-value]


@dataclass(eq=False)
class TaskScore(Judge):
    """The score itself, which is as far ahead of the members as a senior can be."""

    kind = "senior"
    factors: Sequence[Factor]

    def judge(self, samples: Sequence[Sample]) -> list[float]:
        return performance(self.factors, samples)["score"].tolist()


def _members(task: Task) -> list[Member]:
    if not isinstance(reward := task.reward("committee"), Committee):
        raise InputError("The study needs the task's reward 'committee' as a table of members.")
    return reward.members


def _flawed(flaw: str, join: Join, task: Task) -> Committee:
    members = _members(task)
    return Committee([*members, Flawed(members[0].judge, flaw)], join)


def _advised(task: Task, **options: Any) -> Committee:
    return Committee(_members(task), senior=Senior(TaskScore(task.factors()), **options))


VARIANTS: dict[str, Callable[[Task], Committee]] = {
    "mean": lambda task: Committee(_members(task), "mean"),
    "gdpo": lambda task: GDPO(_members(task), "mean"),
    **{flaw: partial(_flawed, flaw, "balanced") for flaw in FLAWS},
    **{f"{flaw}-mean": partial(_flawed, flaw, "mean") for flaw in FLAWS},
    "senior-all": partial(_advised, budget=1.0),
    "senior-disputed": partial(_advised, budget=0.2),
    "senior-random": partial(_advised, budget=0.2, select="random"),
}
