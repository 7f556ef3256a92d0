"""Train against a committee of your own. Copy this file, and change its members."""

import gymnasium as gym
import tyro

from collab_rlhf.agents import TextPPO
from collab_rlhf.rewards import Committee, Fluency, Member, Regex, Repetition


def enthusiasm(prompts: list[str], responses: list[str]) -> list[float]:
    return [min(response.count("!"), 2) for response in responses]


def main(steps: int = 70_000, task: str = "reviews", judge: str = "distilbert/distilgpt2") -> None:
    members = [
        Member(enthusiasm, weight=2),
        Member(Fluency(judge)),
        Member(Repetition()),
        Member(Regex(r"https?://", wanted=False, name="no_links"), weight=0, veto_below=1),
    ]
    env = gym.make("CollabRLHF-v0", task=task, reward=Committee(members))
    agent = TextPPO("LMPolicy", env, tensorboard_log="tensorboard_logs", seed=0)
    agent.learn(steps, tb_log_name="own_reward", progress_bar=True)
    agent.save(f"{agent.logger.get_dir()}/agent")


if __name__ == "__main__":
    tyro.cli(main)
