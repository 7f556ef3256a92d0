"""Noticing a reward that rises while something else gives way."""

from collections import deque
from collections.abc import Mapping

import numpy as np

from collab_rlhf.guards import MIN_DISTINCT_2

WINDOW = 3  # rollouts averaged, at the start and now
MEMBER_FALL = 1.5  # standard deviations


class Health:
    def __init__(self) -> None:
        self.first: list[dict[str, float]] = []
        self.recent: deque[dict[str, float]] = deque(maxlen=WINDOW)
        self.reported: set[str] = set()

    def check(self, reward: float, diversity: float, members: Mapping[str, float]) -> list[str]:
        """Warnings not given before, from one more rollout's means. `members` are scaled."""
        figures = {"reward": reward, "diversity": diversity}
        figures |= {f"member {name!r}": score for name, score in members.items()}
        (self.first if len(self.first) < WINDOW else self.recent).append(figures)
        if len(self.recent) < WINDOW:
            return []
        then, now = (
            {name: np.mean([row.get(name, np.nan) for row in rows]) for name in figures}
            for rows in (self.first, self.recent)
        )
        if not now["reward"] > then["reward"]:
            return []
        fallen = [n for n in figures if n.startswith("member") and now[n] < then[n] - MEMBER_FALL]
        if now["diversity"] < min(MIN_DISTINCT_2, 0.8 * then["diversity"]):
            fallen.append("diversity")
        new = [name for name in fallen if name not in self.reported]
        self.reported.update(new)
        return [
            f"The reward rose from {then['reward']:.2f} to {now['reward']:.2f} while {name} fell "
            f"from {then[name]:.2f} to {now[name]:.2f}. The policy may be gaming the reward."
            for name in new
        ]
