"""A task is a TOML file: a model, prompts, two named rewards and a held-out score."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from collab_rlhf.envs.scores import Factor
from collab_rlhf.errors import InputError, unknown
from collab_rlhf.rewards.reward import Reward
from collab_rlhf.rewards.storage import RewardLike, load_reward, read_committee, read_seat
from collab_rlhf.settings import (
    Checked,
    Count,
    NonNegative,
    NonNegativeInt,
    beside,
    build,
    read_toml,
)

FORMAT_VERSION = 1
DATA = Path(__file__).resolve().parent / "data"
DEFAULT_TASK = "reviews"
REWARD_NAMES = ("single", "committee")
TUNING_TABLES = ("agent", "policy")
AGENT_TABLES = ("ppo", "grpo", "rloo")

TaskName = str | os.PathLike[str]


@dataclass(frozen=True)
class Task(Checked):
    """The keys of a task file. Its judges are built only when they are asked for."""

    model: str
    prompts: str | None = None
    prompt_column: str | None = None
    max_prompt_tokens: Count = 256
    keep: Literal["start", "end"] = "end"
    min_new_tokens: NonNegativeInt = 0
    max_new_tokens: Count = 64
    credit_every: NonNegativeInt = 0
    unfinished_penalty: NonNegative = 0.0
    rewards: dict[str, dict[str, Any] | str] = field(default_factory=dict)
    score: list[dict[str, Any]] = field(default_factory=list)
    agent: dict[str, Any] = field(default_factory=dict)  # settings that suit this task
    policy: dict[str, Any] = field(default_factory=dict)
    path: Path | None = None  # set by `load_task`

    @property
    def folder(self) -> Path:
        return self.path.parent if self.path else Path.cwd()

    def reward(self, reward: RewardLike, device: str = "auto") -> Reward:
        """One of this task's rewards by name, or any other."""
        if isinstance(reward, str) and reward in self.rewards:
            entry = self.rewards[reward]
            if isinstance(entry, str):
                return load_reward(beside(self.folder, entry), device)
            table = {key: value for key, value in entry.items() if key not in TUNING_TABLES}
            return read_committee({"name": reward} | table, self.folder, device)
        if isinstance(reward, str) and reward in REWARD_NAMES:
            if self.path:
                raise InputError(f"{self.path} has no [rewards.{reward}] table.")
            raise InputError(
                f"Your own prompts need a reward of your own: {reward!r} belongs to a task. Pass a "
                f"reward, or task={DEFAULT_TASK!r} if these prompts are openings of reviews."
            )
        return load_reward(reward, device)

    def tuned_for(self, reward: RewardLike) -> "Task":
        """With the `agent` and `policy` tables of one of its own rewards laid over the task's."""
        entry = self.rewards.get(reward) if isinstance(reward, str) else None
        own = entry if isinstance(entry, dict) else {}
        if not all(isinstance(own.get(name, {}), dict) for name in TUNING_TABLES):
            raise InputError(f"rewards.{reward}.agent and .policy must be tables of settings.")
        tables = {name: getattr(self, name) | own.get(name, {}) for name in TUNING_TABLES}
        return replace(self, **tables)

    def defaults(
        self, table: Literal["agent", "policy"], agent: str = "", without: Collection[str] = ()
    ) -> dict[str, Any]:
        """A table less the keys `without`, and over it one agent's own, such as `[agent.grpo]`."""
        shared = getattr(self, table)
        if not isinstance(own := shared.get(agent, {}), dict):
            raise InputError(f"{table}.{agent} must be a table of settings, not {own!r:.80}.")
        return {k: v for k, v in shared.items() if k not in (*AGENT_TABLES, *without)} | own

    def factors(self, device: str = "auto") -> list[Factor]:
        return [read_seat(Factor, table, self.folder, device) for table in self.score]


def built_in_tasks() -> list[str]:
    return sorted(path.stem for path in DATA.glob("*.toml"))


def load_task(name: TaskName) -> Task:
    """A built-in task by name, or a task file."""
    path = DATA / f"{name}.toml" if name in built_in_tasks() else Path(name).expanduser()
    if path.suffix.lower() != ".toml":
        raise unknown("task", str(name), [*built_in_tasks(), "a .toml file"])
    table = read_toml(path, FORMAT_VERSION)
    for key in ("model", "prompts"):
        if isinstance(table.get(key), str):
            table[key] = beside(path.parent, table[key])
    return build(Task, table | {"path": path.resolve()}, f"task {path.name}")


def choose_task(name: Task | TaskName | None, own_prompts: bool) -> Task:
    """Prompts with no task are the user's own job, which has no cut, rewards or score."""
    task = name if isinstance(name, Task) else load_task(name or DEFAULT_TASK)
    if name is None and own_prompts:
        return Task(task.model, max_new_tokens=task.max_new_tokens)
    return task
