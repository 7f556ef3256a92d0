"""Train the same policy with SB3's own PPO. Copy this file, and swap in another algorithm."""

import stable_baselines3 as sb3
import tyro
from stable_baselines3.common.env_util import make_vec_env

from collab_rlhf.agents import PPO_SETTINGS, LMPolicy, MetricsCallback, with_kl

N_ENVS = 16  # a stock agent's only way to a batch


def main(steps: int = 70_000, task: str = "reviews") -> None:
    envs = make_vec_env("CollabRLHF-v0", N_ENVS, env_kwargs={"task": task, "reward": "committee"})
    settings = PPO_SETTINGS | {"n_steps": PPO_SETTINGS["n_steps"] // N_ENVS}
    agent = sb3.PPO(LMPolicy, with_kl(envs), **settings, tensorboard_log="tensorboard_logs", seed=0)
    agent.learn(steps, MetricsCallback(), progress_bar=True)
    agent.save(f"{agent.logger.get_dir()}/agent")


if __name__ == "__main__":
    tyro.cli(main)
