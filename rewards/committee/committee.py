"""A committee puts its members on one scale, joins them, and explains each reward."""

import copy
from collections.abc import Sequence
from dataclasses import KW_ONLY, asdict, dataclass, replace
from typing import Any, Self

import numpy as np

from collab_rlhf.alarm import Alarm
from collab_rlhf.errors import InputError
from collab_rlhf.rewards.committee import joins
from collab_rlhf.rewards.committee.balance import Balance, spread
from collab_rlhf.rewards.committee.calibration import stored_verdicts
from collab_rlhf.rewards.committee.deliberation import deliberate
from collab_rlhf.rewards.committee.escalation import CALIBRATION_CALLS, Ledger, Senior
from collab_rlhf.rewards.committee.members import (
    LIMIT,
    Member,
    MemberLike,
    Scaled,
    center_and_scale,
    limited,
)
from collab_rlhf.rewards.committee.policing import Police
from collab_rlhf.rewards.judge import Judge, Part, Sample, Verdict
from collab_rlhf.rewards.judges.functions import named_apart
from collab_rlhf.rewards.judges.llm_prompts import Deliberator
from collab_rlhf.rewards.prefixes import prefix_scores
from collab_rlhf.rewards.reward import Reward, Unscaled
from collab_rlhf.settings import Finite, NonNegative, Positive

MAX_MEMBERS = 16
MIN_CALIBRATION_SAMPLES = 16


