"""Training one run in its folder, from the start or from its last checkpoint."""

import dataclasses
import gc
import time
from pathlib import Path
from typing import Any

from rich import progress as bars
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger, TensorBoardOutputFormat
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from torch.utils.tensorboard import SummaryWriter

from collab_rlhf.agents import LMPolicy, MetricsCallback
from collab_rlhf.agents.base import TextAgent
from collab_rlhf.agents.checkpoint import load_checkpoint, progress_of, save_checkpoint
from collab_rlhf.agents.metrics import SHOWN_SAMPLES
from collab_rlhf.errors import InputError, JudgeError
from collab_rlhf.experiments import building
from collab_rlhf.experiments.options import RunSettings
from collab_rlhf.experiments.runs import LOGS, Run, new_folder
from collab_rlhf.experiments.terminal import status
from collab_rlhf.settings import setting_names

FINAL_EPISODES = 512  # at most; a final figure needs 256


class Recorder(BaseCallback):
    """Keeps the run's folder up to date, between rollouts, and shows progress."""

    def __init__(self, run: Run, metrics: MetricsCallback, bar: bars.Progress) -> None:
        super().__init__()
        self.run, self.metrics, self.bar, self.settings = run, metrics, bar, run.settings
        self.row = bar.add_task(run.folder.name, total=self.settings.steps, score="")
        self.progress: dict[str, Any] | None = None

    def _on_training_start(self) -> None:
        self._started, self._first_step = time.monotonic(), self.model.num_timesteps
        self._saved_at = self._told_at = self._first_step

    def _on_rollout_start(self) -> None:
        self._note_progress()
        step, every = self.model.num_timesteps, self.settings.checkpoint_every
        if step // every > self._saved_at // every:
            self.save()

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        self._note_progress()
        self.save()

    def _note_progress(self) -> None:
        self.progress, step = progress_of(self.model), self.model.num_timesteps
        if result := self.metrics.evaluations.pop(step, None):
            samples = [[s.prompt, s.response] for s in result.samples[:SHOWN_SAMPLES]]
            extras = {"episodes": len(result.samples), "samples": samples}
            self.run.add_evaluation(step, result.figures() | extras)
            score = "" if result.score is None else f"score {result.score:.3f}  "
            self.bar.update(self.row, score=f"{score}KL {result.kl:.1f} at step {step:,}")
        self.bar.update(self.row, completed=min(step, self.settings.steps))
        first = self._told_at == self._first_step < step
        if not status.is_terminal and (result or first or step - self._told_at >= 5000):
            self._tell(step)

    def _tell(self, step: int) -> None:
        """A log file gets lines, since it cannot show a bar."""
        self._told_at, done = step, step - self._first_step
        line = f"{self.run.folder.name}: step {step:,} of {self.settings.steps:,}"
        if done > 0 and step < self.settings.steps:
            left = (time.monotonic() - self._started) / done * (self.settings.steps - step)
            line += f", about {left / 60:.1f} min left"
        status.print(f"{line}  {self.bar.tasks[0].fields['score']}".rstrip())

    def save(self) -> None:
        if self.progress is not None:
            if self.progress["counters"]["_n_updates"] != self.model._n_updates:
                self.progress = progress_of(self.model)  # stopped after an update, in evaluation
            save_checkpoint(self.model, self.run.checkpoint, self.progress)
            self._saved_at = self.model.num_timesteps


def train(settings: RunSettings, out: Path | None = None) -> Run:
    """A new run, in `out` or in a new folder under `tensorboard_logs`."""
    building.check(settings)
    settings = building.with_absolute_paths(settings)
    gc.collect()  # an earlier run's agent is in a cycle with its callbacks
    agent = building.make_agent(settings)
    folder = out or new_folder(LOGS, run_name(settings))
    return _learn(agent, Run.create(folder, settings, _resolved(agent)))


def resume(folder: Path, steps: int | None = None) -> Run:
    """Go on to the run's own number of steps, or to `steps`."""
    run = Run.open(folder)
    agent = building.make_agent(run.settings)
    if run.checkpoint.exists():
        load_checkpoint(agent, run.checkpoint)
    if steps is not None:
        if steps <= agent.num_timesteps:
            raise InputError(f"{folder} is at step {agent.num_timesteps:,}: ask for more --steps.")
        run.extend(steps)
    if agent.num_timesteps >= run.settings.steps:
        status.print(f"{folder} has finished. Give --steps to train it further.")
        return run
    return _learn(agent, run)


def run_name(settings: RunSettings) -> str:
    parts = (settings.agent, Path(settings.reward).stem, f"seed{settings.seed}")
    return "-".join(part.rpartition(":")[2] for part in parts)


def _resolved(agent: OnPolicyAlgorithm) -> dict[str, Any]:
    policy = agent.policy
    assert isinstance(policy, LMPolicy) and agent.env is not None
    first_prompt = agent.env.get_attr("text_env", [0])[0].prompts.train[0]
    names = setting_names(agent.settings_class) if isinstance(agent, TextAgent) else []
    return {
        "agent": {name: value for name in names if not callable(value := getattr(agent, name))},
        "policy": dataclasses.asdict(policy.settings),
        "text": dataclasses.asdict(policy.text),
        "chat": not isinstance(first_prompt.content, str),
        "device": str(agent.device),
    }


def _learn(agent: OnPolicyAlgorithm, run: Run) -> Run:
    settings, start = run.settings, agent.num_timesteps
    assert agent.env is not None
    held_out = agent.env.get_attr("text_env", [0])[0].prompts.split(settings.eval_split)
    final = min(max(len(held_out), 128), FINAL_EPISODES)
    metrics = MetricsCallback(settings.eval_every, settings.eval_split, final_episodes=final)
    if isinstance(agent, TextAgent):
        agent.saves_when_stopped = False  # the run's own checkpoint does that
    events = _Events(run.folder, start)
    agent.set_logger(Logger(str(run.folder), [events]))
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        bars.TextColumn("{task.fields[score]}"),
    )
    status.print(f"Training on {agent.device} into {run.folder}")
    hidden = not status.is_terminal
    with bars.Progress(*columns, console=status, disable=hidden, speed_estimate_period=300) as bar:
        recorder = Recorder(run, metrics, bar)
        try:
            agent.learn(settings.steps - start, [metrics, recorder], reset_num_timesteps=start == 0)
        except JudgeError as error:
            recorder.save()
            raise JudgeError(f"{error} Go on later with: train --resume {run.folder}") from error
        finally:
            events.close()
    return run


class _Events(TensorBoardOutputFormat):
    """Has TensorBoard drop what an interrupted run logged after its last checkpoint."""

    def __init__(self, folder: Path, start: int) -> None:
        self.writer = SummaryWriter(str(folder), purge_step=start + 1 if start else 0)
        self._is_closed = False
