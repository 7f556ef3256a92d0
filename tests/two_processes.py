"""What test_processes.py has `accelerate launch` run, in each process."""

import itertools
import os
import sys

import gymnasium as gym
import tiny
import torch

from collab_rlhf import processes
from collab_rlhf.agents import GRPO, TextPPO
from collab_rlhf.experiments.cli import main
from collab_rlhf.rewards import Committee


def one_update(algorithm, model, micro_batch_size=None, **policy):
    """Plain gradient descent, so that a gradient of the wrong size shows in the weights."""
    env = gym.make(
        "CollabRLHF-v0", model=model, prompts=tiny.PROMPTS, reward=length, max_new_tokens=6
    )
    options = {"n_episodes": 16, "batch_size": 16, "learning_rate": 0.1, "max_grad_norm": 1e3}
    options |= {"novelty": 0.5} if algorithm is TextPPO else {}
    options["micro_batch_size"] = micro_batch_size
    sgd = {"optimizer_class": torch.optim.SGD} | policy
    return algorithm("LMPolicy", env, policy_kwargs=sgd, seed=0, device="cpu", **options).learn(1)


def length(prompts, responses):
    return [len(response) / 10 for response in responses]


def biased(prompts, responses):
    """Each process would calibrate this differently."""
    return [score + int(os.environ["RANK"]) for score in length(prompts, responses)]


CALLS = itertools.count()


def failing_on_rank_1(prompts, responses):
    if os.environ["RANK"] == "1" and next(CALLS) > 1:
        raise OSError("no route")
    return length(prompts, responses)


if __name__ == "__main__":
    model, task = sys.argv[1:]
    seen = {}
    for algorithm in (TextPPO, GRPO):
        agent = one_update(algorithm, model)
        weights = agent.policy.parameters_to_vector()
        seen[algorithm.__name__] = (weights, agent.batch.episodes, agent.num_timesteps)

    env = gym.make("CollabRLHF-v0", task=task, reward=Committee([biased]))
    agent = TextPPO("LMPolicy", env, policy_kwargs={"lora_rank": 2}, tensorboard_log="logs")
    agent.learn(200).save(f"agent{processes.index()}")
    state = env.get_wrapper_attr("scorer").state()
    seen["unseeded"] = (agent.policy.parameters_to_vector(), state, agent.num_timesteps)
    env, judged = tiny.two_rewards(model)
    TextPPO("LMPolicy", env, n_episodes=8, batch_size=8).learn(100)
    assert all(prompts <= {f"the {topic}"} for topic, prompts in judged.items()), judged
    torch.save(seen, f"seen{processes.index()}.pt")

    flags = ["--task", task, "--kl-target", "0.1", "--eval-every", "128"]
    assert main(["train", *flags, "--steps", "256", "--out", "whole"]) == 0
    assert main(["train", *flags, "--steps", "128", "--out", "halves"]) == 0
    assert main(["train", "--resume", "halves", "--steps", "256"]) == 0
    assert main(["compare", "--task", task, "--steps", "64"]) == 0
    turns = ["--model", model, "--turn-env", "tiny:Echo", "--max-new-tokens", "2", "--out", "turns"]
    assert main(["train", *turns, "--steps", "500"]) == 0
    failing = ["--reward", "two_processes:failing_on_rank_1", "--eval-every", "0"]
    assert main(["train", "--task", task, *failing, "--out", "failed"]) == 1
