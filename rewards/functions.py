"""A user's function as a judge."""

import inspect
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from collab_rlhf.errors import InputError
from collab_rlhf.imports import import_named
from collab_rlhf.rewards.judge import Judge, Sample, Verdict


@dataclass(eq=False)
class Function(Judge):
    """`function(prompts, responses) -> scores` on lists of strings, or its `module:name`.

    A further parameter gets, as a list, the prompt file's column of that name, or `messages`.
    With the parameter `tokens`, it may give each response a list: one reward for each token.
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
        extras = {key: [row.get(key) for row in rows] for key in keys - {"prompts", "responses"}}
        if per_token := "tokens" in named - keys:
            extras["tokens"] = tokens = [_tokens_of(sample) for sample in samples]
        scores = self._call(
            [sample.prompt for sample in samples], [sample.response for sample in samples], **extras
        )
        return (
            list(itertools.starmap(_summed, zip(scores, tokens, strict=True)))
            if per_token
            else scores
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


def _tokens_of(sample: Sample) -> Any:
    """Outside an environment there is no policy, and words stand for its tokens."""
    return list(sample.tokens) or re.findall(r"\s*\S+", sample.response)


def _summed(rewards: Any, tokens: Sequence[str]) -> Any:
    if not np.iterable(rewards):
        return rewards
    if len(values := [float(reward) for reward in rewards]) != len(tokens):
        return Verdict(None, f"it returned {len(values)} rewards for {len(tokens)} tokens")
    ends = itertools.accumulate(map(len, tokens))
    return Verdict(sum(values), spans=list(zip(ends, values, strict=True)))


def as_judge(judge: Judge | Callable[..., Any]) -> Judge:
    return judge if isinstance(judge, Judge) else Function(judge)
