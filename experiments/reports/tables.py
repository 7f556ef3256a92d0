"""Figures and tables from finished runs."""

import csv
import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from collab_rlhf.data import digests, files
from collab_rlhf.data.text import markdown_table, to_cell
from collab_rlhf.errors import InputError
from collab_rlhf.experiments.reports import figures, page
from collab_rlhf.experiments.reports.summaries import (
    Arm,
    area,
    arms_of,
    curve,
    estimate,
    leads,
    moving_weights,
)
from collab_rlhf.experiments.runs.folder import Run, read_json
from collab_rlhf.experiments.runs.terminal import print_table, results

SUMMARY = ["Arm", "Runs", "Steps", "Score before", "Score after", "KL", "Distinct-2", "Guards"]
SUMMARY += ["Area", "Reward's time"]
REWARDS = ["Arm", "Held out", "Before", "After"]
LEADS = ["Committee", "Against", "Seeds", "Lead at the end", "Lead in area"]
POINTS = ["step", "score", "kl", "distinct_2", "episodes", "reward"]
SAMPLE_ROWS = 4
FILE_NAMES = ("report.md", "evaluations.csv", "report.html", *figures.FILE_NAMES)
MANIFEST = ".report.json"  # the digest of each file that a report wrote

Table = tuple[list[str], list[list[str]]]  # a header, and rows


def _summary(arm: Arm) -> list[str]:
    kls, diversities = arm.ends("kl"), arm.ends("distinct_2")
    diversity, verdict = f"{np.mean(diversities):.2f}", "none"
    if guards := arm.guards:
        broken = sum(not holds for holds in map(guards.hold, kls, diversities))
        verdict = f"BROKEN in {broken}" if broken else "inside"
    else:
        diversity += f", from {np.mean(arm.ends('distinct_2', 0)):.2f}"
    share = arm.reward_share()
    return [
        arm.name,
        str(len(arm.runs)),
        f"{min(arm.ends('step')):,}",
        f"{np.mean(arm.ends('score', 0)):.3f}" if arm.scored else "none",
        estimate(arm.ends("score")).shown() if arm.scored else "none",
        f"{np.mean(kls):.1f}",
        diversity,
        verdict,
        estimate([area(curve(run)) for run in arm.runs]).shown() if arm.scored else "none",
        "" if share is None else f"{share:.0%}",
    ]


def _rewards(arm: Arm) -> Iterator[list[str]]:
    """The reward, and each member's mean in its own units."""

    def named(at: int) -> list[dict[str, float | None]]:
        rows = zip(arm.ends("reward", at), arm.ends("members", at), strict=True)
        return [{"the reward": reward} | members for reward, members in rows]

    before, after = (named(0), named(-1)) if arm.has("reward") else ([], [{}])
    for name in after[0]:
        values: list[Any] = [[own.get(name) for own in side] for side in (before, after)]
        if None not in values[0] + values[1]:
            yield [arm.name, name, f"{np.mean(values[0]):.3f}", estimate(values[1]).shown()]


def _halves(header: list[str], rows: list[list[str]]) -> Iterator[Table]:
    """Whole, the summary is too wide for a terminal. Each half keeps the first column."""
    middle = len(header) // 2
    for part in (slice(1, middle), slice(middle, None)):
        yield [header[0], *header[part]], [[row[0], *row[part]] for row in rows]


def _samples(arms: Sequence[Arm]) -> list[Table]:
    """A table for each job, of its first evaluation prompts: a fixed random draw."""
    tables = []
    for job in dict.fromkeys(tuple(arm.job[:-1]) for arm in arms):  # whatever the agent
        own = [arm for arm in arms if tuple(arm.job[:-1]) == job]
        before = own[0].ends("samples", 0)[0][:SAMPLE_ROWS]
        after = [arm.ends("samples")[0] for arm in own]
        rows = [
            [
                prompt,
                text,
                *(said[i][1] if said[i:] and said[i][0] == prompt else "" for said in after),
            ]
            for i, (prompt, text) in enumerate(before)
        ]
        tables.append((["Prompt", "Before", *(arm.name for arm in own)], rows))
    return tables


def _points(arms: Sequence[Arm]) -> str:
    """Every evaluation of every run, as CSV."""
    rows = [
        [to_cell(arm.name), run.settings.seed, *(row.get(k) and round(row[k], 4) for k in POINTS)]
        for arm in arms
        for run in arm.runs
        for row in run.evaluations()
    ]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([["arm", "seed", *POINTS], *rows])
    return text.getvalue()


def _manifest(folder: Path) -> dict[str, str]:
    return read_json(folder / MANIFEST) if (folder / MANIFEST).exists() else {}


def _free_place(folder: Path) -> Path:
    """`folder` or, if a report there would replace a file that none wrote, one inside it."""

    def is_free(place: Path) -> bool:
        ours, taken = _manifest(place), [place / n for n in FILE_NAMES if (place / n).exists()]
        unedited = (p.is_file() and digests.of_file(p) == ours.get(p.name) for p in taken)
        return not place.is_file() and all(unedited)

    inner = (folder / f"report_{number}" for number in itertools.count(1))
    return next(filter(is_free, itertools.chain([folder], inner)))


def report(runs: Sequence[Run], folder: Path) -> None:
    """Print the tables, and write them and the figures in `folder`."""
    if not (finished := [run for run in runs if run.finished]):
        raise InputError("No run has finished with evaluation on, so there is nothing to report.")
    for run in runs:
        if run not in finished:
            results.print(f"Left out {run.folder}: it has no final evaluation.")
    arms = arms_of(finished)
    tables = [(SUMMARY, [_summary(arm) for arm in arms])]
    if rows := [
        [ours.name, theirs.name, str(seeds), final.shown("+.3f"), mean.shown("+.3f")]
        for ours, theirs, seeds, final, mean in leads(arms)
    ]:
        tables.append((LEADS, rows))
    if rows := [row for arm in arms for row in _rewards(arm)]:
        tables.append((REWARDS, rows))
    samples = _samples(arms)
    for header, rows in samples:
        print_table(header, [[prompt[-200:], *said] for prompt, *said in rows], lines=True)
    for header, rows in [*_halves(*tables[0]), *tables[1:]]:
        print_table(header, rows)

    folder = _free_place(folder)
    folder.mkdir(parents=True, exist_ok=True)
    written = [folder / name for name in FILE_NAMES[:3]]
    files.write_text(written[0], "\n\n".join(markdown_table(*t) for t in tables + samples) + "\n")
    files.write_text(written[1], _points(arms))
    files.write_text(written[2], page.render(arms, tables))
    figure = "score" if any(arm.scored for arm in arms) else "reward"
    if drawn := {a.name: [_curve(run, figure) for run in a.runs] for a in arms if a.has(figure)}:
        limits = {arm.guards.max_kl for arm in arms if arm.guards}
        written += figures.draw(drawn, moving_weights(arms), folder, limits, page.TITLES[figure])
    ours = _manifest(folder) | {path.name: digests.of_file(path) for path in written}
    files.write_json(folder / MANIFEST, ours)
    results.print("Wrote " + ", ".join(map(str, written)), soft_wrap=True)


def _curve(run: Run, figure: str) -> figures.Curve:
    rows = [(r["step"], r[figure], r["kl"]) for r in run.evaluations() if r.get(figure) is not None]
    return figures.Curve(*np.array(rows).T)
