"""Training one run in its folder, from the start or from its last checkpoint."""

import gc
from pathlib import Path

from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from collab_rlhf import processes
from collab_rlhf.agents import MetricsCallback
from collab_rlhf.agents.base import TextAgent
from collab_rlhf.agents.checkpoint import load_checkpoint, progress_of, save_checkpoint
from collab_rlhf.errors import InputError, JudgeError, LostProcess
from collab_rlhf.experiments.runs import factory, inputs
from collab_rlhf.experiments.runs.factory import Variant
from collab_rlhf.experiments.runs.folder import LOGS, Run, new_folder
from collab_rlhf.experiments.runs.options import RunSettings
from collab_rlhf.experiments.runs.recording import Events, Recorder, progress_bar
from collab_rlhf.experiments.runs.terminal import status

FINAL_EPISODES = 512  # at most; a final figure needs 256


def train(settings: RunSettings, out: Path | None = None, variant: Variant | None = None) -> Run:
    """A new run, in `out` or in a new folder under `tensorboard_logs`.

    With a `variant`, the reward in `settings` is only its name.
    """
    factory.check(settings)
    settings = factory.with_absolute_paths(settings)
    gc.collect()  # an earlier run's agent is in a cycle with its callbacks
    agent = factory.make_agent(settings, variant=variant)
    folder = out or new_folder(LOGS, run_name(settings))
    resolved = factory.resolved(agent, variant) | {"inputs": factory.inputs_of(agent, settings)}
    run = Run.create(folder, settings, resolved)
    with run.held():
        return _learn(agent, run)


def resume(
    folder: Path,
    steps: int | None = None,
    variant: Variant | None = None,
    accept_changes: bool = False,
    **changes: object,
) -> Run:
    """Go on to the run's own number of steps, or to `steps`.

    `changes` are to the settings that leave the result as it is: `device`, `micro_batch_size`.
    """
    run = Run.open(folder)
    run.record["settings"] |= changes
    factory.check(run.settings)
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
        if (
            not steps
            and step >= run.settings.steps
            and (run.finished or not run.settings.eval_every)
        ):
            status.print(f"{folder} has finished. Give --steps to train it further.")
            return run
        if changed:  # the reward's scales are set afresh, and must outlive a stop
            if run.checkpoint.exists():
                save_checkpoint(agent, run.checkpoint, progress_of(agent))
            replaced = {"step": step, "inputs": {r: run.record["inputs"][r] for r in changed}}
            run.record["replaced"] = [*run.record.get("replaced", []), replaced]
        run.record["text"]["revision"] = now["model"]["digest"]
        run.keep_evaluations(step)
        run.update(
            settings=run.record["settings"] | {"steps": steps or run.settings.steps}, inputs=now
        )
        return _learn(agent, run)


def run_name(settings: RunSettings) -> str:
    return f"{settings.agent.rpartition(':')[2]}-{settings.reward_name:.80}-seed{settings.seed}"


def _learn(agent: OnPolicyAlgorithm, run: Run) -> Run:
    settings, start = run.settings, agent.num_timesteps
    assert agent.env is not None
    held_out = agent.env.get_attr("text_env", [0])[0].prompts.split(settings.eval_split)
    final = min(max(len(held_out), 128), FINAL_EPISODES)
    metrics = MetricsCallback(settings.eval_every, settings.eval_split, final_episodes=final)
    if isinstance(agent, TextAgent):
        agent.saves_when_stopped = False  # the run's own checkpoint does that
    logger = Logger(str(run.folder), [Events(run.folder, start)] if processes.is_main() else [])
    agent.set_logger(logger)
    status.print(f"Training on {agent.device} into {run.folder}")
    judges = factory.judges_of(agent, settings)
    with (
        progress_bar() as bar,
        (recorder := Recorder(run, metrics, bar, judges)).catching_signals(),
    ):
        try:
            if start < settings.steps:
                callbacks: list[BaseCallback] = [metrics, recorder]
                agent.learn(settings.steps - start, callbacks, reset_num_timesteps=start == 0)
            else:  # only the final evaluation is missing
                (both := CallbackList([metrics, recorder])).init_callback(agent)
                both.on_training_start({}, {})
                both.on_training_end()
        except JudgeError as error:
            recorder.save()
            raise JudgeError(f"{error} Go on later with: train --resume {run.folder}") from error
        except LostProcess as error:
            way_on = f"Go on from the last checkpoint with: train --resume {run.folder}"
            raise LostProcess(f"{error} {way_on}") from error
        finally:
            logger.close()
    processes.wait()
    return run
