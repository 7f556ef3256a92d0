"""A list of rewards: their weighted sum, with no rescaling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from collab_rlhf.alarm import Alarm
from collab_rlhf.errors import InputError
from collab_rlhf.rewards.judge import Judge, Sample, Verdict
from collab_rlhf.rewards.judges.functions import unused_name
from collab_rlhf.rewards.reward import Reward, Unscaled
from collab_rlhf.settings import Finite


@dataclass(eq=False)
class WeightedSum(Reward):
    """A term that passes over a prompt adds 0, as in TRL."""

    kind = "sum"
    terms: list[Any]  # each a `Reward`
    reward_weights: list[Finite]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.terms or len(self.reward_weights) != len(self.terms):
            raise InputError(
                f"There are {len(self.terms)} rewards and {len(self.reward_weights)} "
                "reward_weights. Give one reward or more, and a weight for each."
            )
        if not any(self.reward_weights):
            raise InputError("At least one of the reward_weights must not be 0.")
        taken = ["disagreement"]
        self._shown: list[dict[str, str]] = []  # for each term, the names of its parts in the sum
        for term, weight in zip(self.terms, self.reward_weights, strict=True):
            self._shown.append(names := {})
            for judge in term.judges():
                names[judge.name] = unused_name(judge.name, taken)
                taken.append(names[judge.name])
            if isinstance(term, Unscaled):
                term.passing, term.is_a_cost = 0.0, weight < 0
            elif weight < 0:
                raise InputError("A committee cannot have a negative weight: a veto would pay.")

    def judges(self) -> list[Judge]:
        return [judge for term in self.terms for judge in term.judges()]

    def part_names(self) -> list[str]:
        return [name for shown in self._shown for name in shown.values()]

    def prepare(self) -> None:
        for term in self.terms:
            term.typical = self.typical
            term.prepare()

    def judge(self, samples: Sequence[Sample]) -> list[Verdict]:
        self.prepare()
        return list(map(self._summed, *(term.judge(samples) for term in self.terms)))

    def _summed(self, *verdicts: Any) -> Verdict:
        rows = list(zip(verdicts, self.reward_weights, self._shown, strict=True))
        parts = {
            shown[name]: replace(
                part, weight=weight * part.weight, contribution=weight * part.contribution
            )
            for verdict, weight, shown in rows
            for name, part in verdict.parts.items()
        }
        score = sum(weight * verdict.score for verdict, weight, _ in rows)
        vetoes = "; ".join(v.reason for v in verdicts if v.reason.startswith("vetoed"))
        return Verdict(score, vetoes, True, parts, max(v.disagreement for v in verdicts))

    def expected(
        self,
        samples: Sequence[Sample],
        verdicts: Sequence[Verdict],
        every: int,
        means: dict[str, float],
    ) -> np.ndarray:
        total = np.zeros((len(samples), max(len(sample.tokens) for sample in samples)))
        for term, weight, shown in zip(self.terms, self.reward_weights, self._shown, strict=True):
            if weight:
                own = [_part_of(verdict, shown, weight) for verdict in verdicts]
                own_means = {name: means.get(alias, 0.0) for name, alias in shown.items()}
                total += weight * term.expected(samples, own, every, own_means)
        return total

    def observe(self, verdicts: Sequence[Verdict], texts: Sequence[str], step: int) -> list[str]:
        warnings = []
        for term, weight, shown in zip(self.terms, self.reward_weights, self._shown, strict=True):
            if weight:
                warnings += term.observe(
                    [_part_of(v, shown, weight) for v in verdicts], texts, step
                )
        return warnings

    def frozen(self) -> Self:
        frozen = self.copy()
        frozen.terms = [term.frozen() for term in frozen.terms]
        return frozen

    @property
    def alarms(self) -> list[Alarm]:
        return [alarm for term in self.terms for alarm in term.alarms]

    def metrics(self) -> dict[str, float]:
        return {tag: value for term in self.terms for tag, value in term.metrics().items()}

    def state(self) -> dict[str, Any]:
        return {"terms": [term.state() for term in self.terms]}

    def load_state(self, state: dict[str, Any]) -> None:
        for term, own in zip(self.terms, state["terms"], strict=True):
            term.load_state(own)


def _part_of(verdict: Verdict, shown: dict[str, str], weight: float) -> Verdict:
    """One term's parts, as it gave them."""
    parts = {name: verdict.parts[alias] for name, alias in shown.items() if alias in verdict.parts}
    return replace(
        verdict, parts={n: replace(p, weight=p.weight / weight) for n, p in parts.items()}
    )
