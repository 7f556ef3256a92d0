"""What watches a run as it trains: it keeps the folder up to date, and shows progress."""

import signal
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import progress as bars
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import TensorBoardOutputFormat
from torch.utils.tensorboard import SummaryWriter

from collab_rlhf import processes
from collab_rlhf.agents import MetricsCallback
from collab_rlhf.agents.checkpoint import progress_of, save_checkpoint
from collab_rlhf.agents.monitoring.metrics import SHOWN_SAMPLES
from collab_rlhf.data.text import printable
from collab_rlhf.errors import Stopped
from collab_rlhf.experiments.runs.folder import Run
from collab_rlhf.experiments.runs.terminal import status
from collab_rlhf.rewards import Hosted, Judge


class Events(TensorBoardOutputFormat):
    """Has TensorBoard drop what an interrupted run logged after its last checkpoint."""

    def __init__(self, folder: Path, start: int) -> None:
        self.writer = SummaryWriter(str(folder), purge_step=start + 1 if start else 0)
        self._is_closed = False


def progress_bar() -> bars.Progress:
    return bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        bars.TextColumn("{task.fields[score]}", markup=False),
        console=status,
        disable=not status.is_terminal,
        speed_estimate_period=300,
    )


class Recorder(BaseCallback):
    """Acts between rollouts, the only time at which a checkpoint can be exact."""

    def __init__(
        self, run: Run, metrics: MetricsCallback, bar: bars.Progress, judges: Sequence[Judge]
    ) -> None:
        super().__init__()
        self.run, self.metrics, self.bar, self.settings = run, metrics, bar, run.settings
        self.row = bar.add_task(run.folder.name, total=self.settings.steps, score="")
        self.progress: dict[str, Any] | None = None
        self.earlier_seconds = run.seconds
        self.signal = 0
        self._evaluated = ""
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
        self._started, self._first_step = time.monotonic(), self.model.num_timesteps
        self._saved_at = self._told_at = self._first_step
        self._first_evaluation = self.metrics.evaluating.seconds

    def _on_rollout_start(self) -> None:
        self.progress = progress_of(self.model)
        self._note_progress()
        self._note_spending()
        step, every = self.model.num_timesteps, self.settings.checkpoint_every
        stop = max(processes.gathered([self.signal]))
        if stop or step // every > self._saved_at // every:
            self.save()
        if stop:
            raise Stopped(stop)

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        self.progress = progress_of(self.model)
        self.save()  # first, since the final evaluation is what marks a run as finished
        self._note_progress()
        if stop := max(processes.gathered([self.signal])):  # `compare` has more runs to come
            raise Stopped(stop)

    def _note_progress(self) -> None:
        step = self.model.num_timesteps
        if result := self.metrics.evaluations.pop(step, None):
            samples = [[s.prompt, s.shown] for s in result.samples[:SHOWN_SAMPLES]]
            extras = {"episodes": len(result.samples), "samples": samples}
            self.run.add_evaluation(step, result.metrics() | extras)
            score = "" if result.score is None else f"score {result.score:.3f}  "
            self._evaluated = f"{score}KL {result.kl:.1f} at step {step:,}"
        members = (f"{printable(name)} {mean:.3g}" for name, mean in self.metrics.members.items())
        figures = "  ".join([*members, self._evaluated])
        self.bar.update(self.row, completed=min(step, self.settings.steps), score=figures)
        first = self._told_at == self._first_step < step
        due = step - self._told_at >= 5000 or step >= self.settings.steps
        if not status.is_terminal and (result or first or due):
            self._tell(step)

    def _tell(self, step: int) -> None:
        """A log file gets lines, since it cannot show a bar."""
        self._told_at, done = step, step - self._first_step
        line = f"{self.run.folder.name}: step {step:,} of {self.settings.steps:,}"
        if done > 0 and step < self.settings.steps:
            left = (time.monotonic() - self._started) / done * (self.settings.steps - step)
            line += f", about {left / 60:.1f} min left"
        status.print(f"{line}  {self.bar.tasks[0].fields['score']}".rstrip())

    def _seconds(self) -> dict[str, float]:
        evaluating = self.metrics.evaluating.seconds - self._first_evaluation
        spent = {
            "training": time.monotonic() - self._started - evaluating,
            "reward": sum(watch.seconds for watch in self.training_env.get_attr("judging")),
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
        if self.progress["counters"]["_n_updates"] != self.model._n_updates:
            self.progress = progress_of(self.model)  # stopped after an update, in evaluation
        save_checkpoint(self.model, self.run.checkpoint, self.progress)
        self.run.update(seconds=self._seconds())
        self._saved_at = self.model.num_timesteps
