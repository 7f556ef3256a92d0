"""One dataclass a command. Each imports what it needs when it runs, so `--help` is quick."""

import dataclasses
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import tyro

from collab_rlhf import processes
from collab_rlhf.data import files
from collab_rlhf.data.text import printable
from collab_rlhf.errors import InputError
from collab_rlhf.experiments.reports import verdicts
from collab_rlhf.experiments.runs.folder import LOGS, Run, find_runs, is_run, new_folder
from collab_rlhf.experiments.runs.options import Checkpoint, Command, Job, RunSettings, Training
from collab_rlhf.experiments.runs.terminal import print_figures, print_table, results, status

RESUME_FLAGS = ("steps", "minutes", "device", "micro_batch_size")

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
        if self.eval_every != 0 and processes.is_main():
            tables.report(runs, folder)
        results.print(f"See the curves with: tensorboard --logdir {folder}", soft_wrap=True)


@dataclass(kw_only=True)
class Train(Command, RunSettings):
    """Train one run."""

    reward: list[str] = field(default_factory=lambda: ["committee"])
    """single, committee, a reward file or folder, a classifier or module:function; or several."""
    out: Path | None = None
    """A new folder for the run. By default, one under tensorboard_logs."""
    config: Path | None = None
    """A run's run.json, or a copy. Its settings are the defaults, and flags replace them."""
    resume: Path | None = None
    """Go on from this run's last checkpoint, with its own settings."""
    accept_changes: bool = False
    """Resume though the run's prompts or reward have changed. The reward is scaled afresh."""

    @classmethod
    def like(cls, config: Path) -> "Train":
        settings = _config(config).settings
        return dataclasses.replace(cls(**vars(settings)), reward=settings.rewards)

    def run(self) -> None:
        reward = self.reward[0] if len(self.reward) == 1 else self.reward
        settings = dataclasses.replace(RunSettings(**_part(self, RunSettings)), reward=reward)
        changes = {k: v for k, v in vars(settings).items() if v != vars(RunSettings())[k]}
        if self.resume and (self.out or self.config or changes.keys() - set(RESUME_FLAGS)):
            flags = ", ".join(f"--{name.replace('_', '-')}" for name in RESUME_FLAGS)
            raise InputError(
                f"A resumed run keeps its settings: --resume takes only {flags} and "
                "--accept-changes."
            )
        if self.accept_changes and not self.resume:
            raise InputError("--accept-changes is for --resume.")
        if self.out:
            files.require_vacant(self.out)
        from collab_rlhf.experiments.runs import training

        if self.resume:
            run = training.resume(self.resume, accept_changes=self.accept_changes, **changes)
        else:
            config = _config(self.config) if self.config else None
            run = training.train(settings, self.out, config=config)
        _conclude(run)


def _config(path: Path) -> Run:
    from collab_rlhf.experiments.runs import inputs

    inputs.locate(config := Run.of_config(path))
    return config


def _conclude(run: Run) -> None:
    if not processes.is_main():
        return
    folder, lines = shlex.quote(str(run.folder)), [f"The run is in {run.folder}"]
    if run.evaluations():
        lines += verdicts.verdict(run)
        lines.append(f"Read before and after: collab-rlhf report {folder}")
    if run.settings.agent.lower() != "best-of-n":
        best = " --checkpoint best" if verdicts.peaked(run) else ""
        lines.append(f"Export it: collab-rlhf export {folder} my-model{best}")
    for line in lines:
        results.print(printable(line), soft_wrap=True)


