"""A user's function as a judge."""

import copy
import functools
import inspect
import itertools
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from collab_rlhf.calling import TimedOut, within
from collab_rlhf.errors import InputError, JudgeError
from collab_rlhf.imports import import_named
from collab_rlhf.rewards.judge import Judge, Sample, Verdict
from collab_rlhf.rewards.judges.signatures import OWN_NAMES, TRL_NAMES, Signature
from collab_rlhf.settings import Positive

MAX_TIMEOUTS = 3  # calls in a row

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Function(Judge):
    """`function(prompts, responses)` on lists of strings, one written for TRL, or `module:name`.

    A further parameter gets, as a list, the prompt file's column of that name, or `messages`.
    With the parameter `tokens`, it may give each response a list: one reward for each token.
    """

    kind = "function"
    function: Callable[..., Any] | str
    _: KW_ONLY
    timeout: Positive = 60.0  # seconds for one call
    trl: bool = True  # False gives `completions` as text always, and takes None as an abstention

    def __post_init__(self) -> None:
        self._call = (
            import_named(self.function) if isinstance(self.function, str) else self.function
        )
        if not callable(self._call):
            raise InputError(f"{self.function!r:.80} is neither a judge nor a function.")
        self.has_own_name = bool(self.name)
        inner = self.wrapped
        self.name = self.name or getattr(inner, "__name__", type(inner).__name__).strip("<>")
        super().__post_init__()
        self.signature = Signature.of(self._call, self.name)
        self._columns: set[str] = set()  # of the prompts, though a sample may lack some
        self._wants_chats = False
        self._timeouts = 0
        self._logged: dict[str, float] = {}
        self.note_progress(0, 0.0)

    @property
    def wrapped(self) -> Any:
        """The function under any `functools.partial`."""
        inner = self._call
        while isinstance(inner, functools.partial) and not hasattr(inner, "__name__"):
            inner = inner.func
        return inner

    @property
    def modules(self) -> list[str]:
        """The one that it was named in, and the one that defines it."""
        named = [self.function.partition(":")[0]] if isinstance(self.function, str) else []
        return [*named, getattr(self.wrapped, "__module__", None) or ""]

    def check(self, columns: Mapping[str, Any]) -> None:
        self.signature.require_bindable(columns)
        self._columns |= set(columns)

    @property
    def checks_an_answer(self) -> bool:
        columns = {column.strip().lower() for column in self._columns} - {*OWN_NAMES}
        return any(name.lower() in columns for name in self.signature.names)

    def note_progress(self, rollouts: int, share: float) -> None:
        last = round(rollouts / share) if rollouts and share else 2**31
        self._trainer_state = SimpleNamespace(global_step=rollouts, max_steps=last, epoch=share)

    def metrics(self) -> dict[str, float]:
        return dict(self._logged)

    def judge(self, samples: Sequence[Sample]) -> list[Any]:
        try:
            return self._scores(samples, self._wants_chats)
        except TypeError as error:
            if self._wants_chats or not self._follows_trl or "string indices" not in str(error):
                raise
        # As TRL's own do, it reads completion[0]["content"], though these prompts are text.
        scores = self._scores(samples, True)
        self._wants_chats = True
        return scores

    @property
    def _follows_trl(self) -> bool:
        return self.trl and self.signature.is_trls

    def _scores(self, samples: Sequence[Sample], as_chats: bool) -> list[Any]:
        notes: dict[str, Sequence[Any]] = {}
        call = self._bound(samples, as_chats, notes)
        try:
            scores = within(self.timeout, lambda: self._listed(call()))
        except TimedOut:
            raise self._after_timeout(len(samples)) from None
        self._timeouts = 0
        if len(scores) != len(samples):
            return scores
        return [
            self._verdict(score, sample, "; ".join(f"{k}: {v[row]}" for k, v in notes.items()))
            for row, (score, sample) in enumerate(zip(scores, samples, strict=True))
        ]

    def _after_timeout(self, count: int) -> Exception:
        cause = f"took more than its timeout of {self.timeout:g} seconds"
        self._timeouts += 1
        if self._timeouts >= MAX_TIMEOUTS:
            self._timeouts = 0
            return JudgeError(f"The function {self.name!r} {cause}, {MAX_TIMEOUTS} times in a row.")
        if count > 1:
            log.warning("%r %s on %d responses, so each is tried alone.", self.name, cause, count)
        return TimeoutError(f"it {cause}")

    def _bound(
        self, samples: Sequence[Sample], as_chats: bool, notes: dict[str, Sequence[Any]]
    ) -> Callable[[], Any]:
        """The call, on copies that the function is free to change."""
        signature = self.signature
        keys = self._columns.union(*(sample.columns for sample in samples))
        signature.require_bindable(keys)
        prompts, responses = [s.prompt for s in samples], [s.response for s in samples]
        sides = [_as_in_trl(s, as_chats) for s in samples] if self._follows_trl else None
        columns = {key: [sample.columns.get(key) for sample in samples] for key in keys}
        known: dict[str, Any] = {"completion_ids": list(map(_ids_of, samples)), **columns}
        known |= {
            "prompts": [prompt for prompt, _ in sides] if sides else prompts,
            "completions": [completion for _, completion in sides] if sides else responses,
            "responses": responses,
            "messages": [s.conversation if s.turns else s.messages for s in samples],
        }
        if self._is_per_token:
            known["tokens"] = [_tokens_of(sample) for sample in samples]
        hooks = {"log_extra": notes.__setitem__, "log_metric": self._log_metric}
        known |= hooks | {"trainer_state": self._trainer_state}

        offered = {*keys, "messages"} - {"prompts", "responses"}
        offered |= {"prompts", *TRL_NAMES} if signature.is_trls else set()
        rest = signature.parameters[2 * signature.by_position :]
        unnamed = offered - {*signature.names} if signature.takes_all else ()
        folded = {key.strip().lower(): key for key in known} | {key: key for key in known}
        bound = self._call.keywords if isinstance(self._call, functools.partial) else {}
        sources = {key: key for key in unnamed} | {
            p.name: source
            for p in rest
            if p.name not in bound and (source := folded.get(p.name) or folded.get(p.name.lower()))
        }
        given = {n: known[k] if k in hooks else copy.deepcopy(known[k]) for n, k in sources.items()}
        leading = [prompts, responses] if signature.by_position else []
        leading += [given.pop(p.name, p.default) for p in rest if p.kind is p.POSITIONAL_ONLY]
        return functools.partial(self._call, *leading, **given)

    def _log_metric(self, name: str, value: float) -> None:
        self._logged[name] = float(value)

    @property
    def _is_per_token(self) -> bool:
        return "tokens" in self.signature.names and "tokens" not in self._columns

    def _listed(self, result: Any) -> Any:
        if inspect.isawaitable(result):

            async def awaited() -> Any:
                return self._listed(await result)

            return awaited()
        if isinstance(result, Mapping | str) or not np.iterable(result):
            raise self._misshapen(result)
        return list(result)

    def _misshapen(self, value: Any) -> JudgeError:
        return JudgeError(
            f"The function {self.name!r} returned {value!r:.80}. It gets lists, and must return a "
            "list with one number for each response."
        )

    def _verdict(self, score: Any, sample: Sample, reason: str) -> Any:
        is_list = isinstance(score, list | tuple)
        if isinstance(score, Mapping) or (is_list and not self._is_per_token):
            raise self._misshapen([score])
        if self._is_per_token and np.iterable(score):
            return _summed(score, _tokens_of(sample))
        if score is None and self._follows_trl:
            return Verdict(None, reason or "it returned None", applies=False)
        return score if isinstance(score, Verdict) else Verdict(score, reason)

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


