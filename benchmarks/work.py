"""One piece of work, as both our trainer and a peer's are handed it. Peers import this too."""

import json
import resource
import sys
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Work:
    model: str
    reward_model: str  # a classifier with the policy's tokenizer, as TRL's PPO needs
    prompts: str  # a JSON file of texts, each `prompt_tokens` long
    prompt_tokens: int = 12
    new_tokens: int = 24
    responses: int = 64
    minibatch: int = 16
    epochs: int = 2
    top_blocks: int | None = None  # None trains every block; a peer gets LoRA on as many
    rollouts: int = 4  # the first warms up, and is not timed
    attention: str = "sdpa"  # the peer's

    @classmethod
    def from_argv(cls) -> "Work":
        return cls(**json.loads(sys.argv[1]))

    def texts(self) -> list[str]:
        return json.loads(Path(self.prompts).read_text(encoding="utf-8"))

    def report(self, rollout_ends: list[float]) -> None:
        seconds = (rollout_ends[-1] - rollout_ends[0]) / (len(rollout_ends) - 1)
        report(tokens_per_second=self.responses * self.new_tokens / seconds)


def report(**figures: object) -> None:
    """The last line that a measured process prints."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if torch.cuda.is_available():
        peak = torch.cuda.max_memory_allocated()
    print("\n" + json.dumps(figures | {"peak_gb": peak / 1e9}))