@dataclass(eq=False)
class Committee(Reward):
    """Judges joined into one reward, of mean 0 and deviation 1 on typical responses.

    Under the default join, its scales and weights then follow the rollouts that it `observe`s.
    """

    kind = "committee"
    members: list[Any]  # each a `Member`, or a judge or function, which is made one
    join: joins.Join = "balanced"
    _: KW_ONLY
    variance_penalty: NonNegative = 0.5
    senior: Senior | None = None
    deliberate_above: NonNegative | None = None  # a gap between LLM judges, in deviations
    center: Finite | None = None  # of the joined score; calibration sets these two
    scale: Positive | None = None
    max_deviations: Positive | None = None  # a higher scaled score or reward counts as this

    def __post_init__(self) -> None:
        given: Sequence[MemberLike] = self.members
        self.members = [replace(m) if isinstance(m, Member) else Member(m) for m in given]
        for index, member in enumerate(self.members):
            member.judge = named_apart(member.judge, [m.name for m in self.members[:index]])
        self.senior = replace(self.senior) if isinstance(self.senior, Senior) else self.senior
        super().__post_init__()
        names = [judge.name for judge in self.judges()]
        if not 1 <= len(self.members) <= MAX_MEMBERS:
            raise InputError(f"A committee has 1 to {MAX_MEMBERS} members, not {len(given)}.")
        if len({*names, "disagreement"}) <= len(names):
            raise InputError(f"Give each judge a name of its own, not 'disagreement': {names}.")
        if not any(member.weight for member in self.members):
            raise InputError("At least one member needs a weight above 0.")
        talkers = sum(isinstance(member.judge, Deliberator) for member in self.members)
        if self.deliberate_above is not None and talkers < 2:
            raise InputError("Deliberation needs two members that are rubric or hosted judges.")
        if any(m.floor is not None and not (self.balances and m.weight) for m in self.members):
            raise InputError("A floor needs a weight, another member, and the join 'balanced'.")
        self.balance, self.police = Balance(), Police()
        if self.senior:
            self.senior.take_seat(names[:-1])
        # The scaled scores and weights of the calibration samples, which hold the scale steady.
        self._anchors: np.ndarray | None = None
        self._unseen = np.zeros(len(self.members))  # variance that those samples did not show
        # Under another trainer: its first responses, and the scales as they were given.
        self._first: list[Sample] = []
        self._given: dict[str, Any] | None = None

    def seats(self) -> list[Scaled]:
        return [*self.members, *([self.senior] if self.senior else [])]

    def judges(self) -> list[Judge]:
        return [seat.judge for seat in self.seats()]

    @property
    def lone_judge(self) -> Judge | None:
        """Its judge, if it has just one, with nothing set but a weight."""
        member = self.members[0]
        settings = (member.center, member.scale, member.veto_below, member.enough)
        settings += (self.center, self.scale, self.senior)  # type: ignore[assignment]
        return member.judge if len(self.members) == 1 and settings == (None,) * 7 else None

    @property
    def balances(self) -> bool:
        return self.join == "balanced" and len(self.members) > 1

    @property
    def calibrated(self) -> bool:
        joined = self.center is not None and self.scale is not None
        return joined and all(seat.calibrated for seat in self.seats())

    def calibrate(self, samples: Sequence[Sample]) -> None:
        """Freeze every scale that is not yet set, from typical responses."""
        if len(samples) < 2:
            raise InputError(
                "The committee cannot set its scales from one response. Call calibrate() on more, "
                "or give each member a center and a scale."
            )
        self._given, self._first = None, []
        verdicts = [stored_verdicts(m.judge, samples, self.supervisor) for m in self.members]
        unseen = [m.calibrate(own) for m, own in zip(self.members, verdicts, strict=True)]
        self._unseen = np.maximum(self._unseen, unseen)
        self.balance, self.police = Balance(), Police()
        self._anchors = np.stack(self._tabulate(verdicts))
        if self.balances:
            self.balance.base = self._capped(_scaled(self.members, verdicts)).tolist()
        if (senior := self.senior) and not senior.calibrated:
            asked = samples[:CALIBRATION_CALLS]
            answers = self.supervisor.ask(senior.name, senior.judge.judge, asked)
            senior.calibrate(answers)
            senior.ledger.calls += len(asked)
            senior.remember(self._anchors[0, : len(asked)], self._capped(senior.scaled(answers)))
        center, scale = self._anchored_scale(self._anchors)
        self.center = center if self.center is None else self.center
        self.scale = scale if self.scale is None else self.scale

    def _anchored_scale(self, anchors: np.ndarray) -> tuple[float, float]:
        scores, weights = anchors

        def joined(shift: np.ndarray | float) -> np.ndarray:
            return self._terms(self._counted(scores + shift), weights).sum(1)

        whole = ~np.isnan(scores).any(1)  # a judge's failures are no part of the scale
        typical = joined(0.0)[whole] if whole.sum() > 1 else joined(0.0)
        center, scale = center_and_scale(typical)
        # A rare member adds the variance that it will have once it varies.
        slopes = np.array([np.mean(joined(e) - joined(-e)) / 2 for e in np.eye(len(self.members))])
        unseen = float(slopes**2 @ self._unseen)
        return center, float(np.sqrt(typical.var() + unseen)) if unseen > 1e-12 else scale

    def _tabulate(self, verdicts: list[list[Verdict]]) -> tuple[np.ndarray, np.ndarray]:
        """[samples, members] scaled scores, and weights shared among the members that apply."""
        scores = _scaled(self.members, verdicts)
        applies = np.array([[verdict.applies for verdict in own] for own in verdicts]).T
        weights = joins.shares(applies * self._shares())
        return np.where(applies, self._capped(scores), 0.0), weights

    def _capped(self, deviations: Any) -> Any:
        return np.minimum(deviations, self.max_deviations or np.inf)

    @property
    def _stated(self) -> np.ndarray:
        return np.array([member.weight for member in self.members])

    def _shares(self) -> np.ndarray:
        trust = self.police.trust([member.name for member in self.members])
        return joins.shares(self.balance.shares(self._stated) * trust)

    def _counted(self, scores: np.ndarray, rulings: dict[int, Part] | None = None) -> np.ndarray:
        """What is joined: on the moving scales, and with what the senior has said and taught."""
        counted = self.balance.utilities(scores)
        if self.senior:
            counted = self.senior.counted(counted, rulings or {}, self.balance)
        return self._capped(counted)

    def _center_and_scale(self) -> tuple[float, float]:
        """Recent responses get a deviation of 1, and the mean that the frozen scales give them."""
        center, scale, balance = self.center or 0.0, self.scale or 1.0, self.balance
        if not balance.is_moving:
            return center, scale
        recent = np.array(balance.recent)
        level = (balance.mean(recent, self._stated).mean() - center) / scale
        moving = balance.mean(self._counted(recent), self._shares())
        unit = spread(moving)
        return float(moving.mean() - level * unit), unit

    def _terms(self, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return joins.terms(self.join, scores, weights, self.members, self.variance_penalty)

    def judge(self, samples: Sequence[Sample]) -> list[Verdict]:
        if not samples:
            return []
        too_few = self.typical is None and len(samples) < MIN_CALIBRATION_SAMPLES
        if too_few and (judge := self.lone_judge):  # with none to be weighed against
            return Unscaled(judge, max_failures=self.max_failures).judge(samples)
        self._prepare(samples)
        verdicts = [self.supervisor.ask(m.name, m.judge.judge, samples) for m in self.members]
        if self.deliberate_above is not None:
            deliberate(self.members, samples, verdicts, self.deliberate_above, self.supervisor)
        scores, weights = self._tabulate(verdicts)
        rulings = self._escalate(samples, scores)
        counted = self._counted(scores, rulings)
        center, scale = self._center_and_scale()
        contributions = (self._terms(counted, weights) - weights * center) / scale
        rewards = self._capped(limited(contributions.sum(1)))
        disagreements = np.sqrt(joins.variance(scores, weights))

        results = []
        for row in range(len(samples)):
            parts, vetoes = {}, []
            for i, member in enumerate(self.members):
                verdict = verdicts[i][row]
                numbers = (scores[row, i], weights[row, i], contributions[row, i])
                parts[member.name] = _part(verdict, *map(float, numbers))
                vetoes += [member.name] if member.vetoes(verdict) else []
            reward = -LIMIT if vetoes else float(rewards[row])
            reason = f"vetoed by {', '.join(vetoes)}" if vetoes else ""
            if self.senior and row in rulings:
                parts[self.senior.name] = rulings[row]
            results.append(Verdict(reward, reason, True, parts, float(disagreements[row])))
        return results

    def expected(
        self,
        samples: Sequence[Sample],
        verdicts: Sequence[Verdict],
        every: int,
        means: dict[str, float],
    ) -> np.ndarray:
        scores, weights = [], []
        for member in self.members:
            parts = [verdict.parts[member.name] for verdict in verdicts]
            own = prefix_scores(member.judge, samples, parts, every, means[member.name])
            scores.append(self._capped(member.in_deviations(own)).ravel())
            weights.append(np.repeat([part.weight for part in parts], own.shape[1]))
        joined = self._terms(self._counted(np.column_stack(scores)), np.column_stack(weights))
        center, scale = self._center_and_scale()
        return self._capped(limited((joined.sum(1) - center) / scale)).reshape(len(samples), -1)

    def observe(self, verdicts: Sequence[Verdict], texts: Sequence[str], step: int) -> list[str]:
        names = [member.name for member in self.members]
        # An agent's other environments may have another committee.
        own = [i for i, verdict in enumerate(verdicts) if verdict.parts.keys() >= set(names)]
        self.prepare()
        if not self.balances or not own or self._given:
            return []
        scores = np.array([[verdicts[i].parts[name].scaled for name in names] for i in own], float)
        self.balance.observe(scores, [member.scaled_floor for member in self.members])
        if not self.balance.is_moving:
            return []
        if len(self.balance.base) < len(self.balance.recent) and self.typical is None:
            self.balance.base = self.balance.recent  # another trainer's first responses
        texts = [texts[i] for i in own]
        return list(map(str, self.police.inspect(self.balance, names, self._stated, texts, step)))

    def frozen(self) -> Self:
        frozen = self.copy()
        if self.balances:
            frozen.join, frozen.senior = "mean", None
            frozen.balance, frozen.police = Balance(), Police()
        return frozen

    @property
    def alarms(self) -> list[Alarm]:
        return self.police.alarms

    def prepare(self) -> None:
        if self.typical is not None and (not self.calibrated or self._lacks_anchors()):
            self.calibrate(self.typical())

    def _prepare(self, samples: Sequence[Sample]) -> None:
        """Calibrate on first use, and refit between batches."""
        self.prepare()
        if self._given or not all(seat.calibrated for seat in self.seats()):
            self._calibrate_on_first(samples)
        refitted = self.senior and self.senior.refit_if_due(self.balance, self._shares())
        if refitted and self._anchors is not None and not self.balance.is_moving:
            self.center, self.scale = self._anchored_scale(self._anchors)

    def _calibrate_on_first(self, samples: Sequence[Sample]) -> None:
        """Another trainer's first responses are the base model's. A few give scales for now."""
        given, first = self._given or copy.deepcopy(self.state()), [*self._first, *samples]
        self.load_state(given)
        self.calibrate(first)
        if len(first) < MIN_CALIBRATION_SAMPLES:
            self._given, self._first = given, first

    def _lacks_anchors(self) -> bool:
        lacks_a_base = self.balances and not self.balance.base
        return lacks_a_base or (self.senior is not None and self._anchors is None)

    def _escalate(self, samples: Sequence[Sample], scores: np.ndarray) -> dict[int, Part]:
        """The senior's part in the verdicts that it is asked for, by row."""
        if (senior := self.senior) is None:
            return {}
        rows = senior.choose(self.balance.utilities(scores), [not s.partial for s in samples])
        if not rows:
            return {}
        answers = self.supervisor.ask(senior.name, senior.judge.judge, [samples[r] for r in rows])
        scaled = self._capped(senior.scaled(answers))
        senior.remember(scores[rows], scaled)
        parts = (_part(a, float(value), 0.0, 0.0) for a, value in zip(answers, scaled, strict=True))
        return dict(zip(rows, parts, strict=True))

    def weights(self) -> dict[str, float]:
        """Each member's share of the vote, as balancing and a senior's verdicts have moved it."""
        weights = self._shares()
        weights = self.senior.weights(weights, self.balance) if self.senior else weights
        return {m.name: float(weight) for m, weight in zip(self.members, weights, strict=True)}

    def metrics(self) -> dict[str, float]:
        metrics = super().metrics() | {f"weight/{name}": w for name, w in self.weights().items()}
        if self.senior:
            ledger = self.senior.ledger
            metrics["usage/senior_calls_per_response"] = ledger.calls / max(ledger.responses, 1)
        return metrics

    def state(self) -> dict[str, Any]:
        return {
            "joined": [self.center, self.scale],
            "seats": {
                seat.name: [seat.center, seat.scale, seat.provisional] for seat in self.seats()
            },
            "unseen": self._unseen.tolist(),
            "balance": asdict(self.balance) | {"police": asdict(self.police)}
            if self.balances
            else None,
            "ledger": self.senior.state() if self.senior else None,
            "anchors": self._anchors.tolist()
            if self.senior and self._anchors is not None
            else None,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        if list(state["seats"]) != (names := [seat.name for seat in self.seats()]):
            raise InputError(f"The saved committee has {list(state['seats'])}, not {names}.")
        self.center, self.scale = state["joined"]
        for seat in self.seats():
            seat.center, seat.scale, seat.provisional = state["seats"][seat.name]
        self._unseen = np.array(state["unseen"] or [0.0] * len(self.members))
        if moving := copy.deepcopy(state.get("balance")):
            self.police, self.balance = Police.of(moving.pop("police")), Balance(**moving)
        if self.senior:
            self.senior.ledger = Ledger(**state["ledger"])
        self._anchors = None if state["anchors"] is None else np.array(state["anchors"])


def _scaled(members: Sequence[Member], verdicts: list[list[Verdict]]) -> np.ndarray:
    return np.column_stack([m.scaled(own) for m, own in zip(members, verdicts, strict=True)])


def _part(verdict: Verdict, scaled: float, weight: float, contribution: float) -> Part:
    known = None if verdict.score is None else scaled
    return Part(
        verdict.score, known, weight, contribution, verdict.reason, verdict.abstained, verdict.spans
    )
