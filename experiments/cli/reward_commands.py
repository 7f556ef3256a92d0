"""The commands about rewards. Each imports what it needs when it runs, so `--help` is quick."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import tyro

from collab_rlhf.errors import InputError
from collab_rlhf.experiments.cli.commands import RunFolder
from collab_rlhf.experiments.reports import verdicts
from collab_rlhf.experiments.runs.folder import Run
from collab_rlhf.experiments.runs.options import Command, Reads
from collab_rlhf.experiments.runs.terminal import print_figures, print_table, results, status


@dataclass(kw_only=True)
class Score(Command):
    """Score a file's prompt and response rows, and show each member's part."""

    file: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="FILE")]
    reward: list[str] = field(default_factory=lambda: ["committee"])
    """single, committee, a reward file or folder, a classifier, module:function, or a run."""
    reward_weights: list[float] | None = None
    """One for each --reward. They are summed with no rescaling."""
    reads: Reads | None = None
    """How a reward that is a model's name reads a prompt and its response."""
    task: str | None = None
    """The task whose base model sets the reward's scale."""
    prompt_column: str | None = None
    response_column: str | None = None
    encoding: str = "utf-8"
    device: str = "auto"
    json: bool = False
    """Print a JSON line for each row."""

    def run(self) -> None:
        from collab_rlhf.experiments.cli import scoring

        columns = (self.prompt_column, self.response_column)
        samples = scoring.read_samples(self.file, self.encoding, *columns)
        given = (self.reward, self.reward_weights, self.reads, self.task, self.device)
        reward = scoring.reward_for(*given, samples)
        records = (scoring.as_record(*pair) for pair in scoring.scored(reward, samples))
        if self.json:
            for record in records:
                print(json.dumps(record))
            return
        rows = [
            [sample.prompt[-200:], sample.response, _verdict(record), _parts(record["members"])]
            for sample, record in zip(samples, records, strict=True)
        ]
        print_table(["Prompt", "Response", "Reward", "Part (own score)"], rows, lines=True)


def _verdict(record: dict) -> str:
    return f"{record['reward']:+.2f} {record['reason']}"


def _parts(members: dict[str, dict]) -> str:
    lines = []
    for name, part in members.items():
        own = "no score" if part["score"] is None else f"{part['score']:.3g}"
        lines.append(f"{name} {part['contribution']:+.2f} ({own}) {part['reason']}")
    return "\n".join(lines)


@dataclass(kw_only=True)
class FitReward(Command):
    """Learn a reward from preference pairs."""

    pairs: str
    """Rows of prompt, chosen and rejected; whole transcripts; or labelled disputes."""
    out: Path
    """A new folder for the reward."""
    kind: Literal["single", "committee"] = "committee"
    test_pairs: str | None = None
    """By default, a fifth of the prompts is held out."""
    models: Annotated[list[str], tyro.conf.arg(aliases=["--model"])] = field(default_factory=list)
    """The backbone, or a committee's backbones."""
    judges: str | None = None
    """A reward file whose members join the committee."""
    max_tokens: int = 256
    """The most that a backbone reads. A longer text loses its start."""
    epochs: int = 1
    learning_rate: float = 2e-4
    seed: int = 0
    prompt_column: str | None = None
    encoding: str = "utf-8"
    device: str = "auto"
    json: bool = False

    def run(self) -> None:
        from collab_rlhf.rewards import Committee, fit_reward, load_reward

        options = {
            key: value
            for key, value in vars(self).items()
            if key not in ("json", "trust_remote_code")
        }
        options |= {"models": self.models or None, "judges": []}
        if self.judges:
            ready = load_reward(self.judges, self.device)
            if isinstance(ready, Committee) and ready.senior:
                raise InputError(
                    "Add the senior judge to the fitted file: only members are fitted."
                )
            options["judges"] = ready.members if isinstance(ready, Committee) else ready.judges()
        print_figures(figures := fit_reward(**options).figures, as_json=self.json)
        (status if self.json else results).print(verdicts.of_fit(figures), soft_wrap=True)


@dataclass(kw_only=True)
class Disputes(Command):
    """Export the pairs of responses that a run's committee disputes most, for people to label."""

    folder: RunFolder
    out: Path
    """A new .csv or .jsonl file."""
    count: int = 100
    seed: int = 0
    device: str = "auto"

    def run(self) -> None:
        run = Run.open(self.folder)
        from collab_rlhf.experiments.cli.disputes import export_disputes

        count = export_disputes(run, self.out, self.count, self.seed, self.device)
        results.print(
            f"Wrote {count} pairs to {self.out}. Put a or b in the column 'preferred', then give "
            "the file to fit-reward --pairs.",
            soft_wrap=True,
        )
