"""Finding the member that a policy exploits: it parts from one that it used to agree with."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import median_abs_deviation, siegelslopes, spearmanr

from collab_rlhf.alarm import Alarm
from collab_rlhf.rewards.committee.balance import MIN_RESPONSES, Balance

MIN_AGREEMENT = 0.55  # a rank correlation on the base model's responses
MIN_FALL = 0.1  # in that correlation
SURPRISE = 3.0  # usual errors of the ally's prediction, and at least one of the member's deviations
FIRST_SIGN, ALARM = 0.08, 0.16  # rises in the share of responses that are so overpaid
DISCOUNT = 0.05
SHOWN_TEXTS = 3
MAX_FITTED = 512  # responses; the fit looks at every two of them


class Parting(NamedTuple):
    rise: float
    overpaid: np.ndarray  # by how much, for each recent response


def _agreement(pairs: np.ndarray) -> float:
    pairs = pairs[~np.isnan(pairs).any(1)]
    can_tell = len(pairs) >= MIN_RESPONSES and np.ptp(pairs, axis=0).all()
    return float(spearmanr(*pairs.T).statistic) if can_tell else np.nan


def parting(base: np.ndarray, recent: np.ndarray) -> Parting:
    """Of a member, in the first column, from an ally, in the second."""
    before = _agreement(base)
    if not before >= MIN_AGREEMENT or _agreement(recent) > before - MIN_FALL:
        return Parting(0.0, np.zeros(len(recent)))
    base = base[~np.isnan(base).any(1)][:MAX_FITTED]
    # Robust, and the same line either way round. Least squares would be tilted by a flaw's
    # outliers, until the sound member seemed to be the one that overpays.
    forth, back = (siegelslopes(*pairs.T).slope for pairs in (base, base[:, ::-1]))
    slope = np.sqrt(forth / back) if min(forth, back) > 0 else 1.0
    usual, now = (rows[:, 0] - slope * rows[:, 1] for rows in (base, recent))
    bar = np.median(usual) + max(SURPRISE * median_abs_deviation(usual, scale="normal"), 1.0)
    # An ally that gives its full marks cannot say that a response deserves no more.
    now = np.where(recent[:, 1] < np.nanmax(recent[:, 1], initial=base[:, 1].max()), now, np.nan)
    rise = np.mean(now > bar) - np.mean(usual > bar)
    return Parting(float(rise), np.nan_to_num(now, nan=-np.inf))


@dataclass
class Police:
    suspected: dict[str, int] = field(default_factory=dict)  # by member, since which step
    alarms: list[Alarm] = field(default_factory=list)

    def trust(self, names: Sequence[str]) -> np.ndarray:
        """An alarm is for good: the flaw is still there when the policy has stopped using it."""
        caught = {alarm.member for alarm in self.alarms}
        return np.array([DISCOUNT if name in caught else 1.0 for name in names])

    def inspect(
        self,
        balance: Balance,
        names: Sequence[str],
        paying: np.ndarray,
        texts: Sequence[str],
        step: int,
    ) -> list[Alarm]:
        """Gives the new alarms. `texts` are those of the last rows of `balance.recent`.

        Only a member that is `paying` can be exploited, but any other can be its ally.
        """
        base, recent, before = np.array(balance.base), np.array(balance.recent), len(self.alarms)
        for i in np.flatnonzero(paying).tolist():
            trusted = np.flatnonzero(self.trust(names) == 1).tolist()
            if i not in trusted or len(trusted) < 2:
                continue
            by_ally = {j: parting(base[:, [i, j]], recent[:, [i, j]]) for j in trusted if j != i}
            ally, (rise, overpaid) = max(by_ally.items(), key=lambda item: item[1].rise)
            if rise < FIRST_SIGN:
                self.suspected.pop(names[i], None)
                continue
            since = self.suspected.setdefault(names[i], step)
            if rise >= ALARM:
                shown = [texts[k] for k in np.argsort(-overpaid[-len(texts) :])[:SHOWN_TEXTS]]
                self.alarms.append(Alarm(names[i], names[ally], since, step, shown))
        return self.alarms[before:]

    @classmethod
    def of(cls, state: dict[str, Any]) -> "Police":
        return cls(dict(state["suspected"]), [Alarm(**alarm) for alarm in state["alarms"]])
