"""Scales and weights that follow the policy. docs/committee.md gives the reasons for each rule."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from collab_rlhf.rewards.committee import joins
from collab_rlhf.rewards.committee.members import limited

WINDOW = 128  # recent responses, or one rollout if that is more
MIN_RESPONSES = 32  # with fewer, nothing moves
MIN_SPREAD = 0.1  # so that a member that hardly varies is not blown up
FROZEN_SHARE = 0.1  # of the frozen score in a utility, so that a better score always earns more
BEST = 0.975  # the quantile of the base model's scores at which a member is satisfied
GOOD_ENOUGH = 0.1  # a base model that falls no shorter has nothing to learn from a member
MIN_SHORTFALL = 0.03  # so that no member is quite silenced
TOLERANCE = 0.75  # deviations that a mean score may fall below the base model's, given no floor
FLOOR_STEP, MAX_MULTIPLIER = 0.1, 4.0

Table = list[list[float]]  # [responses, members] frozen scaled scores; NaN where there is none


def _columns(table: Table | np.ndarray) -> list[np.ndarray]:
    return [column[~np.isnan(column)] for column in np.transpose(table)]


def spread(values: np.ndarray) -> float:
    return max(float(values.std()), MIN_SPREAD)


def standardised(values: Any, usual: np.ndarray) -> Any:
    return limited((values - usual.mean()) / spread(usual))


def win_rate(scores: np.ndarray, rivals: np.ndarray) -> np.ndarray:
    """The share of `rivals` that each score beats. A tie is half, and so is one with itself."""
    rivals = np.sort(rivals)
    beaten = np.searchsorted(rivals, scores, "left") + np.searchsorted(rivals, scores, "right")
    return np.where(np.isnan(scores), np.nan, (beaten + 1) / (2 * len(rivals) + 2))


def _utility(scores: np.ndarray, recent: np.ndarray) -> np.ndarray:
    return np.log(win_rate(scores, recent)) + FROZEN_SHARE * scores


def need(recent: np.ndarray, base: np.ndarray) -> float:
    """How much a member had to teach the base model, times how much is left.

    Both are shortfalls from the base model's best scores, in shares of the way up from its worst.
    What is left is a root mean square, so that a few bad failures keep a member's weight.
    """
    if not len(recent) or not len(base):
        return MIN_SHORTFALL**2
    worst, best = base.min(), np.quantile(base, BEST)
    if best == worst:  # it hardly varied, so its ends are those seen since
        worst, best = min(worst, recent.min()), max(base.max(), recent.max())
    at_first, left = (np.clip((best - s) / (best - worst or 1), 0, 1) for s in (base, recent))
    shortfalls = at_first.mean() - GOOD_ENOUGH, np.mean(left**2) ** 0.5
    return float(np.prod(np.maximum(shortfalls, MIN_SHORTFALL)))


@dataclass
class Balance:
    """What a committee has seen of the base model, and of the policy lately.

    Until it has seen enough, it leaves scores and weights as they are.
    """

    base: Table = field(default_factory=list)
    recent: Table = field(default_factory=list)
    multipliers: list[float] = field(default_factory=list)  # Lagrange's, of the members' floors

    @property
    def is_moving(self) -> bool:
        return len(self.recent) >= MIN_RESPONSES

    def observe(self, scores: np.ndarray, floors: Sequence[float | None]) -> None:
        """`floors` are scaled, as the scores are."""
        self.recent = (self.recent + scores.tolist())[-max(WINDOW, len(scores)) :]
        self.multipliers = self.multipliers or [0.0] * len(floors)
        columns = zip(_columns(scores), _columns(self.base or self.recent), floors, strict=True)
        for i, (own, base, floor) in enumerate(columns):
            if floor is None and len(base):
                floor = base.mean() - TOLERANCE * spread(base)
            if floor is not None and len(own):
                gap = np.clip((floor - own.mean()) / spread(own), -1, 1)
                step = FLOOR_STEP * gap * min(2 * len(own) / WINDOW, 1)
                self.multipliers[i] = float(np.clip(self.multipliers[i] + step, 0, MAX_MULTIPLIER))

    def utilities(self, scores: np.ndarray, members: Any = slice(None)) -> np.ndarray:
        """A column for each of `members`, with mean 0 and deviation 1 on recent responses."""
        if not self.is_moving:
            return scores.copy()
        columns = []
        for own, recent in zip(scores.T, _columns(np.array(self.recent)[:, members]), strict=True):
            recent = recent if len(recent) else np.zeros(1)
            columns.append(standardised(_utility(own, recent), _utility(recent, recent)))
        return np.column_stack(columns)

    def shares(self, stated: np.ndarray) -> np.ndarray:
        """Of the vote. A member with no weight gets none, whatever becomes of its scores."""
        if not self.is_moving:
            return joins.shares(stated)
        needs = list(map(need, _columns(self.recent), _columns(self.base or self.recent)))
        return joins.shares(joins.shares(stated * needs) + (stated > 0) * self.multipliers)

    def mean(self, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """For each recent response, of its `scores` from the members that judged it."""
        return np.nansum(scores * joins.shares(~np.isnan(self.recent) * weights), 1)
