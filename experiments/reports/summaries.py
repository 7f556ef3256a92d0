"""Runs grouped into arms, and the figures of each arm over its seeds."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from collab_rlhf.agents.settings import GRPOSettings
from collab_rlhf.envs.tasks import DEFAULT_TASK
from collab_rlhf.experiments.runs.factory import TUNING_FLAGS, tuning
from collab_rlhf.experiments.runs.folder import Run
from collab_rlhf.experiments.runs.options import RunSettings
from collab_rlhf.guards import Guards

REWARD_LABELS = {"single": "RLHF", "committee": "Collaborative"}
NO_MATTER = (
    "seed",
    "device",
    "eval_every",
    "checkpoint_every",
    "cuda_graphs",
    "micro_batch_size",
    "rollout_log_mb",
)
SAME_JOB = (
    "task",
    "model",
    "prompts",
    "eval_prompts",
    "eval_split",
    "system_prompt",
    "tools",
    "turn_env",
    "judge",
    "steps",
    "minutes",
    "agent",
)

log = logging.getLogger(__name__)


class Estimate(NamedTuple):
    """A mean over seeds and, with two or more, its 95% t interval."""

    mean: float
    interval: tuple[float, float] | None

    def shown(self, form: str = ".3f") -> str:
        low_to_high = " to ".join(format(end, form) for end in self.interval or ())
        return f"{self.mean:{form}}" + (f" ({low_to_high})" if self.interval else "")


def estimate(values: Sequence[float]) -> Estimate:
    if len(values) < 2:
        return Estimate(values[0], None)
    mean, half = float(np.mean(values)), stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return Estimate(mean, (mean - half, mean + half))


def curve(run: Run, figure: str = "score") -> dict[int, float]:
    return {row["step"]: row[figure] for row in run.evaluations() if row.get(figure) is not None}


def area(scores: dict[int, float]) -> float:
    """The area under a curve over its steps: the mean score during training."""
    return float(np.trapezoid(list(scores.values()), list(scores)) / (max(scores) or 1))


def _settings(run: Run) -> RunSettings:
    """With the default task named, so that naming it makes no other arm."""
    settings = run.settings
    return settings if settings.task or settings.is_own else replace(settings, task=DEFAULT_TASK)


def _by_content(run: Run) -> dict[str, Any]:
    """Its settings, with a digest in place of each input's name."""
    settings, known = _settings(run), run.record["inputs"]
    contents = {role: known[role]["digest"] for role in known}
    rewards = [contents.get(f"reward:{i}", name) for i, name in enumerate(settings.rewards)]
    named = {"reward": rewards, "judge": contents.get("reward:score", settings.judge)}
    return {k: contents.get(k, v) for k, v in vars(settings).items() if k != "judge"} | named


@dataclass
class Arm:
    name: str
    runs: list[Run]

    def ends(self, figure: str, at: int = -1) -> list[Any]:
        return [run.evaluations()[at].get(figure) for run in self.runs]

    @property
    def scored(self) -> bool:
        return self.has("score")

    def has(self, figure: str) -> bool:
        return None not in self.ends(figure) + self.ends(figure, 0)

    @property
    def job(self) -> list[Any]:
        return [_by_content(self.runs[0])[name] for name in SAME_JOB]

    @property
    def guards(self) -> Guards | None:
        table = self.runs[0].record["guards"]
        return Guards(**table) if table and self.scored else None

    @property
    def collaborative(self) -> bool:
        return self.runs[0].record["collaborative"]

    def weights(self) -> dict[str, list[dict[int, float]]]:
        """By member, its weight against steps in each run. Empty if none has moved."""
        runs = [{row["step"]: row.get("weights", {}) for row in r.evaluations()} for r in self.runs]
        if all(own == run[min(run)] for run in runs for own in run.values()):
            return {}
        return {
            name: [{step: own[name] for step, own in run.items() if name in own} for run in runs]
            for name in runs[0][max(runs[0])]
        }

    def reward_share(self) -> float | None:
        """Of the training time."""
        times = [run.seconds for run in self.runs if run.seconds]
        share = sum(t["reward"] for t in times) / (sum(t["training"] for t in times) or 1)
        return share if 0 < share <= 1 else None  # best-of-N calls its reward only in evaluation


