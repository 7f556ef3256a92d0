"""One trial: an agent on a job of the suite, with its held-out figure against training time."""

import dataclasses
import json
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import jobs
import torch

from collab_rlhf import ENV_ID
from collab_rlhf.agents import MetricsCallback
from collab_rlhf.agents.settings import PolicySettings
from collab_rlhf.experiments.runs.factory import agent_class
from collab_rlhf.settings import setting_names

SHOWN = 6


class Timed(MetricsCallback):
    """Notes the training seconds at each evaluation."""

    def _on_training_start(self) -> None:
        self.started, self.seconds = time.monotonic(), {}
        super()._on_training_start()

    def _evaluate(self, episodes: int) -> None:
        spent = time.monotonic() - self.started - self.evaluating.seconds
        self.seconds[self.model.num_timesteps] = spent
        super()._evaluate(episodes)


def run(trial: jobs.Trial, folder: Path) -> dict[str, Any]:
    job, settings = jobs.job(trial.job, trial.pairs, folder), dict(trial.settings)
    policy = {key: settings.pop(key) for key in setting_names(PolicySettings) if key in settings}
    own = {key: settings.pop(key) for key in ("reward", "max_new_tokens") if key in settings}
    env = gym.make(ENV_ID, **job.arguments | own)
    agent = agent_class(trial.agent)(
        "LMPolicy", env, seed=trial.seed, policy_kwargs=policy, **settings
    )
    metrics = Timed(trial.eval_every, trial.split, trial.episodes, jobs.FINAL_EPISODES)
    agent.learn(trial.steps, metrics, minutes=trial.minutes)
    curve = []
    for step, result in metrics.evaluations.items():
        figures = result.metrics()
        curve.append([round(metrics.seconds[step]), step, round(job.figure(figures), 3)])
    return dataclasses.asdict(trial) | {
        "threads": torch.get_num_threads(),
        "responses": agent.n_rollouts * agent.n_episodes,
        "curve": curve,
        "final": figures,
        "samples": [sample.shown for sample in result.samples[:SHOWN]],
    }


if __name__ == "__main__":
    print(json.dumps(run(jobs.Trial(**json.loads(sys.argv[1])), Path(json.loads(sys.argv[2])))))
