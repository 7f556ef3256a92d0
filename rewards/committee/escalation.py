"""Asking a senior judge where cheap members disagree, and learning from its answers."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import numpy as np
from scipy.optimize import nnls

from collab_rlhf.errors import InputError, unknown
from collab_rlhf.rewards.committee import joins
from collab_rlhf.rewards.committee.balance import Balance, standardised
from collab_rlhf.rewards.committee.members import LIMIT, Scaled, limited
from collab_rlhf.rewards.judge import Part
from collab_rlhf.settings import Fraction, NonNegativeInt

CALIBRATION_CALLS = 32
RECENT_DISPUTES = 256  # the responses against which one's disagreement is ranked
REMEMBERED_VERDICTS = 256  # old ones drop out, so that the fit keeps up with the policy
PRIOR_VERDICTS = 4.0  # the pull toward trusting the advised members equally, in verdicts


@dataclass
class Ledger:
    """What escalation has seen and learnt in one run."""

    responses: int = 0
    calls: int = 0
    refitted_at: int = 0
    disputes: list[float] = field(default_factory=list)
    verdicts: list[list[float]] = field(default_factory=list)  # members' scores, then the senior's
    trust: list[float] = field(default_factory=list)
    offset: float = 0.0


@dataclass(eq=False)
class Senior(Scaled):
    """A costly judge whose verdict counts for the members that it `advises`.

    On the responses that it is not shown, those members stand in for it together, by a mix
    that is refitted to its verdicts. In a committee that balances, they keep half of their vote.
    """

    _: KW_ONLY
    advises: list[str] = field(default_factory=list)  # by default, every member
    budget: Fraction = 0.2  # calls per response, those for calibration included
    select: Literal["disagreement", "random"] = "disagreement"
    refit_every: NonNegativeInt = 64  # responses; 0 never refits

    def __post_init__(self) -> None:
        super().__post_init__()
        self.ledger = Ledger()
        self.advised: list[int] = []  # by their places on the committee

    def take_seat(self, names: list[str]) -> None:
        for name in self.advises:
            if name not in names:
                raise unknown("member", name, names)
        self.advised = [names.index(name) for name in self.advises or names]
        if len(self.advised) < 2 and self.select == "disagreement":
            raise InputError("A senior judge must advise two members or more, who can disagree.")

    def choose(self, scores: np.ndarray, eligible: Sequence[bool]) -> list[int]:
        """The rows to escalate. Each is decided in turn, so a batch's size changes nothing."""
        ledger, chosen, panel = self.ledger, [], scores[:, self.advised]
        for row in np.flatnonzero(eligible):
            ledger.responses += 1
            if np.isnan(panel[row]).any():
                continue
            dispute = float(panel[row].std())
            if self.select == "random":
                dispute = np.random.default_rng(ledger.responses).random()
            ledger.disputes = [*ledger.disputes[1 - RECENT_DISPUTES :], dispute]
            disputed = dispute >= np.quantile(ledger.disputes, 1 - self.budget)
            if disputed and ledger.calls + 1 <= self.budget * ledger.responses:
                ledger.calls += 1
                chosen.append(int(row))
        return chosen

    def remember(self, scores: np.ndarray, answers: np.ndarray) -> None:
        rows = np.column_stack([scores[:, self.advised], answers])
        whole = rows[~np.isnan(rows).any(1)].tolist()
        self.ledger.verdicts = (self.ledger.verdicts + whole)[-REMEMBERED_VERDICTS:]

    def refit_if_due(self, balance: Balance, shares: np.ndarray) -> bool:
        """With few verdicts, the mix stays near the members' `shares`."""
        ledger = self.ledger
        due = self.refit_every and ledger.responses - ledger.refitted_at >= self.refit_every
        if not due or not ledger.verdicts:
            return False
        ledger.refitted_at = ledger.responses
        table = np.array(ledger.verdicts)
        panel = balance.utilities(table[:, :-1], self.advised)
        table = np.column_stack([panel, self._utility(table[:, -1], balance)])
        means, count = table.mean(0), len(self.advised)
        usual = joins.shares(shares[self.advised] if balance.is_moving else np.ones(count))
        prior = np.column_stack([np.eye(count), usual]) * PRIOR_VERDICTS**0.5
        system = np.vstack([table - means, prior])
        trust, _ = nnls(system[:, :-1], system[:, -1])
        ledger.trust, ledger.offset = trust.tolist(), float(means[-1] - means[:-1] @ trust)
        return True

    def _utility(self, answers: np.ndarray, balance: Balance) -> np.ndarray:
        if not balance.is_moving or not self.ledger.verdicts:
            return answers
        return standardised(answers, np.array(self.ledger.verdicts)[:, -1])

    def counted(self, scores: np.ndarray, rulings: dict[int, Part], balance: Balance) -> np.ndarray:
        """The members' `scores` with its `rulings`, by row, and elsewhere with their guess at one.

        Where it has not answered, an abstention stays one, and counts as the lowest in the guess.
        """
        panel = ruling = scores[:, self.advised]
        if trust := self.ledger.trust:
            guess = limited(np.nan_to_num(panel, nan=-LIMIT) @ trust + self.ledger.offset)
            ruling = np.where(np.isnan(panel), np.nan, guess[:, None])
        counted, ruling = scores.copy(), ruling.copy()
        answers = {r: p.scaled for r, p in rulings.items() if p.abstained or p.scaled is not None}
        ruling[list(answers)] = self._utility(np.array([*answers.values()], float), balance)[
            :, None
        ]
        counted[:, self.advised] = (panel + ruling) / 2 if balance.is_moving else ruling
        return counted

    def weights(self, shares: np.ndarray, balance: Balance) -> np.ndarray:
        """The members' `shares`, as its verdicts have moved them."""
        if not self.ledger.trust:
            return shares
        own, weights = shares[self.advised], shares.copy()
        taught = own.sum() * joins.shares(np.array(self.ledger.trust))
        weights[self.advised] = (own + taught) / 2 if balance.is_moving else taught
        return weights

    def state(self) -> dict[str, Any]:
        return vars(self.ledger).copy()
