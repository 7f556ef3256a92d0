"""The two guards that a performance score stands beside."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

MAX_KL = 20.0  # nats per response
MIN_DISTINCT_2 = 0.5
DISTINCT_RESPONSES = 128  # distinct-2 falls as responses are added, so their number is fixed


def inside_guards(kl: float, distinct_2: float) -> bool:
    return kl <= MAX_KL and distinct_2 >= MIN_DISTINCT_2


def distinct_2(responses: Sequence[Sequence[int]]) -> float:
    """Distinct token bigrams over all bigrams, as a mean over whole sets of 128 responses."""
    shares = []
    for start in range(0, max(1, len(responses) - DISTINCT_RESPONSES + 1), DISTINCT_RESPONSES):
        some = responses[start : start + DISTINCT_RESPONSES]
        bigrams = [pair for response in some for pair in pairwise(response)]
        shares.append(len(set(bigrams)) / max(len(bigrams), 1))
    return fmean(shares)
