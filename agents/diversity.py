"""Keeping responses unlike one another: the cost of a repeat, and the controller of its price."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from collab_rlhf import processes
from collab_rlhf.agents.batch import Batch
from collab_rlhf.guards import DISTINCT_RESPONSES, Guards, distinct_2
from collab_rlhf.tokens import PAD

MAX_PRICE = 0.08  # deviations of the reward
PRICED_TOKENS = 32  # a longer response pays no more in all, or rare words would outbid its reward
GAIN, INTEGRAL_GAIN = 0.25, 0.03
HEAD_START = 0.12  # diversity answers late, so the price starts this share above the target
ABOVE_GUARD = 0.07  # for the noise in an evaluation's distinct-2


def bigram_log_counts(responses: Tensor) -> Tensor:
    """Per token: the log of how often the rollout has it after the token before it."""
    own = responses.tolist()
    counts = Counter(pair for row in processes.gathered(own) for pair in pairwise(row))
    logs = [[0.0, *(math.log(counts[pair]) for pair in pairwise(row))] for row in own]
    return torch.tensor(logs, device=responses.device) * (responses != PAD)


def less_repeats(batch: Batch, price: float) -> Tensor:
    """Its rewards, less the cost of the bigrams that it repeats."""
    return batch.rewards - price * bigram_log_counts(batch.actions) if price else batch.rewards


class Control(NamedTuple):
    """A proportional-integral controller of `novelty`, on the distinct-2 of recent responses."""

    recent: Sequence[Sequence[int]] = ()
    first: float | None = None  # the distinct-2 that the run began with
    integral: float = 0.0

    def step(
        self, responses: Sequence[Sequence[int]], share: float, guards: Guards | None
    ) -> tuple[float, "Control"]:
        """The price that holds `share` of the first distinct-2, and the controller's next state."""
        recent = [*self.recent, *map(list, responses)][-DISTINCT_RESPONSES:]
        if len(recent) < DISTINCT_RESPONSES or not (now := distinct_2(recent)):
            return 0.0, self._replace(recent=recent)
        first = self.first or now
        guarded = guards.min_distinct_2 + ABOVE_GUARD if guards and guards.min_distinct_2 else 0
        error = 1 - now / max(share * first, guarded)
        price = min(max(self.integral + GAIN * (error + HEAD_START), 0.0), MAX_PRICE)
        is_pinned = price == (MAX_PRICE if error > 0 else 0)
        integral = self.integral + (0 if is_pinned else INTEGRAL_GAIN * error)
        length = sum(map(len, recent)) / len(recent)
        return price * min(1, PRICED_TOKENS / length), Control(recent, first, integral)
