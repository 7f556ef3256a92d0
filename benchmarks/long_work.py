"""GRPO with LoRA on long responses: one piece of work, as both we and TRL are handed it."""

import json
import sys
import time
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from work import report

TOOL_OUTPUT = (
    "The tool ran, and gave this: 16 - 3 - 4 = 9, and 9 * 2 = 18. Go on with the next step."
)


@dataclass(frozen=True)
class LongWork:
    """One optimiser step a rollout, on the whole vocabulary, with no KL."""

    model: str
    prompts: str  # a JSON file of chats or texts, which both take in order
    groups: int = 4
    group_size: int = 8
    new_tokens: int = 192  # in a turn
    turns: int = 1
    lora_rank: int = 16
    learning_rate: float = 1e-6  # so low that neither side's lengths drift
    rollouts: int = 1  # timed, after one that warms up
    warm_up_tokens: int | None = None  # where a whole rollout would take the peer minutes
    peer: dict[str, Any] = field(default_factory=dict)  # TRL's own settings

    @classmethod
    def from_argv(cls) -> "LongWork":
        return cls(**json.loads(sys.argv[1]))

    def rows(self) -> list[Any]:
        """The prompts of every rollout, the warm-up's first."""
        rows = json.loads(Path(self.prompts).read_text(encoding="utf-8"))
        return [rows[index % len(rows)] for index in range(self.groups * (self.rollouts + 1))]


def arbitrary(completions: list[Any], **_: Any) -> list[float]:
    """Free, and different for each response, so that no group can be left out of the update."""
    return [zlib.crc32(f"{row}{text}".encode()) / 2**32 for row, text in enumerate(completions)]


class Meter:
    """The time at which each rollout's update ended, and the lengths that the policy wrote."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.lengths: list[list[int]] = []

    def mark(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    def report(self) -> None:
        lengths = sorted(length for rollout in self.lengths[1:] for length in rollout)
        report(
            tokens_per_second=sum(lengths) / (self.times[-1] - self.times[0]),
            lengths=[lengths[0], lengths[len(lengths) // 2], lengths[-1]],
            tokens=sum(lengths),
        )
