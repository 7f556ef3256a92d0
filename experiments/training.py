"""Training one run in its folder, from the start or from its last checkpoint."""

import gc
from pathlib import Path

from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from collab_rlhf import processes
from collab_rlhf.agents import MetricsCallback
from collab_rlhf.agents.base import TextAgent
from collab_rlhf.agents.checkpoint import load_checkpoint
from collab_rlhf.errors import InputError, JudgeError
from collab_rlhf.experiments import building
from collab_rlhf.experiments.building import Variant
from collab_rlhf.experiments.options import RunSettings
from collab_rlhf.experiments.recording import Events, Recorder, progress_bar
from collab_rlhf.experiments.runs import LOGS, Run, new_folder
from collab_rlhf.experiments.terminal import status

FINAL_EPISODES = 512  # at most; a final figure needs 256


def train(settings: RunSettings, out: Path | None = None, variant: Variant | None = None) -> Run:
    """A new run, in `out` or in a new folder under `tensorboard_logs`.

    With a `variant`, the reward in `settings` is only its name.
    """
    building.check(settings)
    settings = building.with_absolute_paths(settings)
    gc.collect()  # an earlier run's agent is in a cycle with its callbacks
    agent = building.make_agent(settings, variant=variant)
    folder = out or new_folder(LOGS, run_name(settings))
    run = Run.create(folder, settings, building.resolved(agent))
    with run.held():
        return _learn(agent, run)


def resume(
    folder: Path, steps: int | None = None, variant: Variant | None = None, **changes: object
) -> Run:
    """Go on to the run's own number of steps, or to `steps`.

    `changes` are to the settings that leave the result as it is: `device`, `micro_batch_size`.
    """
    run = Run.open(folder)
    run.record["settings"] |= changes
    building.check(run.settings)
    with run.held():
        gc.collect()
        agent = building.make_agent(run.settings, run, variant)
        if run.checkpoint.exists():
            load_checkpoint(agent, run.checkpoint)
        if steps is not None:
            if steps <= agent.num_timesteps:
                raise InputError(
                    f"{folder} is at step {agent.num_timesteps:,}: ask for more --steps."
                )
            run.update(settings=run.record["settings"] | {"steps": steps})
        if agent.num_timesteps >= run.settings.steps:
            status.print(f"{folder} has finished. Give --steps to train it further.")
            return run
        return _learn(agent, run)


def run_name(settings: RunSettings) -> str:
    parts = (settings.agent, Path(settings.reward).stem, f"seed{settings.seed}")
    return "-".join(part.rpartition(":")[2] for part in parts)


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
    with progress_bar() as bar, (recorder := Recorder(run, metrics, bar)).catching_signals():
        try:
            agent.learn(settings.steps - start, [metrics, recorder], reset_num_timesteps=start == 0)
        except JudgeError as error:
            recorder.save()
            raise JudgeError(f"{error} Go on later with: train --resume {run.folder}") from error
        finally:
            logger.close()
    processes.wait()
    return run
