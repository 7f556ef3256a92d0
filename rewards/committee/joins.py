"""Ways to join members' scaled scores. Each gives one term a member, and the terms are summed."""

import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np
from scipy.special import log_expit

from collab_rlhf.rewards.committee.members import LIMIT, Member

Join = Literal["balanced", "mean", "min", "mean_less_variance", "soft_and"]


def shares(weights: np.ndarray) -> np.ndarray:
    """Each row scaled to sum to 1; a row of zeros stays so."""
    total = weights.sum(-1, keepdims=True)
    return weights / np.where(total > 0, total, 1)


def variance(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Per row, among the members that gave a score."""
    weights = shares(np.where(np.isnan(scores), 0, weights))
    scores = np.nan_to_num(scores)
    mean = (weights * scores).sum(-1, keepdims=True)
    return (weights * (scores - mean) ** 2).sum(-1)


def terms(
    join: Join, scores: np.ndarray, weights: np.ndarray, members: Sequence[Member], penalty: float
) -> np.ndarray:
    """[responses, members] terms. NaN in `scores` is an abstention, and counts at its worst."""
    filled = np.nan_to_num(scores, nan=-LIMIT)
    if join in ("balanced", "mean"):
        return weights * filled
    if join == "soft_and":
        bars, sharpness = np.array([(member.bar, member.sharpness) for member in members]).T
        return weights * log_expit(sharpness * (filled - bars))
    if join == "min":
        lowest = np.where(weights > 0, filled, np.inf).argmin(1)
        return np.where((np.arange(len(members)) == lowest[:, None]) & (weights > 0), filled, 0)

    def less_variance(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        mean = (weights * values).sum(-1, keepdims=True)
        return weights * (values - penalty * (values - mean) ** 2)

    # Here a high score can hurt too. The join is concave, so its worst case is at an extreme.
    filled, scores = np.minimum(filled, LIMIT), np.minimum(scores, LIMIT)
    for row in np.flatnonzero(np.isnan(scores).any(1)):
        options = [(-LIMIT, LIMIT) if np.isnan(score) else (score,) for score in scores[row]]
        extremes = np.array(list(itertools.product(*options)))
        filled[row] = extremes[less_variance(extremes, weights[row]).sum(1).argmin()]
    return less_variance(filled, weights)
