"""How often one policy's response beats another's to the same prompt."""

from typing import Any

import numpy as np
from scipy import optimize, special, stats

from collab_rlhf.agents.monitoring.evaluation import Evaluation, Evaluator
from collab_rlhf.errors import JudgeError
from collab_rlhf.models import loading
from collab_rlhf.rewards import Function, Judge
from collab_rlhf.rewards.judges.model_judge import ModelJudge
from collab_rlhf.rewards.preferences.accuracy import credit

MIN_EACH_WAY = 10  # pairs in which ours is no longer, and in which it is no shorter
DIGITS = 6  # scores that agree this far are a tie


def win_rate(ours: Evaluation, theirs: Evaluation, figure: str) -> dict[str, Any]:
    """By the `score` or the `reward`. A tie counts a half, and lengths are in characters."""
    outcomes = credit(*(side.values[figure].round(DIGITS) for side in (ours, theirs)))
    if not (judged := ~np.isnan(outcomes)).any():
        raise JudgeError("The judge scored no pair of responses, so there is no win rate.")
    lengths = [np.array([len(sample.shown) for sample in side.samples]) for side in (ours, theirs)]
    rate, interval = rate_and_interval(outcomes[judged], ours.rows[judged])
    return {
        "win_rate": rate,
        "win_rate_interval": interval,
        "equal_length_win_rate": at_equal_length(outcomes[judged], np.subtract(*lengths)[judged]),
        "wins": int((outcomes == 1).sum()),
        "ties": int((outcomes == 0.5).sum()),
        "losses": int((outcomes == 0).sum()),
        "unjudged": int((~judged).sum()),
        "length": ours.mean(lengths[0].astype(float)),
        "opponent_length": theirs.mean(lengths[1].astype(float)),
        f"opponent_{figure}": theirs.mean(theirs.values[figure]),
    }


def rate_and_interval(outcomes: np.ndarray, prompts: np.ndarray) -> tuple[float, list[float]]:
    """Wilson's 95% interval, for as many independent pairs as the prompts' spread implies."""
    groups = np.unique(prompts, return_inverse=True)[1]
    means = np.bincount(groups, outcomes) / np.bincount(groups)
    rate, count = float(means.mean()), float(len(means))
    if variance := means.var():
        count = float(np.clip(count * rate * (1 - rate) / variance, count, len(outcomes)))
    z = stats.norm.ppf(0.975)
    reach = z * (count * rate * (1 - rate) + z**2 / 4) ** 0.5
    ends = (count * rate + z**2 / 2 + np.array([-reach, reach])) / (count + z**2)
    return rate, ends.clip(0, 1).tolist()


def at_equal_length(outcomes: np.ndarray, gaps: np.ndarray) -> float | None:
    """A logistic fit of the outcome on the gap in length, read at no gap, as in AlpacaEval.

    None where one side is nearly always the longer, since nothing then says what it would be.
    """
    if min((gaps <= 0).sum(), (gaps >= 0).sum()) < MIN_EACH_WAY:
        return None
    feature = np.tanh(gaps / (gaps.std() or 1))

    def loss(weights: np.ndarray) -> float:
        logits = weights[0] + weights[1] * feature
        # The small ridge keeps a fit finite where length decides every pair.
        return (np.logaddexp(0, logits) - outcomes * logits).sum() + 0.01 * weights @ weights

    return float(special.expit(optimize.minimize(loss, np.zeros(2)).x[0]))


def _identity(judge: Judge) -> Any:
    """The same model or function is the same judge, under any name or settings."""
    if isinstance(judge, Function):
        return judge.wrapped
    if isinstance(judge, ModelJudge):
        return loading.revision(str(judge.model))
    return type(judge), getattr(judge, "model", None), getattr(judge, "pattern", None)


def also_trained(ours: Evaluator) -> list[str] | None:
    """The judges of the win rate that are in the run's reward too, if that is known."""
    if ours.reward is None:
        return None
    if not ours.score:
        return ours.reward.part_names() + ["turn_env"] * bool(ours.env.make_turn_env)
    trained = list(map(_identity, ours.reward.judges()))
    return [judge.name for judge in ours.score_judges if _identity(judge) in trained]
