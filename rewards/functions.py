"""A user's function as a judge."""

import inspect
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from collab_rlhf.errors import InputError, first_line
from collab_rlhf.rewards.judge import Judge, Sample


@dataclass(eq=False)
class Function(Judge):
    """`function(prompts, responses) -> scores` on lists of strings, or its `module:name`.

    A further parameter gets, as a list, the prompt file's column of that name, or `messages`.
    """

    kind = "function"
    function: Callable[..., Any] | str

    def __post_init__(self) -> None:
        self._call = (
            import_named(self.function) if isinstance(self.function, str) else self.function
        )
        if not callable(self._call):
            raise InputError(f"{self.function!r:.80} is neither a judge nor a function.")
        self.name = self.name or getattr(self._call, "__name__", "function").strip("<>")
        super().__post_init__()
        self._extras = list(inspect.signature(self._call).parameters.values())[2:]

    def judge(self, samples: Sequence[Sample]) -> Any:
        rows = [{**sample.columns, "messages": sample.messages} for sample in samples]
        takes_all = any(extra.kind is extra.VAR_KEYWORD for extra in self._extras)
        named = {extra.name for extra in self._extras}
        keys = {key for row in rows for key in row if takes_all or key in named}
        return self._call(
            [sample.prompt for sample in samples],
            [sample.response for sample in samples],
            **{key: [row.get(key) for row in rows] for key in keys - {"prompts", "responses"}},
        )

    def import_path(self) -> str:
        if isinstance(self.function, str):
            return self.function
        path = f"{self._call.__module__}:{getattr(self._call, '__qualname__', '<object>')}"
        if "<" in path or inspect.ismethod(self._call):
            raise InputError(
                f"The judge {self.name!r} cannot be saved, because a file names a function by "
                "`module:name`. Define it at the top level of a module."
            )
        return path


def import_named(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import {path!r} as `module:name`. {first_line(error)}") from None


def as_judge(judge: Judge | Callable[..., Any]) -> Judge:
    return judge if isinstance(judge, Judge) else Function(judge)
