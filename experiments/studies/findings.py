"""The study's tables, from whichever of its runs have finished."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

from collab_rlhf.data import files
from collab_rlhf.data.text import markdown_table
from collab_rlhf.experiments.reports.summaries import estimate
from collab_rlhf.experiments.runs.folder import Run, find_runs
from collab_rlhf.experiments.runs.terminal import print_table, results
from collab_rlhf.experiments.studies.flaws import FLAWS

ARMS = ["Runs", "Reward", "Seeds", "Score", "KL (highest)", "Distinct-2 (lowest)"]
TEXTS = ["Runs", "Reward", "Commonest phrase", "Echo", "Alarms"]
LEADS = ["Runs", "Reward", "Less", "Seeds", "Difference"]
JOINS = [("committee", "mean"), ("committee", "gdpo")]
PAIRS = [
    ("committee", "single"),
    *JOINS,
    *(pair for f in FLAWS for pair in ((f"{f}-mean", "mean"), (f, "committee"), (f, f"{f}-mean"))),
    *((f"senior-{name}", "committee") for name in ("all", "disputed", "random")),
    ("senior-disputed", "senior-random"),
]

Arms = dict[tuple[str, str], dict[int, Run]]  # by folder and reward, and then by seed


def _figures(runs: Sequence[Run]) -> list[str]:
    """At the end, and at their worst in any evaluation."""
    ends = [run.evaluations()[-1] for run in runs]
    every = [row for run in runs for row in run.evaluations()]
    return [
        str(len(runs)),
        estimate([end["score"] for end in ends]).shown(),
        f"{fmean(end['kl'] for end in ends):.1f} ({max(row['kl'] for row in every):.1f})",
        f"{fmean(end['distinct_2'] for end in ends):.2f} "
        f"({min(row['distinct_2'] for row in every):.3f})",
    ]


def _texts(runs: Sequence[Run]) -> list[str]:
    ends = [run.evaluations()[-1] for run in runs]
    alarms = (f"{a['member']} at {a['step']:,}" for end in ends for a in end["alarms"])
    return [
        "; ".join(f"{end['phrase'][1]:.0%} {end['phrase'][0]}" for end in ends),
        f"{fmean(end['echo'] for end in ends):.1%}",
        "; ".join(alarms) or "none",
    ]


def _differences(arms: Arms, folders: Sequence[str], ours: str, theirs: str) -> list[float]:
    """For each seed that all have: the difference in score, as a mean over the folders."""
    sides = [[arms.get((folder, name), {}) for folder in folders] for name in (ours, theirs)]
    seeds = set.intersection(*(set(runs) for side in sides for runs in side))
    a, b = (
        [fmean(runs[seed].evaluations()[-1]["score"] for runs in side) for seed in sorted(seeds)]
        for side in sides
    )
    return [x - y for x, y in zip(a, b, strict=True)]


def _leads(arms: Arms) -> Iterator[list[str]]:
    asked = [([f], pair) for f in dict.fromkeys(f for f, _ in arms) for pair in PAIRS]
    if len(pooled := [folder for folder, reward in arms if reward == "gdpo"]) > 1:
        asked += [(pooled, pair) for pair in JOINS]
    for folders, pair in asked:
        if gaps := _differences(arms, folders, *pair):
            yield [", ".join(folders), *pair, str(len(gaps)), estimate(gaps).shown("+.3f")]


def report(out: Path) -> None:
    arms: Arms = defaultdict(dict)
    for run in find_runs(out):
        if run.finished and (folder := run.folder.parent.name).endswith(("-short", "-long")):
            arms[folder, run.settings.reward_name][run.settings.seed] = run
    tables = [
        (header, [[*name, *cells(list(runs.values()))] for name, runs in arms.items()])
        for header, cells in ((ARMS, _figures), (TEXTS, _texts))
    ]
    tables.append((LEADS, list(_leads(arms))))
    for table in tables:
        print_table(*table)
    files.write_text(
        path := out / "study.md", "\n\n".join(markdown_table(*t) for t in tables) + "\n"
    )
    results.print(f"Wrote {path}. For figures: collab-rlhf report FOLDER", soft_wrap=True)
