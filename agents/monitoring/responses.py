"""A judged response as plain values: a row of a run's logs, and of its report."""

from collections.abc import Mapping
from typing import Any, TypedDict

from collab_rlhf.data.chats import transcript
from collab_rlhf.rewards import Verdict

Ending = Mapping[str, Any]  # an episode's last info


class Response(TypedDict):
    prompt: str
    response: str  # all that followed the prompt
    tokens: int
    finished: bool
    reward: float | None
    scores: dict[str, float | None]  # by judge, in its own units
    reasons: dict[str, str]


def paid(ending: Ending) -> float:
    """With any wrapper's part, where a `Monitor` saw it."""
    if "episode" in ending:
        return ending["episode"]["r"]
    return ending["verdict"].score + ending["scores"].get("turn_env", 0.0)


def said(ending: Ending) -> str:
    return transcript(ending["messages"]) if "messages" in ending else ending["response"]


def reasons_of(verdict: Verdict | None) -> dict[str, str]:
    return {name: part.reason for name, part in verdict.parts.items()} if verdict else {}


def response_of(ending: Ending) -> Response:
    return Response(
        prompt=ending["prompt"],
        response=said(ending),
        tokens=len(ending["tokens"]),
        finished=ending["finished"],
        reward=float(paid(ending)),
        scores=ending["scores"],
        reasons=reasons_of(ending["verdict"]),
    )
