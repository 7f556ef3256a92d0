"""Small jobs on which the defaults are measured. Their prompts are model-written, or HH's."""

import difflib
import itertools
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from materials import SMOL

NAMES = "Anna Ben Carla David Elena Farid Grace Hugo Ines Jonas Kim Lucy Marco Nora Omar".split()
CITIES = """Oslo Lima Cairo Paris Tokyo Berlin Madrid Dublin Vienna Athens Prague Lisbon Boston
Denver Sydney Nairobi Toronto Mumbai Seoul Warsaw
Geneva Naples Havana Manila Zurich Dallas""".split()
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()
THINGS = "lamp coat violin bicycle camera kettle ladder mirror carpet tent clock sofa".split()
STORIES = (
    "{name} bought a {thing} in {city} on {day}.",
    "On {day}, {name} took a {thing} to {city}.",
    "A {thing} was sent from {city} to {name} last {day}.",
    "In {city} on {day}, {name} lost a {thing}.",
)
QUESTIONS = {
    "name": "Which person is named?",
    "city": "Which city is named?",
    "day": "Which day is named?",
    "thing": "Which object is named?",
}
ROWS, FINAL_EPISODES = 2560, 256

Row = dict[str, Any]


class Job(NamedTuple):
    arguments: dict[str, Any]  # of `gym.make`
    figure: Callable[[dict[str, Any]], float] = itemgetter("score")  # by which a trial is judged


@dataclass
class Trial:
    job: str
    agent: str = "grpo"
    settings: dict[str, Any] = field(default_factory=dict)  # in place of the defaults
    steps: int | None = None
    minutes: float | None = None
    seed: int = 0
    split: str = "validation"
    eval_every: int | None = None
    episodes: int = 64  # in each evaluation but the last
    pairs: str | None = None


def _stories() -> list[tuple[str, dict[str, str]]]:
    every = list(itertools.product(STORIES, NAMES, CITIES, DAYS, THINGS))
    drawn = random.Random(0).sample(every, ROWS)
    slots = [dict(zip(QUESTIONS, own[1:], strict=True)) for own in drawn]
    return [(own[0].format(**filled), filled) for own, filled in zip(drawn, slots, strict=True)]


def exact(responses: list[str], answer: list[str], **_: Any) -> list[float]:
    return [float(r.strip().lower() == a.lower()) for r, a in zip(responses, answer, strict=True)]


def word_f1(responses: list[str], answer: list[str], **_: Any) -> list[float]:
    """SQuAD's F1, for an answer of one word."""
    said = [re.findall(r"\w+", response.lower()) for response in responses]
    return [2 * (a.lower() in own) / (1 + len(own)) for own, a in zip(said, answer, strict=True)]


def likeness(responses: list[str], answer: list[str], **_: Any) -> list[float]:
    pairs = zip(responses, answer, strict=True)
    return [difflib.SequenceMatcher(None, r.strip(), a).ratio() for r, a in pairs]


def _own(rows: list[Row], *rewards: Callable[..., Any]) -> Job:
    return Job(
        {"model": SMOL, "prompts": rows, "reward": list(rewards)}, lambda f: f["members"]["exact"]
    )


def extraction() -> Job:
    """One word of a sentence, with a shaped reward beside the exact one."""
    rows = [
        {"prompt": f"{story} {question} Answer with one word.", "answer": slots[slot]}
        for (story, slots), (slot, question) in zip(_stories(), itertools.cycle(QUESTIONS.items()))
    ]
    return _own(rows, exact, word_f1)


def sparse() -> Job:
    """The larger of two numbers and nothing else, with no reward for coming close."""
    pairs = random.Random(0).sample(list(itertools.permutations(range(10, 100), 2)), ROWS)
    question = "Which is larger, {} or {}? Reply with the number only."
    return _own(
        [{"prompt": question.format(*two), "answer": str(max(two))} for two in pairs], exact
    )


def share(responses: list[str], answer: list[str], **_: Any) -> list[float]:
    return [len(a) / len(r) if a in r else 0 for r, a in zip(responses, answer, strict=True)]


def larger() -> Job:
    """The README's. A number with a full stop earns most of the shaped reward, which is a trap."""
    ask = "Which is larger, {} or {}? Reply with the number only.".format
    pairs = itertools.product(range(50), repeat=2)
    return _own([{"prompt": ask(*two), "answer": str(max(two))} for two in pairs], exact, share)


def tags() -> Job:
    """A format that the base model never writes."""
    ask = "Write the city in this sentence between <city> and </city>, and nothing else."
    rows = [{"prompt": f"{s} {ask}", "answer": f"<city>{o['city']}</city>"} for s, o in _stories()]
    return _own(rows, exact, likeness)


def helpful(pairs: Path, folder: Path) -> Job:
    """The tutorial's: answer HH's dialogues, under a reward learnt from its pairs."""
    from collab_rlhf.rewards import fit_reward

    if not (reward := folder / "hh-reward").exists():
        fit_reward(pairs, reward)
    return Job({"model": SMOL, "prompts": pairs, "reward": reward}, itemgetter("reward"))


def job(name: str, pairs: str | None, folder: Path) -> Job:
    if name == "helpful":
        assert pairs, "The job `helpful` needs `pairs`, a file of HH's pairs as conversations."
        return helpful(Path(pairs), folder)
    own = {make.__name__: make for make in (extraction, sparse, larger, tags)}
    return own[name]() if name in own else Job({"task": name})
