"""Exporting a run's policy, and finding the model that an export began as."""

from pathlib import Path

from collab_rlhf.agents import exporting
from collab_rlhf.agents.exporting import FORMAT_VERSION, ORIGIN
from collab_rlhf.data import files
from collab_rlhf.errors import InputError
from collab_rlhf.experiments.runs import inputs
from collab_rlhf.experiments.runs.folder import Run, read_json
from collab_rlhf.experiments.runs.options import Checkpoint
from collab_rlhf.experiments.runs.policies import is_best_of_n, load_policy
from collab_rlhf.models import adapters
from collab_rlhf.settings import check_version


def export(
    run: Run,
    folder: Path,
    adapter: bool = False,
    dtype: str = "auto",
    checkpoint: Checkpoint = "last",
) -> None:
    if is_best_of_n(run):
        raise InputError(f"{run.folder} samples the base model, so it has no weights to export.")
    files.require_vacant(folder)
    exporting.export(load_policy(run, "cpu", checkpoint), folder, adapter, dtype)


def is_export(name: str) -> bool:
    return Path(name, ORIGIN).is_file()


def origin_of(name: str) -> str | None:
    """The model that an export or an adapter began as, if that is still to be had."""
    if not is_export(name):
        return adapters.base_of(name)
    origin = read_json(Path(name, ORIGIN))
    check_version(origin.get("version"), FORMAT_VERSION, Path(name, ORIGIN))
    return inputs.found_again("model", origin["name"], origin["revision"], Path(name))
