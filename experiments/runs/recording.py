"""What watches a run as it trains: it keeps the folder up to date."""

import math
import signal
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import TensorBoardOutputFormat
from torch.utils.tensorboard import SummaryWriter

from collab_rlhf import processes
from collab_rlhf.agents import MetricsCallback
from collab_rlhf.agents.base import TextAgent
from collab_rlhf.agents.checkpoint import progress_of, save_checkpoint
from collab_rlhf.agents.monitoring.budget import Cadence, rollouts_of
from collab_rlhf.agents.monitoring.evaluation import Evaluation
from collab_rlhf.agents.monitoring.metrics import SHOWN_SAMPLES
from collab_rlhf.agents.monitoring.phrases import commonest_phrase, echo
from collab_rlhf.agents.monitoring.responses import response_of
from collab_rlhf.data import files
from collab_rlhf.errors import Stopped
from collab_rlhf.experiments.runs.folder import Run
from collab_rlhf.experiments.runs.rollouts import RolloutLog, as_lines
from collab_rlhf.experiments.runs.terminal import status
from collab_rlhf.rewards import Hosted, Judge


class Events(TensorBoardOutputFormat):
    """Has TensorBoard drop what an interrupted run logged after its last checkpoint."""

    def __init__(self, folder: Path, start: int) -> None:
        self.writer = SummaryWriter(str(folder), purge_step=start + 1 if start else 0)
        self._is_closed = False


class Recorder(BaseCallback):
    """Acts between rollouts, the only time at which a checkpoint can be exact."""

    def __init__(self, run: Run, metrics: MetricsCallback, judges: Sequence[Judge]) -> None:
        super().__init__()
        self.run, self.metrics, self.settings = run, metrics, run.settings
        self.progress: dict[str, Any] | None = None
        self.earlier_seconds = run.seconds
        self.signal = 0
        self.hosted = {f"{i}:{j.name}": j for i, j in enumerate(judges) if isinstance(j, Hosted)}
        for name, judge in self.hosted.items():
            spent = Counter(run.record.get("spent", {}).get(name, {}))
            judge.usage.spent, judge.usage.pooled = spent, spent.copy()

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """The first Ctrl-C or SIGTERM waits for a checkpoint, and the second does not."""

        def note(number: int, _: object) -> None:
            if self.signal:
                raise Stopped(number)
            self.signal = number
            status.print("Stopping after this rollout. Ctrl-C again stops at once.")

        may_catch = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if may_catch else ()
        before = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _on_training_start(self) -> None:
        self._started, self._first_evaluation = time.monotonic(), self.metrics.evaluating.seconds
        self._cadence = Cadence(self.model, self.settings.checkpoint_every)
        reward = self.training_env.get_attr("scorer", [0])[0]
        if processes.is_main():
            self._log = RolloutLog(self.run, reward.part_names(), self.model.num_timesteps)

    def _on_rollout_start(self) -> None:
        self.progress = progress_of(self.model)
        self._keep_evaluation()
        self._note_spending()
        stop = max(processes.gathered([self.signal]))
        if stop or self._cadence.is_due:
            self.save()
        if stop:
            raise Stopped(stop)

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        if processes.is_main():
            number = rollouts_of(self.model) + isinstance(self.model, TextAgent)
            responses = list(map(response_of, self.metrics.last_rollout))
            self._log.add(number, self.model.num_timesteps, responses)

    def _on_training_end(self) -> None:
        self.progress = progress_of(self.model)
        self.save()  # first, since the final evaluation is what marks a run as finished
        if self.model.num_timesteps < self.run.last_step:
            self.run.update(last_step=self.model.num_timesteps)
        self._keep_evaluation()
        if stop := max(processes.gathered([self.signal])):  # `compare` has more runs to come
            raise Stopped(stop)

    def _keep_evaluation(self) -> None:
        step = self.model.num_timesteps
        if (result := self.metrics.evaluations.pop(step, None)) is None:
            return
        self._keep_if_best(result)
        if processes.is_main():
            scores = result.values.get("score", np.full(len(result.rows), np.nan)).tolist()
            pairs = zip(result.responses, scores, strict=True)
            rows = (dict(own) | {"score": None if math.isnan(s) else s} for own, s in pairs)
            with files.replacing(
                self.run.folder / f"{'after' if step else 'before'}.jsonl"
            ) as draft:
                draft.write_bytes(as_lines(rows))
        samples = [[s.prompt, s.shown] for s in result.samples[:SHOWN_SAMPLES]]
        extras = {"member_errors": result.member_errors(), "episodes": len(result.samples)}
        extras |= {"phrase": commonest_phrase(result.samples), "echo": echo(result.samples)}
        reward = self.training_env.get_attr("scorer", [0])[0]
        extras |= {"weights": reward.weights(), "alarms": list(map(asdict, reward.alarms))}
        self.run.add_evaluation(step, result.metrics() | extras | {"samples": samples})

    def _keep_if_best(self, result: Evaluation) -> None:
        """Every evaluation is compared on the same prompts, and test prompts choose nothing."""
        reward = float(result.values["reward"][: self.metrics.episodes].mean())
        best = self.run.record.get("best")
        if self.settings.eval_split == "validation" and (not best or reward >= best["reward"]):
            save_checkpoint(self.model, self.run.best, progress_of(self.model), optimizer=False)
            self.run.update(best={"step": self.model.num_timesteps, "reward": reward})

    def _seconds(self) -> dict[str, float]:
        evaluating = self.metrics.evaluating.seconds - self._first_evaluation
        spent = {
            "training": time.monotonic() - self._started - evaluating,
            "reward": sum(watch.seconds for watch in self.training_env.get_attr("judging")),
            "evaluation": evaluating,
        }
        return {name: value + self.earlier_seconds.get(name, 0) for name, value in spent.items()}

    def _note_spending(self) -> None:
        for judge in self.hosted.values():
            judge.pool_usage()
        if self.hosted:
            self.run.update(spent={name: judge.usage.spent for name, judge in self.hosted.items()})

    def save(self) -> None:
        self._note_spending()
        if self.progress is None:
            return
        counters = self.progress["counters"]
        if any(
            counters.get(n) != getattr(self.model, n, None) for n in ("_n_updates", "n_rollouts")
        ):
            self.progress = progress_of(self.model)  # stopped after an update, in evaluation
        save_checkpoint(self.model, self.run.checkpoint, self.progress)
        self.run.update(seconds=self._seconds())
        self._cadence.reset()
