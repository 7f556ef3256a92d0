"""What a judge makes of a response while it is being written, token by token."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from collab_rlhf.rewards.judge import Judge, Part, Sample
from collab_rlhf.rewards.supervision import verdicts_of

EVENLY_SPACED = 32  # tokens


def mean_scores(rows: Sequence[Mapping[str, float | None]]) -> dict[str, float]:
    """By judge, over the responses that it scored."""
    scores: dict[str, list[float]] = defaultdict(list)
    for row in rows:
        for name, score in row.items():
            scores[name] += [] if score is None else [score]
    return {name: fmean(own or [0.0]) for name, own in scores.items()}


def asked_prefixes(length: int, every: int) -> Iterator[int]:
    """Their lengths. The gap grows with them, so that a judge reads a fixed multiple of a response,
    and not its square.
    """
    count = every
    while count < length:
        yield count
        count += max(every, count * every // EVENLY_SPACED)


def prefix_scores(
    judge: Judge, samples: Sequence[Sample], parts: Sequence[Part], every: int, typical: float
) -> np.ndarray:
    """[samples, tokens]: the score to expect before each token, in the judge's own units.

    A verdict's spans give that for nothing. Without them a local model or check is asked about
    some prefixes. Any other judge, which may charge for a call, is expected to be `typical`.
    """
    scores = np.full((len(samples), max(len(sample.tokens) for sample in samples)), typical)
    asked: list[tuple[int, int]] = []
    for row, (sample, part) in enumerate(zip(samples, parts, strict=True)):
        length = len(sample.tokens)
        if part.spans:
            ends, values = np.array(part.spans).T
            written = np.cumsum([0, *map(len, sample.tokens)])[:-1]
            sums = np.cumsum([0, *(values - typical / len(values))])
            scores[row, :length] += sums[np.searchsorted(ends, written, "right") * (written > 0)]
        elif every and judge.reads_prefixes and part.weight and part.score is not None:
            asked += [(row, count) for count in asked_prefixes(length, every)]
    verdicts = verdicts_of(judge.judge, [_prefix(samples[row], count) for row, count in asked])
    for (row, count), verdict in zip(asked, verdicts, strict=True):
        if verdict.score is not None:
            scores[row, count:] = verdict.score
    return scores


def _prefix(sample: Sample, count: int) -> Sample:
    tokens = sample.tokens[:count]
    return replace(sample, response="".join(tokens), tokens=tokens, partial=True, finished=False)
