"""One dataclass a command. Each imports what it needs when it runs, so `--help` is quick."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import tyro

from collab_rlhf import processes
from collab_rlhf.data import files
from collab_rlhf.errors import InputError
from collab_rlhf.experiments.runs.folder import LOGS, Run, find_runs, new_folder
from collab_rlhf.experiments.runs.options import Command, Job, RunSettings, Training
from collab_rlhf.experiments.runs.terminal import print_figures, print_table, results, status

RunFolder = Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="RUN")]


def _part(command: object, settings_class: type) -> dict:
    return {f.name: getattr(command, f.name) for f in dataclasses.fields(settings_class)}


@dataclass(kw_only=True)
class Compare(Command, Training):
    """Train under each reward on equal terms, and draw the figure."""

    seeds: list[int] = field(default_factory=lambda: [0])
    """One run for each: --seeds 0 1 2."""
    agents: list[str] = field(default_factory=lambda: ["ppo"])
    """ppo, grpo, rloo, best-of-n, sb3-ppo, sb3-a2c or module:Class."""
    rewards: list[str] = field(default_factory=lambda: ["single", "committee"])
    eval_every: int = 10_000
    """Steps between evaluations. 0 turns evaluation off."""
    eval_split: Literal["validation", "test"] = "test"
    """The prompts that evaluations use. Tune on validation."""
    out: Path | None = None
    """A new folder for the runs. By default, tensorboard_logs/compare_N."""

    def run(self) -> None:
        status.print("Loading PyTorch and the models. The first run downloads them.")
        from collab_rlhf.experiments.reports import tables
        from collab_rlhf.experiments.runs import factory, training

        arms = [
            RunSettings(**_part(self, Training), agent=agent, reward=reward, seed=seed)
            for seed in self.seeds
            for agent in self.agents
            for reward in self.rewards
        ]
        names = [training.run_name(arm) for arm in arms]
        if not arms or len(set(names)) < len(names):
            raise InputError("Give --seeds, --agents and --rewards, with no name twice.")
        if self.out:
            files.require_vacant(self.out)
        for arm in arms:  # the last arm's mistake must not wait for the first to train
            factory.check(arm)
            factory.check_models(arm)
        folder = self.out or new_folder(LOGS, "compare")
        runs = [training.train(arm, folder / name) for arm, name in zip(arms, names, strict=True)]
        if self.eval_every and processes.is_main():
            tables.report(runs, folder)
        results.print(f"See the curves with: tensorboard --logdir {folder}", soft_wrap=True)


@dataclass(kw_only=True)
class Train(Command, RunSettings):
    """Train one run."""

    reward: list[str] = field(default_factory=lambda: ["committee"])
    """single, committee, a reward file or folder, a classifier or module:function; or several."""
    steps: int | None = None  # type: ignore[assignment]
    """Generated tokens to train on: 70000, or with --resume the run's own number."""
    out: Path | None = None
    """A new folder for the run. By default, one under tensorboard_logs."""
    resume: Path | None = None
    """Go on from this run's last checkpoint, with its own settings."""
    accept_changes: bool = False
    """Resume though the run's prompts or reward have changed. The reward is scaled afresh."""

    def run(self) -> None:
        steps = RunSettings.steps if self.steps is None else self.steps
        reward = self.reward[0] if len(self.reward) == 1 else self.reward
        settings = RunSettings(**_part(self, RunSettings))
        settings = dataclasses.replace(settings, steps=steps, reward=reward)
        changes = {
            k: v for k, v in vars(settings).items() if v != vars(RunSettings(steps=steps))[k]
        }
        if self.resume and (self.out or changes.keys() - {"device", "micro_batch_size"}):
            raise InputError(
                "A resumed run keeps its settings: --resume takes only --steps, --device, "
                "--micro-batch-size and --accept-changes."
            )
        if self.accept_changes and not self.resume:
            raise InputError("--accept-changes is for --resume.")
        if self.out:
            files.require_vacant(self.out)
        from collab_rlhf.experiments.runs import training

        if self.resume:
            run = training.resume(self.resume, self.steps, None, self.accept_changes, **changes)
        else:
            run = training.train(settings, self.out)
        for last in run.evaluations()[-1:]:
            print_figures({key: value for key, value in last.items() if key != "samples"})
        results.print(f"The run is in {run.folder}", soft_wrap=True)


@dataclass(kw_only=True)
class Evaluate(Command, Job):
    """Score a run's policy, or any model, on held-out prompts."""

    target: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="RUN")]
    """A run's folder, or a model. A model's KL is from --model, or from its known base."""
    split: Literal["validation", "test"] = "test"
    episodes: int | None = None
    """Responses to sample. By default as many for each prompt, and 256 or more in all."""
    seed: int = 0
    json: bool = False

    def run(self) -> None:
        from collab_rlhf.experiments.runs.subjects import Subject

        subject = Subject.open(self.target, Job(**_part(self, Job)))
        result = subject.evaluate(self.split, self.episodes, self.seed)
        extras = {"episodes": len(result.samples), "inside_guards": result.inside_guards}
        print_figures(result.metrics() | extras, as_json=self.json)


@dataclass(kw_only=True)
class Generate(Command):
    """Sample from a run's policy, beside the base model."""

    folder: RunFolder
    prompt: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="PROMPT")] = ""
    """A run with a turn_env needs none."""
    samples: int = 1
    seed: int | None = None
    device: str = "auto"

    def run(self) -> None:
        run = Run.open(self.folder)
        from collab_rlhf.experiments.runs.policies import sample_both

        rows = sample_both(run, self.prompt, self.samples, self.seed, self.device)
        print_table(["Prompt", "Base model", "Trained"], rows, lines=True)


@dataclass(kw_only=True)
class Export(Command):
    """Write a run's policy as a plain Hugging Face model and tokenizer."""

    folder: RunFolder
    out: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="FOLDER")]
    adapter: bool = False
    """Write a LoRA run's adapter alone, for peft, and not the merged model."""
    dtype: Literal["auto", "float32", "bfloat16", "float16", "fp32", "bf16", "fp16"] = "auto"
    """auto loses nothing: a weight is stored in the base model's dtype only if that holds it."""

    def run(self) -> None:
        run = Run.open(self.folder)
        from collab_rlhf.experiments.runs.exporting import export

        export(run, self.out, self.adapter, self.dtype)
        results.print(f"Wrote {self.out}", soft_wrap=True)


@dataclass(kw_only=True)
class Study:
    """Run the study of how much the committee helps. Run it again to go on after a stop."""

    out: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="FOLDER")]
    parts: tuple[Literal["main", "ablation", "labels", "carry-over"], ...] = ()
    """By default, all four."""
    seeds: int | None = None
    """For every arm. By default 5 for the main arms, and 3 for the others."""
    steps: int | None = None
    """For every arm. By default, each part has its own."""
    task: str = "reviews"
    """For all but the carry-over."""

    def run(self) -> None:
        from collab_rlhf.experiments.studies.committee import run_study

        run_study(self.out, self.parts, self.seeds, self.steps, self.task)


@dataclass(kw_only=True)
class Report:
    """Draw figures and tables from the finished runs in a folder."""

    logs: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="LOGS")]
    out: Path | None = None
    """Where to write them. By default, LOGS."""

    def run(self) -> None:
        from collab_rlhf.experiments.reports.tables import report

        report(find_runs(self.logs), self.out or self.logs)
