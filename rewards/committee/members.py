"""A judge's seat on a committee: its scale, its weight and its veto."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from collab_rlhf.errors import JudgeError
from collab_rlhf.rewards.judge import Judge, Verdict
from collab_rlhf.rewards.judges.functions import as_judge
from collab_rlhf.settings import Checked, Finite, NonNegative, Positive

# In standard deviations. With a lowest score, an abstention can be given a value that no real
# verdict goes below.
LIMIT = 5.0


def limited(deviations: Any) -> Any:
    """No lower than −LIMIT. Past +LIMIT it grows slowly, so a better response still earns more."""
    return np.clip(deviations, -LIMIT, LIMIT) + np.log1p(np.maximum(deviations - LIMIT, 0))


def center_and_scale(values: Sequence[float] | np.ndarray) -> tuple[float, float]:
    """The mean and deviation. Values that never vary keep their own units."""
    deviation = float(np.std(values))
    return float(np.mean(values)), deviation if deviation > 1e-6 else 1.0


def _half_gap(scores: np.ndarray, usual: float) -> float | None:
    """Half the typical distance from `usual`, of the scores that differ from it."""
    gaps = (scores - usual)[np.abs(scores - usual) > 1e-6]
    return float(np.sqrt(np.mean(gaps**2)) / 2) if len(gaps) else None


@dataclass(eq=False)
class Scaled(Checked):
    """A judge whose scores are read as (score − center) / scale."""

    judge: Any  # a `Judge`, or a function, which is made one
    _: KW_ONLY
    center: Finite | None = None  # calibration sets these two, unless they are given
    scale: Positive | None = None
    provisional: bool = False  # every score so far was `center`; the first other sets the scale

    def __post_init__(self) -> None:
        self.judge = as_judge(self.judge)
        super().__post_init__()

    @property
    def name(self) -> str:
        return self.judge.name

    @property
    def calibrated(self) -> bool:
        return self.center is not None and self.scale is not None

    def calibrate(self, verdicts: Sequence[Verdict]) -> float:
        """Gives the share of a unit variance that these verdicts were too alike to show.

        Where most scores are one value, their deviation says only how rare the others are. Such a
        member gets the scale that it would have if half its scores were the others.
        """
        scores = [verdict.score for verdict in verdicts if verdict.score is not None]
        if not scores and (failed := [verdict for verdict in verdicts if verdict.abstained]):
            raise JudgeError(f"The judge {self.name!r} gave no score at all: {failed[-1].reason}")
        center, scale = center_and_scale(scores or [0.0])
        values, counts = np.unique(scores or [0.0], return_counts=True)
        unseen = 0.0
        if self.scale is None and 2 * counts.max() > len(scores):
            half_gap = _half_gap(np.array(scores), values[counts.argmax()])
            deviation = float(np.std(scores or [0.0]))
            self.provisional = half_gap is None and self.center is None
            scale = max(deviation, half_gap or 0.5)
            unseen = 1 - (deviation / scale) ** 2
        self.center = center if self.center is None else self.center
        self.scale = scale if self.scale is None else self.scale
        return unseen

    def scaled(self, verdicts: Sequence[Verdict]) -> np.ndarray:
        """NaN where there is no score."""
        scores = np.array([verdict.score for verdict in verdicts], dtype=float)
        if self.provisional and (half_gap := _half_gap(scores, self.center or 0.0)):
            self.scale, self.provisional = half_gap, False
        return self.in_deviations(scores)

    def in_deviations(self, scores: np.ndarray) -> np.ndarray:
        return limited((scores - self.center) / self.scale)


@dataclass(eq=False)
class Member(Scaled):
    weight: NonNegative = 1.0
    _: KW_ONLY
    veto_below: Finite | None = None  # in the judge's own units
    enough: Finite | None = None  # in the same units: a higher score counts as this one
    floor: Finite | None = None  # and so is this: it gains weight while its mean score is lower
    # Under a soft AND, a member is content from about `bar` up, and `sharpness` is how abruptly.
    bar: Finite = 0.0
    sharpness: Positive = 1.0

    def in_deviations(self, scores: np.ndarray) -> np.ndarray:
        counted = scores if self.enough is None else np.minimum(scores, self.enough)
        return super().in_deviations(counted)

    @property
    def scaled_floor(self) -> float | None:
        return None if self.floor is None else float(self.in_deviations(np.array(self.floor)))

    def vetoes(self, verdict: Verdict) -> bool:
        """An abstention might have been a veto, so it is one."""
        if self.veto_below is None or not verdict.applies:
            return False
        return verdict.score is None or verdict.score < self.veto_below


MemberLike = Member | Judge | Callable[..., Any]
