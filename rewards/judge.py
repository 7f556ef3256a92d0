"""The judge protocol: a batch of samples goes in, and a verdict on each comes out."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from collab_rlhf.data.chats import Messages, as_text, text_or_chat, transcript
from collab_rlhf.errors import InputError
from collab_rlhf.settings import Checked

# A score in parts that sum to it, in order: each with the count of characters that had earned it.
Spans = Sequence[tuple[int, float]]

log = logging.getLogger(__name__)


def looked_up(columns: Any, column: str) -> Any:
    cells = {key.strip().lower(): value for key, value in columns.items()}
    outer, _, inner = column.lower().partition(".")
    if column.lower() in cells or not isinstance(cells.get(outer), Mapping):
        return cells[column.lower()]
    return looked_up(cells[outer], inner)


@dataclass(frozen=True)
class Sample:
    prompt: str
    response: str
    messages: Messages | None = None  # the prompt, where it is a chat
    columns: Mapping[str, Any] = field(default_factory=dict)  # the rest of the prompt's row
    partial: bool = False  # the response is still being written
    continues: bool = True  # False where plain text is answered, as by an encoder-decoder model
    finished: bool = True  # False where the length limit cut the response off
    # The response, cut where the policy's tokens end. It is empty outside an environment.
    tokens: Sequence[str] = field(default=(), compare=False, repr=False)
    ids: Sequence[int] = field(default=(), compare=False, repr=False)  # of those tokens
    wrapped: bool = False  # the prompt came as text, and `messages` were made of it
    # In an episode of turns, every message after the prompt. The `response` is the last of them,
    # and `messages` run up to it.
    turns: Messages | None = None

    @classmethod
    def of(cls, prompt: str | Messages, response: str | Messages, **fields: Any) -> Self:
        """From text or chat messages."""
        prompt, response = text_or_chat(prompt), text_or_chat(response)
        messages = None if isinstance(prompt, str) else prompt
        return cls(as_text(prompt), as_text(response), messages, **fields)

    @property
    def context(self) -> str:
        """All that the policy was told: the prompt, after any system message, and earlier turns."""
        if self.turns and self.messages:
            return transcript(self.messages)
        return as_text(self.messages) if self.wrapped and self.messages else self.prompt

    @property
    def conversation(self) -> Messages:
        """With the response."""
        asked = self.messages or [{"role": "user", "content": self.prompt}]
        return [*asked, *(self.turns or [{"role": "assistant", "content": self.response}])[-1:]]

    @property
    def shown(self) -> str:
        """All that followed the prompt, for people to read."""
        return transcript(self.turns) if self.turns else self.response

    @property
    def lead(self) -> str:
        """All that comes before the response in `text`."""
        return self.prompt if self.messages is None and self.continues else f"{self.context}\n\n"

    @property
    def text(self) -> str:
        return self.lead + self.response


@dataclass(frozen=True)
class Part:
    """One member's part in a reward."""

    score: float | None  # in the member's own units; None where it gave none
    scaled: float | None = None  # in standard deviations
    weight: float = 0.0
    contribution: float = 0.0  # these sum to the reward, unless it is vetoed or at its limit
    reason: str = ""
    abstained: bool = False
    spans: Spans = field(default=(), compare=False, repr=False)


@dataclass(frozen=True)
class Verdict:
    """Higher is better. A score of None abstains, which counts as the worst score."""

    score: float | None
    reason: str = ""
    applies: bool = True  # False passes over a prompt that is not this judge's business
    parts: Mapping[str, Part] = field(default_factory=dict)
    disagreement: float = 0.0
    spans: Spans = field(default=(), compare=False, repr=False)

    @property
    def abstained(self) -> bool:
        return self.applies and self.score is None


@dataclass(eq=False, kw_only=True)
class Judge(Checked, ABC):
    """Subclass this and write `judge`, or pass a plain function wherever a judge is taken."""

    kind: ClassVar[str] = ""  # a built-in judge's name in a reward file
    reads_prefixes: ClassVar[bool] = False  # a critic may ask it about unfinished text
    name: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.name = self.name or self.kind or type(self).__name__.lower()

    @abstractmethod
    def judge(self, samples: Sequence[Sample]) -> Sequence[Verdict | float | None]:
        """One verdict, or just a score, for each sample."""

    def check(self, columns: Mapping[str, Any]) -> None:
        """Refuse, before any work, prompts that it cannot judge. `columns` has a cell of each."""

    @property
    def checks_an_answer(self) -> bool:
        """Whether it holds a response against what the prompt's row says is right."""
        return False

    def note_progress(self, rollouts: int, share: float) -> None:
        """Told before each rollout: how many there have been, and the share of the run's steps."""

    def observe(self, verdicts: Sequence[Verdict], texts: Sequence[str], step: int) -> list[str]:
        """Told after each rollout what it said of those responses. Gives any new warnings."""
        return []

    def value(self, columns: Mapping[str, Any], column: str) -> Any:
        """A cell of the prompt's row. Letter case is no matter, and `a.b` looks inside `a`."""
        try:
            return looked_up(columns, column)
        except KeyError:
            raise InputError(
                f"The judge {self.name!r} needs the column {column!r}; "
                f"the other columns are {list(columns)}."
            ) from None

    def cell(self, sample: Sample, column: str) -> str:
        """The same, as text."""
        return "" if (cell := self.value(sample.columns, column)) is None else str(cell).strip()

    def metrics(self) -> dict[str, float]:
        """Running figures to log, such as tokens spent."""
        return {}

    def __call__(
        self,
        prompts: Sequence[str | Messages],
        responses: Sequence[str | Messages] | None = None,
        *,
        completions: Sequence[str | Messages] | None = None,
        **columns: Any,
    ) -> list[float | None]:
        """Scores for lists of texts or chats. TRL calls a reward function this way."""
        responses = completions if responses is None else responses
        if responses is None or isinstance(prompts, str) or len(responses) != len(prompts):
            raise InputError("Give a list of prompts and a list of as many responses.")
        per_row = {
            k: v for k, v in columns.items() if isinstance(v, list) and len(v) == len(prompts)
        }
        ids = per_row.pop("completion_ids", [()] * len(prompts))
        samples = [
            Sample.of(prompt, response, columns={k: v[i] for k, v in per_row.items()}, ids=ids[i])
            for i, (prompt, response) in enumerate(zip(prompts, responses, strict=True))
        ]
        verdicts = [v if isinstance(v, Verdict) else Verdict(v) for v in self.judge(samples)]
        if (trainer := columns.get("trainer_state")) is not None:
            for warning in self.observe(verdicts, [s.shown for s in samples], trainer.global_step):
                log.warning(warning)
        return [verdict.score for verdict in verdicts]
