"""Training one run in its folder, from the start or from its last checkpoint."""

import dataclasses
import gc
import math
from pathlib import Path

from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from collab_rlhf import processes
from collab_rlhf.agents import MetricsCallback
from collab_rlhf.agents.base import TextAgent
from collab_rlhf.agents.checkpoint import load_checkpoint, progress_of, save_checkpoint
from collab_rlhf.agents.monitoring.budget import (
    ENDLESS,
    EPISODES,
    Budget,
    rollouts_for,
    rollouts_of,
)
from collab_rlhf.agents.monitoring.progress import Progress
from collab_rlhf.envs import TextEnv
from collab_rlhf.errors import InputError, JudgeError, LostProcess
from collab_rlhf.experiments.runs import factory, inputs
from collab_rlhf.experiments.runs.factory import Variant
from collab_rlhf.experiments.runs.folder import LOGS, Run, new_folder
from collab_rlhf.experiments.runs.options import RunSettings
from collab_rlhf.experiments.runs.recording import Events, Recorder
from collab_rlhf.experiments.runs.terminal import status

FINAL_EPISODES = 512  # at most; a final figure needs 256


def train(
    settings: RunSettings,
    out: Path | None = None,
    variant: Variant | None = None,
    config: Run | None = None,
) -> Run:
    """A new run, in `out` or in a new folder under `tensorboard_logs`.

    With a `variant`, the reward in `settings` is only its name. What `settings` leave open is
    taken from a `config`, and else from the defaults.
    """
    factory.check(settings)
    settings = factory.with_absolute_paths(settings)
    gc.collect()  # an earlier run's agent is in a cycle with its callbacks
    agent = factory.make_agent(settings, config and _if_it_applies(config, settings), variant)
    if settings.steps is None and settings.minutes is None:
        settings = dataclasses.replace(settings, steps=_text_env(agent).task.steps)
    folder = out or new_folder(LOGS, run_name(settings))
    resolved = factory.resolved(agent, settings, variant) | {
        "inputs": factory.inputs_of(agent, settings)
    }
    run = Run.create(folder, settings, resolved)
    with run.held():
        return _learn(agent, run)


def _if_it_applies(config: Run, settings: RunSettings) -> Run | None:
    """What was resolved for one agent, model or task says nothing of another."""
    for name in ("agent", "model", "task"):
        if getattr(settings, name) != getattr(config.settings, name):
            status.print(f"With another --{name}, the config gives its flags, and no defaults.")
            return None
    return config


def resume(
    folder: Path,
    steps: int | None = None,
    variant: Variant | None = None,
    accept_changes: bool = False,
    minutes: float | None = None,
    **changes: object,
) -> Run:
    """Go on to the run's own end; or to `steps`, and for `minutes` more.

    `changes` are to the settings that leave the result as it is: `device`, `micro_batch_size`.
    """
    run = Run.open(folder)
    run.record["settings"] |= changes
    factory.check(dataclasses.replace(run.settings, steps=steps, minutes=minutes))
    with run.held():
        gc.collect()
        inputs.locate(run)
        agent = factory.make_agent(run.settings, run, variant)
        now = factory.inputs_of(agent, run.settings)
        fixed = {r: now[r] for r in now if not accept_changes or inputs.kind_of(r) == "model"}
        inputs.require_unchanged(run, fixed, ", or go on with what is there by --accept-changes")
        changed = inputs.changed(run, now)
        if run.checkpoint.exists():
            load_checkpoint(agent, run.checkpoint, reward_state=not changed)
        step = agent.num_timesteps
        if steps is not None and steps <= step:
            raise InputError(f"{folder} is at step {step:,}: ask for more --steps.")
        has_ended = step >= run.last_step
        if has_ended and not (steps or minutes) and (run.finished or not run.settings.evaluates):
            status.print(f"{folder} has finished. Give --steps or --minutes to train it further.")
            return run
        if changed:  # the reward's scales are set afresh, and must outlive a stop
            if run.checkpoint.exists():
                save_checkpoint(agent, run.checkpoint, progress_of(agent))
            replaced = {"step": step, "inputs": {r: run.record["inputs"][r] for r in changed}}
            run.record["replaced"] = [*run.record.get("replaced", []), replaced]
            run.record.pop("best", None)  # its reward was on another scale
        run.record["text"]["revision"] = now["model"]["digest"]
        run.keep_evaluations(step)
        if steps or minutes:
            run.record.pop("last_step", None)
            run.record["settings"] |= {
                "steps": steps or (None if has_ended else run.settings.steps),
                "minutes": minutes and minutes + _seconds_spent(run) / 60,
            }
        run.update(inputs=now)
        return _learn(agent, run)


def run_name(settings: RunSettings) -> str:
    return f"{settings.agent.rpartition(':')[2]}-{settings.reward_name:.80}-seed{settings.seed}"


def _text_env(agent: OnPolicyAlgorithm) -> TextEnv:
    assert agent.env is not None
    return agent.env.get_attr("text_env", [0])[0]


def _seconds_spent(run: Run) -> float:
    return run.seconds.get("training", 0) + run.seconds.get("evaluation", 0)


def _budget(agent: OnPolicyAlgorithm, run: Run) -> Budget:
    """What is left of it."""
    settings = run.settings
    if settings.minutes:
        return Budget(seconds=60 * settings.minutes - _seconds_spent(run))
    return Budget(
        math.inf if settings.steps else rollouts_for(agent, EPISODES) - rollouts_of(agent)
    )


def _learn(agent: OnPolicyAlgorithm, run: Run) -> Run:
    settings, start = run.settings, agent.num_timesteps
    final = min(max(len(_text_env(agent).prompts.split(settings.eval_split)), 128), FINAL_EPISODES)
    metrics = MetricsCallback(
        settings.eval_every, settings.eval_split, final_episodes=final, judge=settings.judge
    )
    if isinstance(agent, TextAgent):
        agent.saves_when_stopped = False  # the run's own checkpoint does that
    logger = Logger(str(run.folder), [Events(run.folder, start)] if processes.is_main() else [])
    agent.set_logger(logger)
    status.print(f"Training on {agent.device} into {run.folder}")
    recorder = Recorder(run, metrics, factory.judges_of(agent, settings))
    has_a_bar = status.is_terminal or status.is_jupyter
    progress = Progress(metrics, run.folder.name, None if has_a_bar else status.print)
    callbacks: list[BaseCallback] = [metrics, progress, recorder]
    with recorder.catching_signals():
        try:
            if start < run.last_step:
                steps = (settings.steps or ENDLESS) - start
                agent.learn(
                    steps, [_budget(agent, run), *callbacks], reset_num_timesteps=start == 0
                )
            else:  # only the final evaluation is missing
                (together := CallbackList(callbacks)).init_callback(agent)
                together.on_training_start({}, {})
                together.on_training_end()
        except JudgeError as error:
            recorder.save()
            raise JudgeError(f"{error} Go on later with: train --resume {run.folder}") from error
        except LostProcess as error:
            way_on = f"Go on from the last checkpoint with: train --resume {run.folder}"
            raise LostProcess(f"{error} {way_on}") from error
        finally:
            progress.close()
            logger.close()
    processes.wait()
    return run
