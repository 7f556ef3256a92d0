"""Whether a response obeys the checkable constraint that its prompt's row names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from collab_rlhf.errors import InputError, unknown
from collab_rlhf.rewards.judge import Judge, Sample, Verdict
from collab_rlhf.rewards.judges.words import Counting, count, position

# From the text, the row's value, and the text's count of words.
CONSTRAINTS: dict[str, Callable[[str, str, int], bool]] = {
    "max_words": lambda _, value, words: words <= int(value),
    "includes": lambda text, value, _: position(text, value) is not None,
    "avoids": lambda text, value, _: position(text, value) is None,
    "starts_with": lambda text, value, _: position(text, value) == 0,
    "ends_with": lambda text, value, _: text.rstrip().endswith(value),
    "lower_case": lambda text, *_: text == text.lower() and any(map(str.isalpha, text)),
    "no_commas": lambda text, *_: not set(text) & set(COMMAS),
}
COMMAS = ",\uff0c\u3001\u060c"  # Latin, Chinese, Japanese and Arabic


@dataclass(eq=False)
class Constraint(Judge):
    """1 if the response obeys the row's `constraint`, with its `value`, else 0.

    An empty response obeys nothing. A row that names no constraint is passed over.
    """

    kind = "constraint"
    reads_prefixes = True
    words: Counting = "unicode"

    def check(self, columns: Mapping[str, Any]) -> None:
        for column in ("constraint", "value"):
            self.value(columns, column)

    def judge(self, samples: Sequence[Sample]) -> list[Verdict]:
        return [self._verdict(sample) for sample in samples]

    def _verdict(self, sample: Sample) -> Verdict:
        if not (name := self.cell(sample, "constraint").lower()):
            return Verdict(None, "no constraint", applies=False)
        if name not in CONSTRAINTS:
            raise unknown("constraint", name, CONSTRAINTS)
        value = self.cell(sample, "value")
        if name == "max_words" and not value.isdecimal():
            raise InputError(f"The constraint max_words needs a whole number, not {value!r:.40}.")
        text = sample.response
        obeyed = bool(text.strip()) and CONSTRAINTS[name](text, value, count(text, self.words))
        return Verdict(float(obeyed), f"{name} {value}".strip())
