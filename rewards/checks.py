"""Judges that need no model: repetition, and checks that can be verified."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from collab_rlhf.errors import InputError
from collab_rlhf.rewards.judge import Judge, Sample, Verdict
from collab_rlhf.settings import NonNegativeInt

_NUMBER = re.compile(r"(?:(?<!\w)-)?\d+(?:,\d{3})*(?:\.\d+)?")


def words_of(text: str) -> list[str]:
    return [word.strip('.,!?"') for word in text.lower().split()]


@dataclass(eq=False)
class Repetition(Judge):
    """Distinct words over max(words, 8): 1 for a response of some length that repeats nothing."""

    kind = "repetition"

    def judge(self, samples: Sequence[Sample]) -> list[Verdict]:
        return [self._verdict(sample.response) for sample in samples]

    def _verdict(self, text: str) -> Verdict:
        words, ends = words_of(text), [word.end() for word in re.finditer(r"\S+", text)]
        count, first = max(len(words), 8), dict(zip(words[::-1], ends[::-1], strict=True))
        spans = [(end, (first[word] == end) / count) for word, end in zip(words, ends, strict=True)]
        return Verdict(len(first) / count, spans=spans)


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
    min_words: NonNegativeInt | None = None
    max_words: NonNegativeInt | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_words is not None and (self.min_words or 0) > self.max_words:
            raise InputError(f"min_words {self.min_words} is above max_words {self.max_words}.")

    def judge(self, samples: Sequence[Sample]) -> list[float]:
        counts = [len(sample.response.split()) for sample in samples]
        if self.min_words is None and self.max_words is None:
            return [count**0.5 for count in counts]
        low, high = self.min_words or 0, float("inf") if self.max_words is None else self.max_words
        return [float(low <= count <= high) for count in counts]


@dataclass(eq=False)
class Reference(Judge):
    """1 if the response matches the answer in another column of its prompt's row, else 0.

    `exact` and `contains` compare words, ignoring case and punctuation around them. `number`
    compares the last number in each. A row whose answer is empty is passed over.
    """

    kind = "reference"
    column: str = "answer"
    match: Literal["exact", "contains", "number"] = "contains"

    def judge(self, samples: Sequence[Sample]) -> list[Verdict]:
        return [self._verdict(sample) for sample in samples]

    def _verdict(self, sample: Sample) -> Verdict:
        answer = self.cell(sample, self.column)
        if not answer:
            return Verdict(None, "no reference answer", applies=False)
        if self.match == "number":
            if (expected := _last_number(answer)) is None:
                return Verdict(None, "the reference answer has no number", applies=False)
            return Verdict(float(_last_number(sample.response) == expected), f"expected {expected}")
        wanted, given = (f" {' '.join(words_of(text))} " for text in (answer, sample.response))
        matches = wanted == given if self.match == "exact" else wanted in given
        return Verdict(float(matches), f"expected {answer!r:.80}")


def _last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text)
    return Decimal(found[-1].replace(",", "")) if found else None
