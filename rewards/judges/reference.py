"""Whether a response gives the answer that its prompt's row holds."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from collab_rlhf.errors import InputError
from collab_rlhf.rewards.judge import Judge, Sample, Verdict, looked_up
from collab_rlhf.rewards.judges import answers, words

USUAL_COLUMNS = (
    "answer",
    "answers",
    "ground_truth",
    "reward_model.ground_truth",
    "final_answer",
    "solution",
    "reference",
    "target",
)
# Where a table of answers keeps them: in verl's data, SQuAD, TriviaQA and chats.
ANSWER_KEYS = ("ground_truth", "target", "text", "aliases", "value", "content")


@dataclass(eq=False)
class Reference(Judge):
    """1 if the response matches an answer in another column of its prompt's row, else 0.

    `exact` and `contains` compare words, and `number` the final number or formula. `auto` is
    `number` for an answer that is one, and `contains` otherwise. A row with none is passed over.
    """

    kind = "reference"
    column: str | None = None  # by default, the first with a usual name
    match: Literal["auto", "exact", "contains", "number"] = "auto"

    @property
    def checks_an_answer(self) -> bool:
        return True

    def check(self, columns: Mapping[str, Any]) -> None:
        self._accepted(columns)

    def judge(self, samples: Sequence[Sample]) -> list[Verdict]:
        return [self._verdict(sample) for sample in samples]

    def _accepted(self, columns: Mapping[str, Any]) -> list[str]:
        for column in () if self.column else USUAL_COLUMNS:
            with contextlib.suppress(KeyError):
                return _listed(looked_up(columns, column))
        return _listed(self.value(columns, self.column or USUAL_COLUMNS[0]))

    def _verdict(self, sample: Sample) -> Verdict:
        if not (accepted := self._accepted(sample.columns)):
            return Verdict(None, "no reference answer", applies=False)
        if self.match == "number" and not any(map(answers.expected_value, accepted)):
            return Verdict(None, "the reference answer has no number", applies=False)
        right = any(self._matches(sample.response, answer) for answer in accepted)
        return Verdict(float(right), f"expected {' or '.join(accepted):.80}")

    def _matches(self, response: str, answer: str) -> bool:
        if self.match == "number" or (self.match == "auto" and answers.is_maths(answer)):
            value = answers.expected_value(answer)
            return value is not None and answers.gives(response, value)
        said = answers.conclusion(response)
        if self.match != "exact":
            return words.position(said, answer) is not None
        # Words alone would lose a number's sign and point.
        return words.equal(said, answer) and answers.last_number(said) == answers.last_number(
            answer
        )


def _listed(cell: Any) -> list[str]:
    """Every answer that a cell accepts."""
    if isinstance(cell, str) and cell.lstrip().startswith(('["', '{"')):  # as a CSV file holds it
        with contextlib.suppress(ValueError):
            cell = json.loads(cell)
    if isinstance(cell, Mapping):
        if not (keys := [key for key in ANSWER_KEYS if key in cell]):
            raise InputError(f"Name the answer in {cell!r:.80} with column='outer.inner'.")
        cell = [cell[key] for key in keys]
    if isinstance(cell, list | tuple | np.ndarray):
        return [answer for item in cell for answer in _listed(item)]
    text = "" if cell is None or cell != cell else answers.of_solution(str(cell))  # NaN is empty
    return [text] if text else []
