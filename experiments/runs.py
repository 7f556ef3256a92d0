"""A run's folder: its settings, evaluations, checkpoint and TensorBoard events."""

import dataclasses
import itertools
import json
import platform
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from collab_rlhf import files
from collab_rlhf.errors import InputError
from collab_rlhf.experiments.options import RunSettings
from collab_rlhf.settings import build, check_version

FORMAT_VERSION = 1
LOGS = Path("tensorboard_logs")
RECORD = "run.json"
PACKAGES = ("collab-rlhf", "torch", "transformers", "stable-baselines3", "gymnasium")


def new_folder(parent: Path, stem: str) -> Path:
    """Make `stem_N` for the first free N. Two processes never get the same one."""
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        try:
            (folder := parent / f"{stem}_{number}").mkdir()
        except FileExistsError:
            continue
        break
    return folder


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None


@dataclass
class Run:
    folder: Path
    record: dict[str, Any]

    @classmethod
    def create(cls, folder: Path, settings: RunSettings, resolved: dict[str, Any]) -> Self:
        """`resolved` is what the task and the defaults made of the settings."""
        files.require_vacant(folder)
        folder.mkdir(parents=True, exist_ok=True)
        versions = {name: version(name) for name in PACKAGES} | {
            "python": platform.python_version()
        }
        record = {"version": FORMAT_VERSION, "settings": dataclasses.asdict(settings)}
        record |= resolved | {"versions": versions}
        try:
            with (folder / RECORD).open("x", encoding="utf-8") as file:  # of two at once, one wins
                json.dump(record, file, indent=1)
        except FileExistsError:
            raise InputError(f"Another run has just taken {folder}.") from None
        return cls(folder, record)

    @classmethod
    def open(cls, folder: str | Path) -> Self:
        if not is_run(folder):
            raise InputError(f"{folder} is not a run's folder: it has no {RECORD}.")
        record = _read_json(Path(folder, RECORD))
        check_version(record.get("version"), FORMAT_VERSION, Path(folder, RECORD))
        return cls(Path(folder), record)

    @property
    def settings(self) -> RunSettings:
        return build(RunSettings, self.record["settings"], "run")

    def extend(self, steps: int) -> None:
        self.record["settings"]["steps"] = steps
        files.write_json(self.folder / RECORD, self.record)

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint.safetensors"

    def evaluations(self) -> list[dict[str, Any]]:
        """In order of `step`: each one's figures, and a few `samples`."""
        path = self.folder / "evaluations.json"
        return _read_json(path) if path.exists() else []

    def add_evaluation(self, step: int, figures: dict[str, Any]) -> None:
        earlier = [row for row in self.evaluations() if row["step"] < step]
        files.write_json(self.folder / "evaluations.json", [*earlier, {"step": step} | figures])


def is_run(folder: str | Path) -> bool:
    return Path(folder, RECORD).is_file()


def find_runs(logs: Path) -> list[Run]:
    if not (records := sorted(logs.rglob(RECORD))):
        raise InputError(f"There are no runs in {logs}.")
    return [Run.open(record.parent) for record in records]
