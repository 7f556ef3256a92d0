"""How much does the committee help? `collab-rlhf study FOLDER` runs this."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from collab_rlhf import processes
from collab_rlhf.data import files
from collab_rlhf.envs import load_task
from collab_rlhf.errors import InputError
from collab_rlhf.experiments.runs import training
from collab_rlhf.experiments.runs.factory import Variant
from collab_rlhf.experiments.runs.folder import Run, is_run
from collab_rlhf.experiments.runs.options import RunSettings
from collab_rlhf.experiments.studies import findings
from collab_rlhf.experiments.studies.arms import VARIANTS
from collab_rlhf.experiments.studies.flaws import FLAWS

STEPS = {"short": 35_000, "long": 70_000}
OTHER_TASKS = ["instructions", "summaries"]


@dataclass
class Part:
    length: str
    rewards: list[str]  # the task's own, or `VARIANTS`
    on_the_main_task: bool = True
    on_other_tasks: bool = False
    seeds: int = 3


PARTS = {
    "main": Part("long", ["committee", "single"], seeds=5),
    "tasks": Part("long", ["committee", "single"], on_the_main_task=False, on_other_tasks=True),
    "joins": Part("short", ["committee", "mean", "gdpo"], on_other_tasks=True),
    "flaws": Part("short", ["committee", "mean", *FLAWS, *(f"{flaw}-mean" for flaw in FLAWS)]),
    "senior": Part("short", ["committee", "senior-all", "senior-disputed", "senior-random"]),
}


@dataclass
class Study:
    out: Path
    task: str
    steps: dict[str, int]

    def finished(self, task: str, length: str, reward: str, seed: int) -> Run:
        """That run, trained now as far as it has not been."""
        steps, watched = self.steps[length], task == self.task and reward in ("committee", "single")
        settings = RunSettings(task=task, reward=reward, seed=seed, steps=steps, eval_split="test")
        settings.eval_every = 10_000 if watched else STEPS["long"]
        folder = self.out / f"{Path(task).stem}-{length}" / training.run_name(settings)
        if (length, reward) == ("long", "committee"):
            self._begin_from(self.finished(task, "short", reward, seed), folder, steps)
        run = Run.open(folder) if is_run(folder) else None
        if run and run.settings.steps != steps:
            raise InputError(f"{folder} is of {run.settings.steps:,} steps: name a new folder.")
        if run and run.finished:
            return run
        variant = None
        if reward in VARIANTS:
            committee = VARIANTS[reward](load_task(task))
            variant = Variant(committee, "committee", collaborative=committee.balances)
        if run:
            return training.resume(folder, variant=variant)
        return training.train(settings, folder, variant)

    def _begin_from(self, short: Run, folder: Path, steps: int) -> None:
        """A short run is the start of a long one, so that much is trained once."""
        if processes.is_main() and short.checkpoint.exists() and not is_run(folder):
            with files.new_folder_at(folder) as draft:
                shutil.copytree(short.folder, draft, dirs_exist_ok=True)
                Run(draft, dict(short.record)).update(
                    settings=short.record["settings"] | {"steps": steps}
                )
        processes.wait()


def run_study(
    out: Path, parts: Sequence[str], seeds: int | None, steps: int | None, task: str
) -> None:
    """Seed by seed, so that a study that is stopped early has whole pairs."""
    if (seeds is not None and seeds < 1) or (steps is not None and steps < 2):
        raise InputError("--seeds must be 1 or more, and --steps 2 or more.")
    study = Study(out, task, {"short": steps // 2, "long": steps} if steps else STEPS)
    for part in (PARTS[name] for name in parts or PARTS):
        for seed in range(seeds or part.seeds):
            for own in [task] * part.on_the_main_task + OTHER_TASKS * part.on_other_tasks:
                for reward in part.rewards:
                    study.finished(own, part.length, reward, seed)
    if processes.is_main():
        findings.report(out)
