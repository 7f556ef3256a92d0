"""Judges that need no model and no other column."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from collab_rlhf.errors import InputError
from collab_rlhf.rewards.judge import Judge, Sample
from collab_rlhf.rewards.judges.words import Counting, count
from collab_rlhf.settings import NonNegativeInt


@dataclass(eq=False)
class Finished(Judge):
    """1 if the policy ended the response itself, and 0 if the length limit did."""

    kind = "finished"

    def judge(self, samples: Sequence[Sample]) -> list[float]:
        return [float(sample.finished) for sample in samples]


@dataclass(eq=False)
class Regex(Judge):
    """1 if the pattern is found in the response, else 0; the reverse with `wanted=False`."""

    kind = "regex"
    reads_prefixes = True
    pattern: str
    wanted: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            self._compiled = re.compile(self.pattern)
        except re.error as error:
            raise InputError(f"{self.pattern!r} is not a regular expression: {error}.") from None

    def judge(self, samples: Sequence[Sample]) -> list[float]:
        return [float(bool(self._compiled.search(s.response)) == self.wanted) for s in samples]


@dataclass(eq=False)
class Length(Judge):
    """1 if the response's word count is within the bounds, else 0.

    With no bounds, longer is better: the score is the square root of the count.
    """

    kind = "length"
    reads_prefixes = True
    min_words: NonNegativeInt | None = None
    max_words: NonNegativeInt | None = None
    words: Counting = "unicode"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_words is not None and (self.min_words or 0) > self.max_words:
            raise InputError(f"min_words {self.min_words} is above max_words {self.max_words}.")

    def judge(self, samples: Sequence[Sample]) -> list[float]:
        counts = [count(sample.response, self.words) for sample in samples]
        if self.min_words is None and self.max_words is None:
            return [found**0.5 for found in counts]
        low, high = self.min_words or 0, float("inf") if self.max_words is None else self.max_words
        return [float(low <= found <= high) for found in counts]
