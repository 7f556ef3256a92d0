"""A task is a TOML file: a model, prompts, two named rewards and a held-out score."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from collab_rlhf import upgrades
from collab_rlhf.envs.scores import Factor
from collab_rlhf.envs.spaces import Rules
from collab_rlhf.envs.turns.tools import Tool, Toolbox
from collab_rlhf.errors import InputError, unknown
from collab_rlhf.guards import Guards
from collab_rlhf.imports import import_named
from collab_rlhf.rewards.reward import NoReward, Reward
from collab_rlhf.rewards.storage import RewardLike, load_reward, read_committee, read_seat
from collab_rlhf.settings import (
    Checked,
    Count,
    NonNegative,
    NonNegativeInt,
    Positive,
    Text,
    beside,
    build,
    read_toml,
)

FORMAT_VERSION = 2
DATA = Path(__file__).resolve().parent / "data"
DEFAULT_TASK = "reviews"
REWARD_NAMES = ("single", "committee")
TUNING_TABLES = ("agent", "policy")
MAX_TURNS = 10
AGENT_TABLES = ("ppo", "grpo", "rloo")

TaskName = str | os.PathLike[str]


@dataclass(frozen=True)
class Task(Checked):
    """The keys of a task file. Its judges are built only when they are asked for."""

    model: str
    prompts: str | None = None
    prompt_column: str | None = None
    chat: bool | Literal["auto"] = "auto"
    system_prompt: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    max_prompt_tokens: Count | None = 256  # None fits the prompts
    keep: Literal["start", "end"] = "end"
    min_new_tokens: NonNegativeInt = 0
    max_new_tokens: Count = 64
    examples: list[dict[str, Any]] = field(default_factory=list)
    stop: list[Text] | Text = field(default_factory=list)
    tools: list[Tool] = field(default_factory=list)
    tool_timeout: Positive = 10.0  # seconds
    turn_env: Callable[[], Any] | str | None = None
    max_turns: Count | None = None  # by default `MAX_TURNS`, where anything can reply
    credit_every: NonNegativeInt = 0
    unfinished_penalty: NonNegative = 0.0
    steps: Count | None = None  # of a run that is given no length
    rewards: dict[str, dict[str, Any] | str] = field(default_factory=dict)
    score: list[dict[str, Any]] = field(default_factory=list)
    guards: Guards | None = None  # `load_task` gives them to a task with a score
    agent: dict[str, Any] = field(default_factory=dict)  # settings that suit this task
    policy: dict[str, Any] = field(default_factory=dict)
    path: Path | None = None  # `load_task` sets these two
    rules: Rules = 2

    @property
    def folder(self) -> Path:
        return self.path.parent if self.path else Path.cwd()

    @property
    def is_users(self) -> bool:
        """It is from a task file that is not built in."""
        return self.path is not None and self.folder != DATA

    @property
    def has_turns(self) -> bool:
        return bool(self.tools or self.turn_env)

    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools, self.tool_timeout)

    def turn_env_maker(self) -> Callable[[], Any] | None:
        return import_named(self.turn_env) if isinstance(self.turn_env, str) else self.turn_env

    def reward(
        self,
        reward: RewardLike,
        device: str = "auto",
        weights: Sequence[float] | None = None,
        reads: str | None = None,
    ) -> Reward:
        """One of this task's rewards by name, any other, or a list of those."""
        own = self._named(reward, device)
        return load_reward(own, device, weights=weights, reads=reads, version=self.rules)

    def _named(self, reward: Any, device: str) -> Any:
        if isinstance(reward, list | tuple):
            return [self._named(entry, device) for entry in reward]
        if isinstance(reward, str) and reward in self.rewards:
            entry = self.rewards[reward]
            if isinstance(entry, str):
                return load_reward(beside(self.folder, entry), device, version=self.rules)
            table = {key: value for key, value in entry.items() if key not in TUNING_TABLES}
            return read_committee({"name": reward} | table, self.folder, device)
        if isinstance(reward, str) and reward in REWARD_NAMES:
            if self.turn_env and not self.rewards and reward == "committee":  # which is the default
                return NoReward()
            if self.path:
                raise InputError(f"{self.path} has no [rewards.{reward}] table.")
            raise InputError(
                f"Your own prompts need a reward of your own: {reward!r} belongs to a task. Pass a "
                f"reward, or task={DEFAULT_TASK!r} if these prompts are openings of reviews."
            )
        return reward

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


def load_task(name: TaskName, rules: Rules = 2) -> Task:
    """A built-in task by name, or a task file."""
    path = DATA / f"{name}.toml" if name in built_in_tasks() else Path(name).expanduser()
    if path.suffix.lower() != ".toml":
        raise unknown("task", str(name), [*built_in_tasks(), "a .toml file"])
    table, version = read_toml(path, FORMAT_VERSION, rules)
    for key in ("model", "prompts"):
        if isinstance(table.get(key), str):
            table[key] = beside(path.parent, table[key], splits=key == "prompts")
    guards = build(Guards, table.get("guards", {}), "guards")
    table |= {
        "path": path.resolve(),
        "rules": rules,
        "guards": guards if table.get("score") else None,
    }
    task = build(Task, table, f"task {path.name}")
    return _from_1(task) if version == 1 else task


def _from_1(task: Task) -> Task:
    rewards = {name: upgrades.committee_from_1(entry) for name, entry in task.rewards.items()}
    return replace(task, rewards=rewards, score=list(map(upgrades.judge_from_1, task.score)))


def choose_task(name: Task | TaskName | None, is_own: bool, rules: Rules = 2) -> Task:
    """Prompts or a `turn_env` with no task are your own job, with no rewards, score or guards."""
    task = name if isinstance(name, Task) else load_task(name or DEFAULT_TASK, rules)
    if name is None and is_own:
        return Task(task.model, rules=rules)
    return task
