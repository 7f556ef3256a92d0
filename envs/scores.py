"""A performance score, from judges that training never sees: a task's, or one of the user's."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
from scipy.special import expit

from collab_rlhf.errors import JudgeError
from collab_rlhf.rewards.judge import Judge, Sample, Verdict
from collab_rlhf.rewards.reward import Reward
from collab_rlhf.rewards.supervision import verdicts_of
from collab_rlhf.settings import Checked, Finite, Positive


@dataclass(eq=False)
class Factor(Checked):
    """sigmoid((the judge's score − midpoint) / width)."""

    judge: Judge
    _: KW_ONLY
    midpoint: Finite = 0.0
    width: Positive = 1.0


def performance(factors: Sequence[Factor], samples: Sequence[Sample]) -> dict[str, np.ndarray]:
    """Per response: each factor by its judge's name, and their product as `score`."""
    values = {}
    for factor in factors:
        verdicts = verdicts_of(factor.judge.judge, samples)
        if failed := next((verdict for verdict in verdicts if verdict.abstained), None):
            raise JudgeError(f"The score's judge {factor.judge.name!r} failed: {failed.reason}")
        scores = np.array([verdict.score for verdict in verdicts], dtype=float)
        passed = expit((scores - factor.midpoint) / factor.width)
        values[factor.judge.name] = np.nan_to_num(passed, nan=1.0)  # where it does not apply
    return {"score": np.prod(list(values.values()), axis=0), **values}


# Per response, by name: the `score`, and any factors of it. NaN where it does not apply.
Score = Callable[[Sequence[Sample]], dict[str, np.ndarray]]


def judged_by(judge: Reward) -> Score:
    """A judge's own numbers. A response that it fails on gets none, and never a stand-in."""

    def score(samples: Sequence[Sample]) -> dict[str, np.ndarray]:
        scores = [_given(verdict) for verdict in judge.judge(samples)]
        return {"score": np.array(scores, dtype=float)}

    return score


def _given(verdict: Verdict) -> float | None:
    parts = verdict.parts.values()
    failed = any(part.abstained for part in parts) or all(part.score is None for part in parts)
    return None if failed else verdict.score
