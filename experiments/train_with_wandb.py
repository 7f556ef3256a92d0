"""Log to Weights & Biases (`pip install wandb`). With WANDB_MODE=offline, nothing is sent."""

import gymnasium as gym
import tyro
import wandb

from collab_rlhf.agents import TextPPO


def main(steps: int = 70_000, task: str = "reviews") -> None:
    with wandb.init(project="collab-rlhf", config={"task": task}, sync_tensorboard=True):
        env = gym.make("CollabRLHF-v0", task=task)
        agent = TextPPO("LMPolicy", env, tensorboard_log="tensorboard_logs", seed=0)
        agent.learn(steps, progress_bar=True)


if __name__ == "__main__":
    tyro.cli(main)
