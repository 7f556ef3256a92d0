"""Whether a model got better, in plain words."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from collab_rlhf.alarm import Alarm
from collab_rlhf.experiments.runs.folder import Run
from collab_rlhf.guards import Guards

CLEAR = 2.0  # standard errors
MOSTLY, OFTEN = 0.5, 0.2

Figures = dict[str, Any]  # of one evaluation


class Change(NamedTuple):
    name: str
    before: float
    after: float
    error: float

    @property
    def sign(self) -> int:
        gap = self.after - self.before
        return (gap > 0) - (gap < 0) if abs(gap) > max(CLEAR * self.error, 1e-9) else 0

    def __str__(self) -> str:
        return f"{self.name} from {round(self.before, 3):.3g} to {round(self.after, 3):.3g}"


def _measured(figures: Figures) -> Iterator[tuple[str, tuple[Any, Any]]]:
    for name in ("score", "reward"):
        yield f"the {name}", (figures.get(name), figures.get(f"{name}_error"))
    for name, mean in figures.get("members", {}).items():
        yield name, (mean, figures["member_errors"][name])


def changes(first: Figures, last: Figures) -> dict[str, Change]:
    before, after = dict(_measured(first)), dict(_measured(last))
    return {
        name: Change(name, before[name][0], mean, math.hypot(before[name][1], error))
        for name, (mean, error) in after.items()
        if None not in (mean, error, *before.get(name, [None]))
    }


def _headline(found: dict[str, Change]) -> str:
    score, reward = found.get("the score"), found.get("the reward")
    if score and reward and reward.sign > 0 and score.sign <= 0:
        return "The reward rose on held-out prompts, but the score did not. Read the responses."
    if (main := score or reward) is None:
        return "This run kept no held-out reward. `evaluate --against base` measures one."
    words = {1: "got better", 0: "did not clearly change", -1: "got worse"}[main.sign]
    return f"By {main.name} on held-out prompts, the model {words}."


def verdict(run: Run) -> list[str]:
    """Its first evaluation against its last. A change counts from two standard errors."""
    rows = run.evaluations()
    first, last = rows[0], rows[-1]
    found = changes(first, last)
    lines = [_headline(found)]
    for sign, word in ((1, "Rose"), (-1, "Fell"), (0, "No clear change")):
        if listed := [str(change) for change in found.values() if change.sign == sign]:
            lines.append(f"{word}: {'; '.join(listed)}.")
    lines.append(f"It is {last['kl']:z.1f} nats from the untrained model.")
    if "response_tokens" in first:
        before, after = first["response_tokens"], last["response_tokens"]
        lines[-1] += f" Responses went from {before:.0f} tokens to {after:.0f}."
    if last.get("cut_off", 0) > MOSTLY:
        lines.append(f"A limit cut off {last['cut_off']:.0%} of them.")
    phrase, share = last.get("phrase", ("", 0))
    if share > max(OFTEN, 2 * first.get("phrase", ("", 0))[1]):
        lines.append(f"{share:.0%} of them now say {phrase!r}.")
    lines += [str(Alarm(**alarm)) for alarm in last.get("alarms", ())]
    table = run.record["guards"]
    if table and not Guards(**table).hold(last["kl"], last["distinct_2"]):
        lines.append("It is outside the task's guards on KL and diversity.")
    if peaked(run):
        best = next(row for row in rows if row["step"] == run.record["best"]["step"])
        lines.append(f"The reward was higher at step {best['step']:,}: {best['reward']:.3g}.")
    return lines


def peaked(run: Run) -> bool:
    """Whether its best checkpoint is clearly ahead of its last."""
    rows, step = run.evaluations(), run.record.get("best", {}).get("step")
    best = next((row for row in rows if row["step"] == step), None)
    return best is not None and changes(best, rows[-1])["the reward"].sign < 0


def of_win_rate(figures: Figures, opponent: str) -> Iterator[str]:
    low, high = figures["win_rate_interval"]
    word = "beats" if low > 0.5 else "loses to" if high < 0.5 else "is not clearly apart from"
    rate = f"{figures['win_rate']:.0%} ({low:.0%} to {high:.0%})"
    opponent = "the untrained model" if opponent == "base" else opponent
    yield f"It {word} {opponent}, with a win rate of {rate}."
    ours, theirs = figures["length"], figures["opponent_length"]
    lengths = f"Responses have {ours:.0f} characters, against {theirs:.0f}."
    if (equal := figures["equal_length_win_rate"]) is None:
        yield f"{lengths} Too few pairs go each way to give a rate at equal length."
    else:
        yield f"{lengths} At equal length, the rate is {equal:.0%}."
    if shared := figures["trained_against"]:
        yield (
            f"The run was trained against this judge ({', '.join(shared)}), so it may only have "
            "learnt to please it. Give another with --judge."
        )


def of_fit(figures: Figures) -> str:
    ours, longer = figures["accuracy"], figures["longer_answer_accuracy"]
    told = f"It agrees with {ours:.1%} of held-out pairs, and the longer answer with {longer:.1%}."
    low, high = figures["lead_over_longer_answer_interval"] or (-1, 1)
    if (figures["interval"] or [0])[0] <= 0.5:
        return f"This reward is not clearly better than chance, so it needs more pairs. {told}"
    if low > 0:
        return f"This reward beats choosing the longer answer. {told}"
    word = "is worse than" if high < 0 else "does not clearly beat"
    return f"This reward {word} choosing the longer answer, so it may mostly pay for length. {told}"
