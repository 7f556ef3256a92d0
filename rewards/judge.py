"""The judge protocol: a batch of samples goes in, and a verdict on each comes out."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from collab_rlhf.errors import InputError
from collab_rlhf.settings import Checked

Messages = Sequence[Mapping[str, str]]
# A score in parts that sum to it, in order: each with the count of characters that had earned it.
Spans = Sequence[tuple[int, float]]


def as_text(value: str | Messages) -> str:
    """Chat messages as plain text, for a judge that knows no roles."""
    return value if isinstance(value, str) else "\n\n".join(turn["content"] for turn in value)


def is_chat(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(
        isinstance(turn, Mapping) and "role" in turn and isinstance(turn.get("content"), str)
        for turn in value
    )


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

    @classmethod
    def of(cls, prompt: str | Messages, response: str | Messages, **fields: Any) -> Self:
        """From text or chat messages."""
        for value in (prompt, response):
            if not isinstance(value, str) and not is_chat(value):
                raise InputError(f"Expected text or a list of chat messages, not {value!r:.80}.")
        messages = None if isinstance(prompt, str) else prompt
        return cls(as_text(prompt), as_text(response), messages, **fields)

    @property
    def lead(self) -> str:
        """All that comes before the response in `text`."""
        return self.prompt if self.messages is None and self.continues else f"{self.prompt}\n\n"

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

    def cell(self, sample: Sample, column: str) -> str:
        """Another cell of the prompt's row, as text. The column's letter case is no matter."""
        cells = {key.strip().lower(): value for key, value in sample.columns.items()}
        if column.lower() not in cells:
            raise InputError(
                f"The judge {self.name!r} needs the column {column!r}; "
                f"the other columns are {list(sample.columns)}."
            )
        return "" if (cell := cells[column.lower()]) is None else str(cell).strip()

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
        samples = [
            Sample.of(prompt, response, columns={key: cells[i] for key, cells in per_row.items()})
            for i, (prompt, response) in enumerate(zip(prompts, responses, strict=True))
        ]
        return [v.score if isinstance(v, Verdict) else v for v in self.judge(samples)]
