"""How much does the committee help? `collab-rlhf study FOLDER` runs this."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from collab_rlhf import processes
from collab_rlhf.envs import Task, load_task
from collab_rlhf.errors import InputError
from collab_rlhf.experiments.reports import tables
from collab_rlhf.experiments.runs import training
from collab_rlhf.experiments.runs.factory import Variant
from collab_rlhf.experiments.runs.folder import Run, find_runs, is_run
from collab_rlhf.experiments.runs.options import RunSettings
from collab_rlhf.experiments.studies.labels import Labelled, Queries
from collab_rlhf.rewards import Committee, Repetition

Maker = Callable[[Task, int], Variant]  # from the task, and the run's steps


def _named(task: Task, name: str) -> Committee:
    if not isinstance(reward := task.reward(name), Committee):
        raise InputError(f"The study needs the task's reward {name!r} as a table of members.")
    return reward


def plain_mean(task: Task, steps: int) -> Variant:
    members = [replace(member, weight=1.0) for member in _named(task, "committee").members]
    return Variant(Committee(members, "mean"), "committee")


def single_and_repetition(task: Task, steps: int) -> Variant:
    """The committee, less every member but the single model and the repetition check."""
    committee, single = _named(task, "committee"), _named(task, "single").members[0].name
    kept = [m for m in committee.members if m.name == single or isinstance(m.judge, Repetition)]
    return Variant(replace(committee, members=kept), "single")


def labelled(name: str, queries: Queries) -> Maker:
    def make(task: Task, steps: int) -> Variant:
        plain, responses = _named(task, name), steps // task.max_new_tokens
        options = {"factors": task.factors(), "queries": queries, "responses": max(responses, 1)}
        reward = Labelled(plain.members, plain.join, **options)  # type: ignore[arg-type]
        return Variant(reward, "committee", collaborative=len(plain.members) > 1)

    return make


@dataclass
class Part:
    steps: int
    eval_every: int
    rewards: dict[str, Maker | None]  # None is the task's own reward of that name
    seeds: int = 3
    tasks: list[str] = field(default_factory=list)  # by default, the study's
    settings: dict[str, list[str]] = field(default_factory=dict)  # by reward, as for --set


BOTH: dict[str, Maker | None] = {"single": None, "committee": None}
# These go over the committee's settings. Under its own, a corrected single model leaves the guards.
FOR_CORRECTED_SINGLE = ["kl_coef=0.02", "novelty=0.009"]
PARTS = {
    "main": Part(70_000, 10_000, BOTH, seeds=5),
    "ablation": Part(
        70_000, 25_000, {"mean": plain_mean, "single+repetition": single_and_repetition}
    ),
    "labels": Part(
        70_000,
        25_000,
        {
            "single-fitted-once": labelled("single", "once"),
            "single-refitted": labelled("single", "random"),
            "committee-refitted": labelled("committee", "disagreement"),
        },
        settings={
            "single-fitted-once": FOR_CORRECTED_SINGLE,
            "single-refitted": FOR_CORRECTED_SINGLE,
        },
    ),
    "carry-over": Part(5_000, 5_000, BOTH, tasks=["instructions", "summaries"]),
}


def _runs(
    name: str, seeds: int | None, steps: int | None, task: str
) -> Iterator[tuple[Path, RunSettings, Maker | None]]:
    """Seed by seed, so that a study that is stopped early has whole pairs."""
    part = PARTS[name]
    for seed in range(seeds or part.seeds):
        for own_task in part.tasks or [task]:
            for reward, maker in part.rewards.items():
                settings = RunSettings(
                    task=own_task,
                    reward=reward,
                    seed=seed,
                    steps=steps or part.steps,
                    eval_every=part.eval_every,
                    eval_split="test",
                    set=part.settings.get(reward, []),
                )
                folder = Path(own_task if part.tasks else name, training.run_name(settings))
                yield folder, settings, maker


def run_study(
    out: Path, parts: Sequence[str], seeds: int | None, steps: int | None, task: str
) -> None:
    if any(count is not None and count < 1 for count in (seeds, steps)):
        raise InputError("--seeds and --steps must be 1 or more.")
    for name in parts or PARTS:
        for place, settings, maker in _runs(name, seeds, steps, task):
            folder = out / place
            if is_run(folder) and (run := Run.open(folder)).settings.steps != settings.steps:
                raise InputError(f"{folder} is of {run.settings.steps:,} steps: name a new folder.")
            if is_run(folder) and Run.open(folder).finished:
                continue
            variant = maker(load_task(task), steps or PARTS[name].steps) if maker else None
            if is_run(folder):
                training.resume(folder, variant=variant)
            else:
                training.train(settings, folder, variant)
    if processes.is_main():
        tables.report(find_runs(out), out)
