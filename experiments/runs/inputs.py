"""What a run was made from, by content or revision: finding it again, and refusing a change."""

import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from collab_rlhf.data import digests, tables
from collab_rlhf.envs import Task
from collab_rlhf.envs.tasks import TUNING_TABLES
from collab_rlhf.errors import InputError
from collab_rlhf.experiments.runs.folder import Run
from collab_rlhf.experiments.runs.options import RunSettings
from collab_rlhf.imports import source_files
from collab_rlhf.models import loading
from collab_rlhf.rewards import Function, Judge
from collab_rlhf.rewards.judges.model_judge import ModelJudge
from collab_rlhf.rewards.storage import is_a_model, reward_file
from collab_rlhf.settings import beside

# By role, such as `prompts` or `reward:0`: a name and a digest.
Inputs = dict[str, dict[str, str]]

KINDS = {
    "model": "base model",
    "prompts": "prompt file",
    "eval_prompts": "held-out prompt file",
    "task": "task file",
    "reward": "reward",
    "judge": "judge's model",
    "module": "module",
}
# A judge's settings that change no verdict. A run that has stopped may need them changed.
OPERATIONAL = {"max_calls", "concurrency", "retries", "timeout", "cache", "api_key_env"}
OPERATIONAL |= {"max_failures", "device"}


def kind_of(role: str) -> str:
    return role.partition(":")[0]


def _mattering(value: Any) -> Any:
    """A run holds its agent's settings itself."""
    if isinstance(value, dict):
        kept = value.keys() - OPERATIONAL - set(TUNING_TABLES)
        return {key: _mattering(value[key]) for key in kept}
    return list(map(_mattering, value)) if isinstance(value, list) else value


def _digest(kind: str, name: str, encoding: str = "utf-8") -> str:
    if kind.endswith("prompts"):
        return tables.revision(name, encoding)
    if kind == "module":
        return digests.of_file(Path(name))
    if kind in ("task", "reward") and (path := reward_file(name)):
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return digests.of_value(_mattering(table | {"rewards": None}))
    return loading.revision(name)


def _if_stored(reward: str) -> str | None:
    return reward if reward and (reward_file(reward) or is_a_model(reward)) else None


def of_job(
    settings: RunSettings,
    task: Task,
    judges: Sequence[Judge],
    backbone: loading.ModelName | None = None,
) -> Inputs:
    """A built-in task's files are part of the release, and no input."""
    own_file = task.is_users
    names = {
        "model": loading.canonical(task.model),
        "model:policy": loading.canonical(backbone) if backbone else None,
        "prompts": settings.prompts or (task.prompts if own_file else None),
        "eval_prompts": settings.eval_prompts,
        "task": str(task.path) if own_file else None,
        "reward:score": _if_stored(settings.judge or ""),
    }
    found = {}
    for index, reward in enumerate(settings.rewards):
        entry = task.rewards.get(reward, reward)
        if isinstance(entry, dict) and own_file:
            name, digest = f"{reward} of {task.path}", digests.of_value(_mattering(entry))
            found[f"reward:{index}"] = {"name": name, "digest": digest}
        elif isinstance(entry, str):
            path = beside(task.folder, entry) if reward in task.rewards else entry
            names[f"reward:{index}"] = _if_stored(path)
    named = (settings.agent, *task.tools, task.turn_env)
    modules = [name.partition(":")[0] for name in named if isinstance(name, str) and ":" in name]
    for judge in judges:
        if isinstance(judge, ModelJudge):
            names[f"judge:{judge.name}"] = str(judge.model)
        elif isinstance(judge, Function):
            modules += judge.modules
    names |= {f"module:{name}": str(path) for name, path in source_files(modules).items()}
    return found | {
        role: {"name": name, "digest": _digest(kind_of(role), name, settings.encoding)}
        for role, name in names.items()
        if name
    }


def changed(run: Run, now: Inputs) -> list[str]:
    """Their roles."""
    then = run.record["inputs"]
    return [role for role in now if role in then and then[role]["digest"] != now[role]["digest"]]


def require_unchanged(run: Run, now: Inputs, way_out: str = "") -> None:
    if roles := changed(run, now):
        listed = " and ".join(f"the {KINDS[kind_of(r)]} {now[r]['name']}" for r in roles)
        way_out = "" if "model" in map(kind_of, roles) else way_out
        raise InputError(
            f"Since {run.folder} began, {listed} changed. Put back what the run had{way_out}."
        )


def _places(name: str, near: Path) -> Iterator[str]:
    """Where a path may be, if its project has moved together with `near` or the working folder."""
    yield name
    parts, near = Path(name).parts, near.resolve()
    for start in range(1, len(parts)):
        for folder in dict.fromkeys([*near.parents, Path.cwd()]):
            yield str(folder.joinpath(*parts[start:]))


def found_again(kind: str, name: str, digest: str, near: Path) -> str | None:
    """The name under which it is now, with the content that it had."""
    if not Path(name).is_absolute():
        is_updated = kind == "model" and loading.revision(name) != digest
        return loading.cached_revision(name, digest) if is_updated else name
    for place in _places(name, near):
        path = Path(place)
        if path.exists() or path.with_name(path.name.partition(":")[0] or "_").exists():
            try:
                if _digest(kind, place) == digest:
                    return place
            except (OSError, ValueError):  # it is something else of that name
                continue
    return None


def locate(run: Run) -> None:
    """Point the run at its inputs as they lie now. One that is not found fails when it is used."""
    record = run.record
    moved: dict[str, str] = {}
    for role, known in record["inputs"].items():
        if kind_of(role) not in ("judge", "module"):  # which are found through the others
            name = known["name"]
            known["name"] = found_again(kind_of(role), name, known["digest"], run.folder) or name
            moved |= {name: known["name"]} if known["name"] != name else {}

    def now(value: Any) -> Any:
        return list(map(now, value)) if isinstance(value, list) else moved.get(value, value)

    if record["text"]["model"] in moved:
        record["settings"]["model"] = record["text"]["model"]  # though a task named it
    for key in ("task", "model", "prompts", "eval_prompts", "reward", "judge"):
        record["settings"][key] = now(record["settings"][key])
    for part in ("text", "policy"):
        record[part]["model"] = now(record[part]["model"])
