"""Rewards as TOML: reading one, and writing one that reads back the same. Nothing is pickled."""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tomli_w

from collab_rlhf import upgrades
from collab_rlhf.data import files
from collab_rlhf.errors import InputError, unknown
from collab_rlhf.rewards.committee.committee import Committee
from collab_rlhf.rewards.committee.escalation import Senior
from collab_rlhf.rewards.committee.members import Member, Scaled
from collab_rlhf.rewards.judge import Judge
from collab_rlhf.rewards.judges import (
    checks,
    classifiers,
    constraints,
    embeddings,
    fluency,
    hosted,
    questions,
    reference,
    repetition,
)
from collab_rlhf.rewards.judges.functions import Function, as_judge
from collab_rlhf.rewards.judges.model_judge import ModelJudge
from collab_rlhf.rewards.reward import Reward, Unscaled
from collab_rlhf.rewards.sums import WeightedSum
from collab_rlhf.settings import beside, build, read_toml, setting_names

T = TypeVar("T")

FORMAT_VERSION = 2
FILE_NAME = "reward.toml"

_BUILT_IN: list[type[Judge]] = [
    checks.Finished,
    checks.Length,
    reference.Reference,
    checks.Regex,
    repetition.Repetition,
    classifiers.Classifier,
    classifiers.Entailment,
    constraints.Constraint,
    embeddings.Probe,
    embeddings.Relevance,
    fluency.Fluency,
    hosted.Hosted,
    questions.Question,
    questions.Rubric,
    Function,
]
JUDGES = {judge.kind: judge for judge in _BUILT_IN}

OneReward = str | os.PathLike[str] | Judge | Callable[..., Any]
RewardLike = OneReward | Sequence[OneReward]


def read_seat(seat: type[T], table: Mapping[str, Any], folder: Path, device: str) -> T:
    """One flat table holds a judge's kind and settings, and those of its seat."""
    if not isinstance(table, Mapping):
        raise InputError(f"A judge must be a table of settings, not {table!r:.80}.")
    if not isinstance(kind := table.get("judge"), str) or kind not in JUDGES:
        raise unknown("judge", kind, JUDGES)
    judge_class, seat_names = JUDGES[kind], setting_names(seat)
    for key in table:
        if key not in (valid := seat_names + setting_names(judge_class)):
            raise unknown(f"{kind} setting", key, valid)
    settings = {key: value for key, value in table.items() if key not in seat_names}
    if issubclass(judge_class, ModelJudge):
        settings.setdefault("device", device)
        if isinstance(settings.get("model"), str):
            settings["model"] = beside(folder, settings["model"])
    placing = {key: value for key, value in table.items() if key in seat_names}
    return build(seat, placing | {"judge": build(judge_class, settings, kind)}, kind)


def read_committee(table: Mapping[str, Any], folder: Path, device: str = "auto") -> Committee:
    """`folder` is where the models that the table names by a relative path lie."""
    table = dict(table)
    state = table.pop("state", None)
    if not isinstance(table.get("members", []), list):
        raise InputError(f"members must be a list of judges, not {table['members']!r:.80}.")
    if "members" in table:
        table["members"] = [read_seat(Member, row, folder, device) for row in table["members"]]
    if "senior" in table:
        table["senior"] = read_seat(Senior, table["senior"], folder, device)
    committee = build(Committee, table, "committee")
    if state is not None:
        committee.load_state(json.loads(state))
    return committee


def reward_file(name: str | os.PathLike[str]) -> Path | None:
    """The TOML file that a reward's name stands for, if it stands for one."""
    path = Path(name).expanduser()
    path = path / FILE_NAME if (path / FILE_NAME).is_file() else path
    return path if path.is_file() or path.suffix.lower() == ".toml" else None


