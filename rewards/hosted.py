"""A judge behind any OpenAI-compatible endpoint."""

import functools
import json
import os
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from collab_rlhf import files
from collab_rlhf.errors import InputError, JudgeError, first_line
from collab_rlhf.rewards.briefs import Case, Deliberator, notice, quoted
from collab_rlhf.rewards.judge import Judge, Sample, Verdict
from collab_rlhf.settings import Count, NonNegativeInt, Positive

REPLY_FORMAT = (
    'Reply with one JSON object and nothing else: {"reason": "<one sentence>", "score": <0 to 10>}'
)
MAX_REASON_CHARACTERS = 500

_counting = threading.Lock()  # not the judge's own, so that a judge can be pickled


@functools.cache
def _client(base_url: str | None, key: str, timeout: float, retries: int) -> Any:
    try:
        import openai
    except ImportError:
        raise InputError('A hosted judge needs an extra: pip install ".[hosted]".') from None
    return openai.OpenAI(base_url=base_url, api_key=key, timeout=timeout, max_retries=retries)


def read_reply(content: str) -> Verdict:
    """The reply must be the verdict, whole. A score found inside other text may be a quotation."""
    body = content.strip().removeprefix("```json").strip("`")
    try:
        reply = json.loads(body)
        score = reply["score"]
    except (ValueError, KeyError, TypeError, RecursionError):
        return Verdict(
            None, f"the reply is not a JSON verdict: {content[:MAX_REASON_CHARACTERS]!r}"
        )
    if type(score) not in (int, float) or not 0 <= score <= 10:
        return Verdict(None, f"the reply's score is not a number from 0 to 10: {score!r:.40}")
    return Verdict(float(score), str(reply.get("reason", ""))[:MAX_REASON_CHARACTERS])


@dataclass(eq=False)
class Hosted(Judge, Deliberator):
    """A chat model's score from 0 to 10 under a `rubric`. Verdicts are cached on disk."""

    kind = "hosted"
    model: str
    rubric: str
    base_url: str | None = None  # by default the client's: $OPENAI_BASE_URL, or OpenAI
    api_key_env: str = "OPENAI_API_KEY"  # the variable's name; the key is never stored
    max_calls: Count = 10_000
    concurrency: Count = 8
    retries: NonNegativeInt = 3
    timeout: Positive = 60.0
    max_prompt_characters: Count = 20_000
    cache: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if "@" in urlsplit(self.base_url or "").netloc:
            raise InputError("base_url is saved with a run, so it cannot hold a password.")
        if not self.api_key_env.isidentifier():  # the value may be a key, so it is not quoted
            raise InputError("api_key_env takes the name of an environment variable, not a key.")
        self.spent = Counter(calls=0, prompt_tokens=0, completion_tokens=0, cache_hits=0)
        self._connect()

    def _key(self) -> str:
        if not (key := os.environ.get(self.api_key_env, "").strip()):
            raise InputError(
                f"The hosted judge {self.name!r} needs its key in the environment variable "
                f"{self.api_key_env}. For a server that takes no key, set it to any text."
            )
        return key

    def _connect(self) -> Any:
        return _client(self.base_url, self._key(), self.timeout, self.retries)

    def metrics(self) -> dict[str, float]:
        return dict(self.spent)

    def in_words(self, score: float) -> str:
        return f"{score:g} out of 10"

    def judge(self, samples: Sequence[Sample]) -> list[Verdict]:
        return self.hear([Case(sample) for sample in samples])

    def hear(self, cases: Sequence[Case]) -> list[Verdict]:
        requests = [
            (
                f"You judge a response. {notice(case)}\nRubric: {self.rubric}\n{REPLY_FORMAT}",
                quoted(case, case.sample.prompt[-self.max_prompt_characters :]),
            )
            for case in cases
        ]
        distinct = list(dict.fromkeys(requests))
        with ThreadPoolExecutor(self.concurrency) as pool:
            verdicts = dict(zip(distinct, pool.map(self._verdict, distinct), strict=True))
        return [verdicts[request] for request in requests]

    def _verdict(self, request: tuple[str, str]) -> Verdict:
        client = self._connect()
        key = [str(client.base_url), self.model, request]
        path = files.cache_path("hosted", key) if self.cache else None
        if path and path.exists():
            self._spend(cache_hits=1)
            return Verdict(*json.loads(path.read_text(encoding="utf-8")))
        # The client retries what HTTP reports. This loop retries a reply that holds no verdict.
        for _ in range(self.retries + 1):
            self._spend(calls=1)
            try:
                verdict = self._request(client, *request)
            except Exception as error:
                return Verdict(None, self._redacted(first_line(error))[:MAX_REASON_CHARACTERS])
            if verdict.score is not None:
                if path:
                    files.write_json(path, [verdict.score, verdict.reason])
                break
        return verdict

    def _request(self, client: Any, system: str, user: str) -> Verdict:
        messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
        try:
            reply = client.chat.completions.create(
                model=self.model, messages=messages, temperature=0
            )
        except json.JSONDecodeError:
            return Verdict(None, "the reply is empty or not JSON")
        if usage := getattr(reply, "usage", None):
            self._spend(
                prompt_tokens=usage.prompt_tokens or 0,
                completion_tokens=usage.completion_tokens or 0,
            )
        if not getattr(reply, "choices", None):
            return Verdict(None, "the reply has no choices")
        if not (content := reply.choices[0].message.content):
            return Verdict(None, "the reply has no content: the model may have refused")
        return read_reply(self._redacted(content))

    def _redacted(self, text: str) -> str:
        """Servers quote a rejected key. One too short to be a secret would garble the text."""
        key = self._key()
        return text.replace(key, "[key]") if len(key) >= 8 else text

    def _spend(self, **amounts: int) -> None:
        with _counting:
            if self.spent["calls"] + amounts.get("calls", 0) > self.max_calls:
                raise JudgeError(
                    f"The judge {self.name!r} has spent its budget of {self.max_calls} calls. "
                    "Raise max_calls to go on."
                )
            self.spent.update(amounts)
