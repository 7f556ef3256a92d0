"""A run's folder: its settings, evaluations, checkpoint and TensorBoard events."""

import dataclasses
import itertools
import json
import math
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, Self

import filelock
import safetensors

from collab_rlhf import imports, processes
from collab_rlhf.data import files
from collab_rlhf.errors import InputError
from collab_rlhf.experiments.runs.migrations import migrated
from collab_rlhf.experiments.runs.options import RunSettings
from collab_rlhf.settings import build, check_version

FORMAT_VERSION = 4
LOGS = Path("tensorboard_logs")
RECORD = "run.json"
PARTS = ("settings", "agent", "policy", "text")
PACKAGES = ("collab-rlhf", "torch", "transformers", "stable-baselines3", "gymnasium")


def new_folder(parent: Path, stem: str) -> Path:
    """Make `stem_N` for the first free N. Two commands never get the same one."""
    return processes.from_main(_first_free(parent, stem) if processes.is_main() else parent)


def _first_free(parent: Path, stem: str) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        try:
            (folder := parent / f"{stem}_{number}").mkdir()
        except FileExistsError:
            continue
        break
    return folder


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None


@dataclass
class Run:
    folder: Path
    record: dict[str, Any]

    @classmethod
    def create(cls, folder: Path, settings: RunSettings, resolved: dict[str, Any]) -> Self:
        """`resolved` is what the task and the defaults made of the settings."""
        versions = {name: version(name) for name in PACKAGES}
        record = {"version": FORMAT_VERSION, "settings": dataclasses.asdict(settings), "inputs": {}}
        record |= resolved | {"versions": versions | {"python": platform.python_version()}}
        processes.wait()  # the others may still be checking that the folder is vacant
        if processes.is_main():
            try:
                with files.new_folder_at(folder) as draft:
                    files.write_json(draft / RECORD, record)
            except OSError:
                files.require_vacant(folder)  # of two runs at once, one wins
                raise
        return cls(folder, record)

    @classmethod
    def open(cls, folder: str | Path) -> Self:
        if not is_run(folder):
            raise InputError(f"{folder} is not a run's folder: it has no {RECORD}.")
        return cls.of_config(Path(folder))

    @classmethod
    def of_config(cls, path: Path) -> Self:
        """From a run's folder, its record, or a copy of that."""
        path = path / RECORD if path.is_dir() else path
        if path.name == RECORD:
            imports.distrust(path.parent)
        record = read_json(path)
        if not isinstance(record, dict) or not all(isinstance(record.get(k), dict) for k in PARTS):
            raise InputError(f"{path} is not the record of a run, as its {RECORD} is.")
        record = migrated(record)
        check_version(record.get("version"), FORMAT_VERSION, path)
        return cls(path.parent, record)

    @contextmanager
    def held(self) -> Iterator[None]:
        """One command trains a run at a time. The system frees the lock if that one is killed."""
        lock = filelock.FileLock(self.folder / ".lock")
        try:
            if processes.is_main():
                lock.acquire(blocking=False)
                for unfinished in self.folder.glob(f".*{files.DRAFT}"):
                    unfinished.unlink()
        except filelock.Timeout:
            raise InputError(f"Another command is training {self.folder} now.") from None
        try:
            yield
        finally:
            lock.release()

    @property
    def settings(self) -> RunSettings:
        return build(RunSettings, self.record["settings"], "run")

    @property
    def seconds(self) -> dict[str, float]:
        """Spent on `evaluation` after the first, on `training`, and within that on the `reward`."""
        return self.record.get("seconds", {})

    @property
    def last_step(self) -> float:
        """Where it ends. Unless steps alone bound it, that is known only once it has."""
        return self.record.get("last_step") or self.settings.steps or math.inf

    @property
    def finished(self) -> bool:
        """With a final evaluation, which is of the weights in the checkpoint."""
        last = max((row["step"] for row in self.evaluations()), default=0)
        if last < self.last_step or not self.checkpoint.exists():  # it may have been deleted
            return last >= self.last_step
        try:
            with safetensors.safe_open(self.checkpoint, "np") as file:
                return json.loads(file.metadata()["progress"])["counters"]["num_timesteps"] >= last
        except safetensors.SafetensorError:
            return False

    def update(self, **entries: Any) -> None:
        self.record |= entries
        if processes.is_main():
            files.write_json(self.folder / RECORD, self.record)

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint.safetensors"

    @property
    def best(self) -> Path:
        """The weights with the highest reward on validation prompts."""
        return self.folder / "best.safetensors"

    def responses(self, which: Literal["before", "after"]) -> list[Any]:
        """Those of the first evaluation, or of the latest."""
        path = self.folder / f"{which}.jsonl"
        return list(map(json.loads, path.read_bytes().splitlines())) if path.exists() else []

    def evaluations(self) -> list[dict[str, Any]]:
        """In order of `step`: each one's figures, and a few `samples`."""
        path = self.folder / "evaluations.json"
        return read_json(path) if path.exists() else []

    def add_evaluation(self, step: int, figures: dict[str, Any]) -> None:
        self.keep_evaluations(step - 1, {"step": step} | figures)

    def keep_evaluations(self, last_step: int, *more: dict[str, Any]) -> None:
        if processes.is_main() and (more or self.evaluations()):
            earlier = [row for row in self.evaluations() if row["step"] <= last_step]
            files.write_json(self.folder / "evaluations.json", [*earlier, *more])


def is_run(folder: str | Path) -> bool:
    return Path(folder, RECORD).is_file()


def find_runs(logs: Path) -> list[Run]:
    if not (records := sorted(p for p in logs.rglob(RECORD) if files.DRAFT not in str(p))):
        raise InputError(f"There are no runs in {logs}.")
    return [Run.open(record.parent) for record in records]
