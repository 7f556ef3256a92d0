"""Learning a committee from preference pairs: its members, their scales, and whom to trust."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from collab_rlhf.errors import InputError
from collab_rlhf.progress import tracked
from collab_rlhf.rewards.committee.committee import Committee
from collab_rlhf.rewards.committee.members import LIMIT, Member
from collab_rlhf.rewards.judge import Sample, Verdict
from collab_rlhf.rewards.judges.embeddings import Probe
from collab_rlhf.rewards.preferences.pairs import Pair, distinct_samples, folds_of
from collab_rlhf.rewards.supervision import Supervisor

FOLDS = 5
RIDGES = (0.03, 0.3, 3.0, 30.0)  # a probe's choices, on features of unit deviation
# On weights that cannot be negative, an L1 penalty is their sum. It sends a useless member to 0,
# and costs the same whether one member holds a weight or two copies share it.
SPARSITY = 0.3


def _logistic(gaps: np.ndarray, ridge: float, lasso: float | None = None) -> np.ndarray:
    """Weights under which chosen − rejected, a row of `gaps`, is likeliest to be positive."""

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        margins = gaps @ weights
        value = -log_expit(margins).mean() + ridge / 2 * weights @ weights
        slope = ridge * weights - expit(-margins) @ gaps / len(gaps)
        return value + (lasso or 0) * weights.sum(), slope + (lasso or 0)

    bounds = None if lasso is None else [(0, None)] * gaps.shape[1]
    return minimize(loss, np.zeros(gaps.shape[1]), jac=True, method="L-BFGS-B", bounds=bounds).x


def _learn_probe(
    probe: Probe, samples: Sequence[Sample], sides: np.ndarray, folds: np.ndarray
) -> tuple[Member, np.ndarray]:
    """The fitted member, and its scaled gap on each pair from a fit that never saw that prompt."""
    features = probe.features(samples).double().numpy()
    gaps = features[sides[:, 0]] - features[sides[:, 1]]
    deviation = gaps.std() or 1.0

    def held_out(ridge: float) -> np.ndarray:
        margins = np.zeros(len(gaps))
        for fold in range(FOLDS):
            weights = _logistic(gaps[folds != fold] / deviation, ridge) / deviation
            margins[folds == fold] = gaps[folds == fold] @ weights
        return margins

    trials = {ridge: held_out(ridge) for ridge in RIDGES}
    ridge = max(trials, key=lambda ridge: log_expit(trials[ridge]).mean())
    coefficients = _logistic(gaps / deviation, ridge) / deviation
    member = Member(replace(probe, coefficients=coefficients.tolist()))
    member.calibrate([Verdict(score) for score in features @ coefficients])
    return member, trials[ridge] / (member.scale or 1.0)


def _measure(
    member: Member, samples: Sequence[Sample], sides: np.ndarray
) -> tuple[Member, np.ndarray]:
    verdicts = Supervisor().ask(member.name, member.judge.judge, samples)
    member = replace(member, center=None, scale=None)
    member.calibrate(verdicts)
    applies = [verdict.applies for verdict in verdicts]
    scaled = np.nan_to_num(member.scaled(verdicts), nan=-LIMIT) * applies
    return member, scaled[sides[:, 0]] - scaled[sides[:, 1]]


def learn_committee(pairs: Sequence[Pair], candidates: Sequence[Member], seed: int) -> Committee:
    """Train each probe that has no coefficients yet, then weigh every member on held-out folds."""
    samples, sides = distinct_samples(pairs)
    folds = folds_of(pairs, FOLDS, seed)
    members, columns = [], []
    for candidate in tracked(candidates, "Learning members"):
        if isinstance(probe := candidate.judge, Probe) and not probe.coefficients:
            member, gaps = _learn_probe(probe, samples, sides, folds)
        else:
            member, gaps = _measure(candidate, samples, sides)
        members.append(member)
        columns.append(gaps)
    table = np.column_stack(columns)
    if not table.any():
        raise InputError("There is nothing to learn: no member tells any pair's responses apart.")
    weights = _logistic(table, 1e-4, SPARSITY / len(pairs) ** 0.5)
    if not weights.any():  # no member stands out from chance, so keep the best of them
        weights[table.mean(0).argmax()] = 1.0
    shares = weights / weights.sum()
    weighted = [replace(m, weight=float(w)) for m, w in zip(members, shares, strict=True)]
    return Committee(weighted, "mean")  # together they are one model of people's preferences
