"""Figures and tables from finished runs."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from collab_rlhf import files
from collab_rlhf.errors import InputError
from collab_rlhf.experiments import figures
from collab_rlhf.experiments.runs import Run
from collab_rlhf.experiments.terminal import print_table, results
from collab_rlhf.guards import inside_guards
from collab_rlhf.text import markdown_table

REWARD_LABELS = {"single": "RLHF", "committee": "Collaborative"}
NO_MATTER = ("seed", "device", "eval_every", "checkpoint_every")
SUMMARY = ["Arm", "Runs", "Steps", "Score before", "Score after", "KL", "Distinct-2", "Guards"]
SAMPLE_ROWS = 4


def _name(run: Run) -> str:
    settings = run.settings
    reward = REWARD_LABELS.get(settings.reward, Path(settings.reward).stem)
    return f"{settings.agent.rpartition(':')[2].upper()}-{reward}"


def arms_of(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Runs that differ only in their seed are one arm. Others are never averaged together."""
    grouped: dict[str, list[Run]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: (run.settings.agent, run.settings.reward != "single")):
        settings = {k: v for k, v in run.record["settings"].items() if k not in NO_MATTER}
        grouped[repr([settings, run.record["agent"], run.record["policy"]])].append(run)
    names = [_name(arm[0]) for arm in grouped.values()]
    return {
        name if names.count(name) == 1 else f"{name} ({Path(*arm[0].folder.parts[-2:])})": arm
        for name, arm in zip(names, grouped.values(), strict=True)
    }


def _summary(name: str, runs: Sequence[Run]) -> list[str]:
    first, last = ([run.evaluations()[at] for run in runs] for at in (0, -1))

    def shown(rows: list[dict], key: str, digits: int) -> str:
        values = [row[key] for row in rows]
        if None in values:
            return "none"
        spread = f" ± {np.std(values, ddof=1):.{digits}f}" if len(values) > 1 else ""
        return f"{np.mean(values):.{digits}f}{spread}"

    broken = sum(not inside_guards(row["kl"], row["distinct_2"]) for row in last)
    return [
        name,
        str(len(runs)),
        f"{min(row['step'] for row in last):,}",
        shown(first, "score", 3),
        shown(last, "score", 3),
        shown(last, "kl", 1),
        shown(last, "distinct_2", 2),
        f"BROKEN in {broken}" if broken else "inside",
    ]


def _samples(arms: dict[str, list[Run]]) -> list[list[str]]:
    """The first evaluation prompts: a fixed random draw, never a selection."""
    before = next(iter(arms.values()))[0].evaluations()[0]["samples"][:SAMPLE_ROWS]
    after = [dict(runs[0].evaluations()[-1]["samples"]) for runs in arms.values()]
    return [[prompt, text, *(own.get(prompt, "") for own in after)] for prompt, text in before]


def report(runs: Sequence[Run], folder: Path) -> None:
    """Print the tables, and write them and the figures in `folder`."""
    finished = [
        run for run in runs if any(row["step"] >= run.settings.steps for row in run.evaluations())
    ]
    if not finished:
        raise InputError("No run has finished with evaluation on, so there is nothing to report.")
    for run in runs:
        if run not in finished:
            results.print(f"Left out {run.folder}: it has no final evaluation.")
    arms = arms_of(finished)
    summary = [_summary(name, own) for name, own in arms.items()]
    sample_header, samples = ["Prompt", "Before", *arms], _samples(arms)
    print_table(sample_header, samples, lines=True)
    print_table(SUMMARY, summary)

    folder.mkdir(parents=True, exist_ok=True)
    tables = [markdown_table(SUMMARY, summary), markdown_table(sample_header, samples)]
    files.write_text(folder / "report.md", "\n\n".join(tables) + "\n")
    written = [folder / "report.md"]
    scored = {n: own for n, own in arms.items() if own[0].evaluations()[0]["score"] is not None}
    if scored:
        written += figures.draw({n: list(map(_curve, own)) for n, own in scored.items()}, folder)
    results.print("Wrote " + ", ".join(map(str, written)), soft_wrap=True)


def _curve(run: Run) -> figures.Curve:
    steps, scores = np.array([(row["step"], row["score"]) for row in run.evaluations()]).T
    return steps, scores
