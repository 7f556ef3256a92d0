"""A reward is a judge that always gives a number, and whose state belongs to one run."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from collab_rlhf.alarm import Alarm
from collab_rlhf.errors import JudgeError
from collab_rlhf.rewards.judge import Judge, Part, Sample, Verdict
from collab_rlhf.rewards.prefixes import prefix_scores
from collab_rlhf.rewards.supervision import MAX_FAILURES, Supervisor, verdicts_of
from collab_rlhf.settings import Count


@dataclass(eq=False, kw_only=True)
class Reward(Judge):
    max_failures: Count = MAX_FAILURES  # of one judge, in a row

    def __post_init__(self) -> None:
        super().__post_init__()
        self.supervisor = Supervisor(self.max_failures)
        # Typical responses, which set a scale. An environment supplies its base model's.
        self.typical: Callable[[], Sequence[Sample]] | None = None

    @property
    def __name__(self) -> str:  # TRL logs a reward function under this
        return self.name

    @abstractmethod
    def judge(self, samples: Sequence[Sample]) -> list[Verdict]: ...

    @abstractmethod
    def expected(
        self,
        samples: Sequence[Sample],
        verdicts: Sequence[Verdict],
        every: int,
        means: dict[str, float],
    ) -> np.ndarray:
        """[samples, tokens]: the reward to expect before each token of responses just judged."""

    def check(self, columns: Mapping[str, Any]) -> None:
        for judge in self.judges():
            judge.check(columns)

    def note_progress(self, rollouts: int, share: float) -> None:
        for judge in self.judges():
            judge.note_progress(rollouts, share)

    def prepare(self) -> None:
        """Fit now whatever the first verdict would have to wait for."""

    @abstractmethod
    def judges(self) -> list[Judge]: ...

    def part_names(self) -> list[str]:
        """Of all the parts that a verdict may have."""
        return [judge.name for judge in self.judges()]

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """All that has been fitted, as JSON values."""

    @abstractmethod
    def load_state(self, state: dict[str, Any]) -> None: ...

    def copy(self) -> Self:
        """With state of its own, and the same judges."""
        shared = [*self.judges(), self.typical]
        return copy.deepcopy(self, {id(part): part for part in shared})

    def frozen(self) -> Self:
        """A copy on the scales that it began with, so that its figures can be compared."""
        return self.copy()

    def weights(self) -> dict[str, float]:
        """Each member's share of the vote, where there is one."""
        return {}

    @property
    def alarms(self) -> list[Alarm]:
        """One for each member that the policy has been found to exploit."""
        return []

    def metrics(self) -> dict[str, float]:
        return {
            f"usage/{judge.name}_{name}": value
            for judge in self.judges()
            for name, value in judge.metrics().items()
        }


@dataclass(eq=False)
class NoReward(Reward):
    """For an environment that pays its own."""

    def judges(self) -> list[Judge]:
        return []

    def judge(self, samples: Sequence[Sample]) -> list[Verdict]:
        return [Verdict(0.0)] * len(samples)

    def expected(self, samples: Sequence[Sample], *_: Any) -> np.ndarray:
        return np.zeros((len(samples), max(len(sample.tokens) for sample in samples)))

    def state(self) -> dict[str, Any]:
        return {}

    def load_state(self, state: dict[str, Any]) -> None:
        """It has none."""


@dataclass(eq=False)
class Unscaled(Reward):
    """One judge's scores as they are. An abstention gets less than any score that it has given."""

    sole: Judge

    def __post_init__(self) -> None:
        self.name = self.sole.name
        super().__post_init__()
        self.seen: list[float] = []  # the lowest score and the highest
        self.passing: float | None = None  # for a prompt passed over; by default, the middle score
        self.is_a_cost = False  # it has a negative weight in a sum, so its worst is its highest

    def judges(self) -> list[Judge]:
        return [self.sole]

    def judge(self, samples: Sequence[Sample]) -> list[Verdict]:
        verdicts = self.supervisor.ask(self.name, self.sole.judge, samples)
        self._note(verdicts)
        return [self._rewarded(verdict) for verdict in verdicts]

    def expected(
        self,
        samples: Sequence[Sample],
        verdicts: Sequence[Verdict],
        every: int,
        means: dict[str, float],
    ) -> np.ndarray:
        parts = [verdict.parts[self.name] for verdict in verdicts]
        return prefix_scores(self.sole, samples, parts, every, means[self.name])

    def _note(self, verdicts: Sequence[Verdict]) -> None:
        if scores := self.seen + [v.score for v in verdicts if v.score is not None]:
            self.seen = [min(scores), max(scores)]

    def _in_place_of(self, verdict: Verdict) -> float:
        if not verdict.abstained:
            return sum(self.seen) / 2 if self.passing is None else self.passing
        if not self.seen and self.typical is not None:
            self._note(verdicts_of(self.sole.judge, self.typical()))
        if not self.seen:
            raise JudgeError(f"The judge {self.name!r} gave no score at all: {verdict.reason}")
        lowest, highest = self.seen
        margin = highest - lowest or 1.0
        return highest + margin if self.is_a_cost else lowest - margin

    def _rewarded(self, verdict: Verdict) -> Verdict:
        score = self._in_place_of(verdict) if verdict.score is None else verdict.score
        part = Part(
            verdict.score, None, 1.0, score, verdict.reason, verdict.abstained, verdict.spans
        )
        return replace(verdict, score=score, applies=True, parts={self.name: part})

    def state(self) -> dict[str, Any]:
        return {"seen": self.seen}

    def load_state(self, state: dict[str, Any]) -> None:
        self.seen = state["seen"]
