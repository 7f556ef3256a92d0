"""The report as one HTML page, which needs no other file and no network."""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

from collab_rlhf.data.text import printable
from collab_rlhf.experiments.reports import figures, verdicts
from collab_rlhf.experiments.reports.summaries import Arm, moving_weights
from collab_rlhf.experiments.runs.folder import Run

ASSETS = Path(__file__).resolve().parent / "assets"
TITLES = {
    "score": "Performance score",
    "reward": "Held-out reward",
    "kl": "KL (nats per response)",
    "response_tokens": "Tokens per response",
}


def _panels(arms: Sequence[Arm]) -> Iterator[tuple[str, str]]:
    """Each one's title, and its SVG in base 64."""
    lines: dict[str, dict[str, list[dict[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for arm in arms:
        for run in arm.runs:
            curves: dict[str, dict[int, float]] = defaultdict(dict)
            for row in run.evaluations():
                named: dict[str, Any] = {title: row.get(name) for name, title in TITLES.items()}
                named |= {f"Judge: {name}": mean for name, mean in row.get("members", {}).items()}
                for title in (title for title, value in named.items() if value is not None):
                    curves[printable(title)][row["step"]] = named[title]
            for title, curve in curves.items():
                lines[title][arm.name].append(curve)
    for title, own in (lines | moving_weights(arms)).items():
        yield title, base64.b64encode(figures.small_panel(title, own)).decode()


def _side(run: Run, which: Any, at: int) -> list[dict[str, Any]]:
    """An earlier format kept a few samples, with no scores."""
    kept = [{"prompt": p, "response": r} for p, r in run.evaluations()[at]["samples"]]
    return [
        {"reasons": {}}
        | row
        | {"scores": {f"the {n}": row.get(n) for n in ("score", "reward")} | row.get("scores", {})}
        for row in run.responses(which) or kept
    ]


def _before_and_after(run: Run) -> dict[str, Any]:
    both = zip(_side(run, "before", 0), _side(run, "after", -1), strict=False)
    pairs = [(before, after) for before, after in both if before["prompt"] == after["prompt"]]
    scored = (n for _, after in pairs for n, score in after["scores"].items() if score is not None)
    return {"pairs": pairs, "judges": list(dict.fromkeys(scored)), "seed": run.settings.seed}


def render(arms: Sequence[Arm], tables: Sequence[tuple[list[str], list[list[str]]]]) -> str:
    script = (ASSETS / "sort.js").read_text(encoding="utf-8")
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ASSETS),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["text"] = printable
    return pages.get_template("report.html").render(
        verdicts=[(a.name, r.settings.seed, verdicts.verdict(r)) for a in arms for r in a.runs],
        panels=_panels(arms),
        tables=tables,
        comparisons=[(arm.name, _before_and_after(arm.runs[0])) for arm in arms],
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