def _name(run: Run) -> str:
    settings = run.settings
    reward = REWARD_LABELS.get(str(settings.reward), settings.reward_name)
    return f"{settings.agent.rpartition(':')[2].upper()}-{reward}"


def _recipe(run: Run) -> str:
    """All that shapes a run's result but its seed, whether a flag or a default gave it."""
    settings, record = _settings(run), run.record
    job = {k: v for k, v in _by_content(run).items() if k not in (*TUNING_FLAGS, "set")}
    agent = tuning(settings)[0] | record["agent"]  # a stock agent's record has only its rate
    # An earlier release's run lacks the newer settings, and had their plain values.
    agent = {k: v for k, v in agent.items() if v != getattr(GRPOSettings, k, ...)}
    mattering = [{k: v for k, v in own.items() if k not in NO_MATTER} for own in (job, agent)]
    rewards = record["job"].get("rewards", {})
    contents = {role: known["digest"] for role, known in record["inputs"].items()}
    whole: list[Any] = [
        *mattering,
        record["policy"],
        [rewards.get(name, rewards) for name in settings.rewards],
    ]
    whole += [contents, record.get("replaced"), record["text"]["rules"]]
    return json.dumps(whole, sort_keys=True, default=str)


def arms_of(runs: Sequence[Run]) -> list[Arm]:
    """Runs that differ only in their seed are one arm. Others are never averaged together."""

    def order(run: Run) -> tuple:
        settings = _settings(run)
        return (
            -(settings.steps or 0),
            str(settings.task),
            settings.agent,
            settings.reward != "single",
        )

    grouped: dict[str, dict[int, Run]] = defaultdict(dict)
    for run in sorted(runs, key=order):
        # A seed that was run again is no new evidence.
        if (first := grouped[_recipe(run)].setdefault(run.settings.seed, run)) is not run:
            log.warning("Left out %s: it repeats %s, seed and all.", run.folder, first.folder)
    by_arm = (list(own.values()) for own in grouped.values())
    arms = [Arm(_name(own[0]), own) for own in by_arm]
    for depth in (
        slice(-2, -1),
        slice(-2, None),
        slice(None),
    ):  # namesakes are told apart by their folders
        names = [arm.name for arm in arms]
        for arm in arms:
            if names.count(arm.name) > 1:
                arm.name = f"{_name(arm.runs[0])} ({Path(*arm.runs[0].folder.parts[depth])})"
    return arms


def moving_weights(arms: Sequence[Arm]) -> dict[str, dict[str, list[dict[int, float]]]]:
    """By the title of a panel."""
    return {f"Members' weights in {arm.name}": own for arm in arms if (own := arm.weights())}


class Lead(NamedTuple):
    ours: Arm
    theirs: Arm
    seeds: int
    final: Estimate
    area: Estimate


def _gaps(ours: dict[int, float], theirs: dict[int, float]) -> dict[int, float]:
    """At the steps of the sparser curve, so that being evaluated more often is no advantage."""
    steps = min(list(ours), list(theirs), key=len)
    a, b = (np.interp(steps, list(side), list(side.values())) for side in (ours, theirs))
    return dict(zip(steps, a - b, strict=True))


def leads(arms: Sequence[Arm]) -> Iterator[Lead]:
    """Of each committee over the other rewards on the same job, paired by seed."""
    for ours in (arm for arm in arms if arm.scored and arm.collaborative):
        for theirs in (arm for arm in arms if arm.job == ours.job and not arm.collaborative):
            rivals = {run.settings.seed: curve(run) for run in theirs.runs}
            pairs = [
                (curve(run), rivals[seed])
                for run in ours.runs
                if (seed := run.settings.seed) in rivals
            ]
            if pairs:
                finals = [a[max(a)] - b[max(b)] for a, b in pairs]
                areas = [area(_gaps(a, b)) for a, b in pairs]
                yield Lead(ours, theirs, len(pairs), estimate(finals), estimate(areas))