def _as_in_trl(sample: Sample, as_chats: bool) -> tuple[Any, Any]:
    """The prompt and the completion: messages where the file's prompt is a chat."""
    if sample.turns:
        return list(sample.conversation[: -len(sample.turns)]), sample.turns
    if not as_chats and (sample.messages is None or sample.wrapped):
        return sample.prompt, sample.response
    asked = sample.messages or [{"role": "user", "content": sample.prompt}]
    return list(asked), [{"role": "assistant", "content": sample.response}]


def _tokens_of(sample: Sample) -> Any:
    """Outside an environment there is no policy, and words stand for its tokens."""
    return list(sample.tokens) or re.findall(r"\s*\S+", sample.response)


def _ids_of(sample: Sample) -> list[int]:
    numbers: dict[str, int] = {}
    words = () if sample.ids else sample.response.split()
    return list(sample.ids) or [numbers.setdefault(word, len(numbers)) for word in words]


def _summed(rewards: Any, tokens: Sequence[str]) -> Verdict:
    if len(values := [float(reward) for reward in rewards]) != len(tokens):
        return Verdict(None, f"it returned {len(values)} rewards for {len(tokens)} tokens")
    ends = itertools.accumulate(map(len, tokens))
    return Verdict(sum(values), spans=list(zip(ends, values, strict=True)))


def as_judge(judge: Judge | Callable[..., Any]) -> Judge:
    return judge if isinstance(judge, Judge) else Function(judge)


def unused_name(name: str, taken: Sequence[str]) -> str:
    numbered = (f"{name}_{number}" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


def named_apart(judge: Judge, taken: Sequence[str]) -> Judge:
    """Two partials of one function, or two lambdas, have no names to tell them apart."""
    if isinstance(judge, Function) and not judge.has_own_name and judge.name in taken:
        return replace(judge, name=unused_name(judge.name, taken))
    return judge