def _read_file(path: Path, device: str, unstated: int) -> Reward:
    table, version = read_toml(path, FORMAT_VERSION, unstated)
    try:
        if "judge" in table:
            seat = read_seat(Member, table, path.parent, device)
            committee = Committee([seat])
            return Unscaled(seat.judge) if committee.lone_judge else committee
        table = upgrades.committee_from_1(table) if version == 1 else table
        return read_committee(table, path.parent, device)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _load_one(reward: OneReward, device: str, reads: str | None, version: int) -> Reward:
    if isinstance(reward, Reward):
        return reward.copy()
    if not isinstance(reward, str | os.PathLike):
        return Unscaled(as_judge(reward))
    if path := reward_file(reward):
        return _read_file(path, device, version)
    if not is_a_model(reward):
        if ":" in str(reward):
            return Unscaled(Function(str(reward), trl=version > 1))
        others = ["a reward file or folder", "a classifier as owner/name", "module:function"]
        raise unknown("reward", str(reward), ["single", "committee", *others])
    member = {"judge": "classifier", "name": "model", "model": str(reward)}
    table = {"members": [member | ({"reads": reads} if reads else {})]}
    table = upgrades.committee_from_1(table) if version == 1 else table
    return read_committee(table, Path.cwd(), device)


def is_a_model(reward: object) -> bool:
    """Whether it is the hub name or the folder of a reward model."""
    if not isinstance(reward, str | os.PathLike) or reward_file(reward):
        return False
    return Path(reward).expanduser().exists() or ("/" in str(reward) and ":" not in str(reward))


def load_reward(
    reward: RewardLike,
    device: str = "auto",
    *,
    weights: Sequence[float] | None = None,
    reads: str | None = None,
    version: int = FORMAT_VERSION,
) -> Reward:
    """A reward of the caller's own, from a TOML file, a folder, a model, a judge or a function.

    A function may be named as `module:name`. It, or a lone judge, is never rescaled. A list is a
    sum under `weights`. `reads` is for a model, and `version` for whatever states none.
    """
    entries: list[Any] = list(reward) if isinstance(reward, list | tuple) else [reward]
    if reads and not any(map(is_a_model, entries)):
        raise InputError("reads is for a reward that is a model's name or folder, and none is.")
    terms = [_load_one(entry, device, reads, version) for entry in entries]
    if weights is None and not isinstance(reward, list | tuple):
        return terms[0]
    for index, (entry, term) in enumerate(zip(entries, terms, strict=True)):
        # One judge that is named, as in a file, stays in the units that its weight was meant for.
        if isinstance(term, Committee) and not isinstance(entry, Reward) and term.lone_judge:
            terms[index] = Unscaled(term.lone_judge, max_failures=term.max_failures)
    return WeightedSum(terms, [1.0] * len(terms) if weights is None else weights)  # type: ignore[arg-type]


def _changed_settings(value: Any, skip: tuple[str, ...]) -> dict[str, Any]:
    """The fields that differ from their defaults, and the model, whose default may change."""
    return {
        field.name: setting
        for field in dataclasses.fields(value)
        if field.name not in skip
        and (setting := getattr(value, field.name)) not in (None, [])
        and (setting != field.default or field.name == "model")
    }


def _seat_table(seat: Scaled, folder: Path) -> dict[str, Any]:
    judge = seat.judge
    if type(judge) not in _BUILT_IN:
        raise InputError(
            f"The judge {judge.name!r} cannot be saved: a file holds built-in judges and functions."
        )
    table = {"judge": judge.kind} | _changed_settings(judge, ("device",))
    if isinstance(judge, Function):
        table["function"] = judge.import_path()
    if isinstance(judge, ModelJudge) and Path(judge.model).is_relative_to(folder):
        table["model"] = str(Path(judge.model).relative_to(folder))  # the folder can be moved
    return table | _changed_settings(seat, ("judge",))


def save_reward(committee: Committee, path: str | os.PathLike[str]) -> Path:
    """Write a TOML file, or `reward.toml` in a folder, with every scale and fitted weight."""
    if not isinstance(committee, Committee):
        raise InputError("Only a Committee can be saved as a file.")
    path = Path(path)
    path = path if path.suffix.lower() == ".toml" else path / FILE_NAME
    folder = path.parent.resolve()
    table = {"version": FORMAT_VERSION} | _changed_settings(committee, ("members", "senior"))
    table["join"] = committee.join
    table["members"] = [_seat_table(member, folder) for member in committee.members]
    if committee.senior:
        table["senior"] = _seat_table(committee.senior, folder)
        table["state"] = json.dumps(committee.state())
    folder.mkdir(parents=True, exist_ok=True)
    files.write_text(path, tomli_w.dumps(table))
    return path
