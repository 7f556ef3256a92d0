"""Score against steps, by arm and in an overlay, and against KL; and members' weights."""

import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

FILE_NAMES = ("comparison.png", "overlay.png", "score_by_kl.png")
COLOURS = {"PPO-RLHF": "tab:blue", "PPO-Collaborative": "tab:green"}
OTHER_COLOURS = [
    "tab:orange",
    "tab:red",
    "tab:purple",
    "tab:brown",
    "tab:pink",
    "tab:cyan",
    "tab:olive",
    "tab:gray",
    "black",
]
MAX_COLUMNS = 4

Lines = Mapping[str, Sequence[Mapping[int, float]]]  # by name, values by step for each seed


class Curve(NamedTuple):
    steps: np.ndarray
    scores: np.ndarray
    kls: np.ndarray


def trend(steps: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A local linear fit, which follows the points without assuming a curve's shape."""
    grid = np.linspace(steps.min(), steps.max(), 100)
    width = max(np.ptp(steps) / 10, np.diff(np.unique(steps)).max() * 0.6)
    weights = np.exp(-0.25 * ((steps - grid[:, None]) / width) ** 2)
    fits = (np.polyfit(steps - at, scores, 1, w=w)[1] for at, w in zip(grid, weights, strict=True))
    return grid, np.fromiter(fits, float)


def _draw(axes: Axes, curves: Sequence[Curve], colour: str, label: str) -> None:
    steps, scores, _ = (np.concatenate(values) for values in zip(*curves, strict=True))
    axes.plot(steps / 1000, scores, "o", color=colour, markersize=5, alpha=0.85, label=label)
    if np.ptp(steps):
        axes.plot(*trend(steps / 1000, scores), ":", color=colour, linewidth=2)
    axes.set(xlabel="Steps (K)")
    axes.grid(alpha=0.3)


def _plain(name: str) -> str:
    return name.replace("$", r"\$")  # or it would be read as mathematics


def _colour(name: str, index: int) -> str:
    return COLOURS.get(name, OTHER_COLOURS[index % len(OTHER_COLOURS)])


def _draw_lines(axes: Axes, title: str, lines: Lines) -> None:
    for index, (name, curves) in enumerate(lines.items()):
        for seed, curve in enumerate(curves):
            style: Any = {"color": _colour(name, index), "label": None if seed else _plain(name)}
            axes.plot(np.array(list(curve)) / 1000, list(curve.values()), ".-", **style)
    axes.set(title=_plain(title), xlabel="Steps (K)")
    axes.grid(alpha=0.3)
    if len(lines) > 1:
        axes.legend(fontsize="x-small")


def small_panel(title: str, lines: Lines) -> bytes:
    """One figure against steps, as SVG."""
    _draw_lines((figure := Figure((4.2, 2.9), layout="constrained")).subplots(), title, lines)
    figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return image.getvalue()


def draw(
    arms: Mapping[str, Sequence[Curve]],
    weights: Mapping[str, Lines],
    folder: Path,
    max_kls: Iterable[float],
    figure_name: str,
) -> list[Path]:
    """Each arm has one curve for each of its seeds. `weights` are the members', by title."""
    count = len(arms) + len(weights)
    columns = min(count, MAX_COLUMNS)
    rows = -(-count // columns)
    panels = Figure((5.5 * columns, 4.2 * rows), layout="constrained")
    grid = [panels.add_subplot(rows, columns, 1 + index) for index in range(count)]
    for axes in grid[1 : len(arms)]:
        axes.sharex(grid[0])
        axes.sharey(grid[0])
    for axes, (title, lines) in zip(grid[len(arms) :], weights.items(), strict=True):
        _draw_lines(axes, title, lines)
        axes.set(ylabel="Share of the vote", ylim=(0, 1))
    overlay, frontier = (Figure((8, 5), layout="constrained") for _ in range(2))
    together, by_kl = overlay.subplots(), frontier.subplots()
    for index, (axes, (name, curves)) in enumerate(zip(grid, arms.items(), strict=False)):
        colour, label = _colour(name, index), _plain(name)
        _draw(axes, curves, colour, label)
        _draw(together, curves, colour, label)
        axes.set_title(label)
        _, scores, kls = (np.concatenate(values) for values in zip(*curves, strict=True))
        by_kl.plot(kls, scores, "o", color=colour, markersize=4, alpha=0.7, label=label)
    for limit in max_kls:
        by_kl.axvline(limit, color="grey", linestyle="--", label="guard")
    by_kl.set(xlabel="KL (nats per response)")
    by_kl.legend(loc="best", fontsize="small")
    every = np.concatenate([curve.scores for curves in arms.values() for curve in curves])
    for axes in (*grid[: len(arms) : columns], together, by_kl):
        axes.set_ylabel(figure_name)
        if every.min() >= 0 and every.max() <= 1:
            axes.set_ylim(0, 1)
    together.legend(loc="best", fontsize="small")
    paths = [folder / name for name in FILE_NAMES]
    for figure, path in zip((panels, overlay, frontier), paths, strict=True):
        figure.savefig(path, dpi=110)
    return paths
