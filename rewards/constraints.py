"""Whether a response obeys the checkable constraint that its prompt's row names."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from collab_rlhf.errors import InputError, unknown
from collab_rlhf.rewards.judge import Judge, Sample, Verdict


def _words(text: str) -> list[str]:
    return re.findall(r"\w+(?:['’]\w+)*", text.lower())  # noqa: RUF001


CONSTRAINTS: dict[str, Callable[[str, str], bool]] = {
    "max_words": lambda text, value: len(text.split()) <= int(value),
    "includes": lambda text, value: value.lower() in _words(text),
    "avoids": lambda text, value: value.lower() not in _words(text),
    "starts_with": lambda text, value: _words(text)[:1] == [value.lower()],
    "ends_with": lambda text, value: text.rstrip().endswith(value),
    "lower_case": lambda text, _: text.islower(),
    "no_commas": lambda text, _: "," not in text,
}


@dataclass(eq=False)
class Constraint(Judge):
    """1 if the response obeys the row's `constraint`, with its `value`, else 0.

    An empty response obeys nothing. A row that names no constraint is passed over.
    """

    kind = "constraint"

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
        obeyed = bool(sample.response.strip()) and CONSTRAINTS[name](sample.response, value)
        return Verdict(float(obeyed), f"{name} {value}".strip())