@dataclass(kw_only=True)
class Evaluate(Command, Job):
    """Score a run's policy, or any model, on held-out prompts."""

    target: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="RUN")]
    """A run's folder, or a model. A model's KL is from --model, or from its known base."""
    against: str | None = None
    """base, another run or a model: adds a win rate, by --judge, the score or else the reward."""
    reward: list[str] = field(default_factory=list)
    """For a model, or in place of the run's own."""
    checkpoint: Checkpoint = "last"
    split: Literal["validation", "test"] = "test"
    episodes: int | None = None
    """Responses to sample. By default as many for each prompt, and 256 or more in all."""
    greedy: bool = False
    """Take the likeliest token each time, for one response to each prompt."""
    pass_at: Annotated[int | None, tyro.conf.arg(metavar="K")] = None
    """Add pass@K, for each judge that gives only 0 and 1."""
    seed: int = 0
    json: bool = False

    def run(self) -> None:
        from collab_rlhf.experiments.reports import win_rates
        from collab_rlhf.experiments.runs import subjects

        job = Job(**_part(self, Job))
        ours = subjects.evaluator_for(self.target, job, self.checkpoint, self.reward)
        theirs = subjects.opponent_of(ours, self.against, self.device) if self.against else None
        if theirs and not (ours.score or ours.reward):
            raise InputError("--against needs something to judge by. Give --judge.")
        sampling = self.split, self.episodes, self.seed, self.greedy, self.pass_at
        result = ours.in_full(*sampling)
        figures = result.summary(self.pass_at)
        if theirs:
            theirs.reward = None if ours.score else ours.reward
            figure = "score" if ours.score else "reward"
            figures |= win_rates.win_rate(result, theirs.in_full(*sampling), figure)
            knows_training = is_run(self.target) and not self.reward
            figures["trained_against"] = win_rates.also_trained(ours) if knows_training else None
        print_figures(figures, as_json=self.json)
        if self.against:
            for line in verdicts.of_win_rate(figures, self.against):
                (status if self.json else results).print(printable(line), soft_wrap=True)


@dataclass(kw_only=True)
class Generate(Command):
    """Sample from a run's policy, beside the base model."""

    folder: RunFolder
    prompt: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="PROMPT")] = ""
    """A run with a turn_env needs none."""
    checkpoint: Checkpoint = "last"
    samples: int = 1
    seed: int | None = None
    device: str = "auto"

    def run(self) -> None:
        run = Run.open(self.folder)
        from collab_rlhf.experiments.runs.policies import sample_both

        rows = sample_both(run, self.prompt, self.samples, self.seed, self.device, self.checkpoint)
        print_table(["Prompt", "Base model", "Trained"], rows, lines=True)


@dataclass(kw_only=True)
class Export(Command):
    """Write a run's policy as a plain Hugging Face model and tokenizer."""

    folder: RunFolder
    out: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="FOLDER")]
    checkpoint: Checkpoint = "last"
    """The last weights, or those with the best reward on validation prompts."""
    adapter: bool = False
    """Write a LoRA run's adapter alone, for peft, and not the merged model."""
    dtype: Literal["auto", "float32", "bfloat16", "float16", "fp32", "bf16", "fp16"] = "auto"
    """auto loses nothing: a weight is stored in the base model's dtype only if that holds it."""

    def run(self) -> None:
        run = Run.open(self.folder)
        from collab_rlhf.experiments.runs.exporting import export

        export(run, self.out, self.adapter, self.dtype, self.checkpoint)
        results.print(f"Wrote {self.out}", soft_wrap=True)


@dataclass(kw_only=True)
class Study:
    """Run the study of how much the committee helps. Run it again to go on after a stop."""

    out: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="FOLDER")]
    parts: tuple[Literal["main", "tasks", "joins", "flaws", "senior"], ...] = ()
    """By default, all five."""
    seeds: int | None = None
    """For every arm. By default 5 for the main part, and 3 for the others."""
    steps: int | None = None
    """Of a long run, in place of 70,000. A short one has half as many."""
    task: str = "reviews"
    """The main one. The others are instructions and summaries."""

    def run(self) -> None:
        from collab_rlhf.experiments.studies.committee import run_study

        run_study(self.out, self.parts, self.seeds, self.steps, self.task)


@dataclass(kw_only=True)
class Report:
    """Write a page, figures and tables from the finished runs in a folder."""

    logs: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="LOGS")]
    out: Path | None = None
    """Where to write them. By default, LOGS."""

    def run(self) -> None:
        from collab_rlhf.experiments.reports.tables import report

        report(find_runs(self.logs), self.out or self.logs)
