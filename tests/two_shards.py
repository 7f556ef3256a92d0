"""What test_processes.py has `accelerate launch --use_fsdp` run, in each process."""

import json
import shutil
import sys

import gymnasium as gym
import torch
from two_processes import one_update

from collab_rlhf import processes
from collab_rlhf.agents import GRPO, TextPPO, micro_batches
from collab_rlhf.experiments.cli import main

EVERYTHING = {"train_blocks": "everything"}
CASES = {
    "top": (TextPPO, "gpt2", {}),
    "everything": (GRPO, "llama", EVERYTHING | {"gradient_checkpointing": True}),
    "tied": (TextPPO, "gpt2", EVERYTHING),
    "encoder": (GRPO, "t5", EVERYTHING),
}


def share_held(agent):
    """Of the weights, their gradients and Adam's moments."""
    agent.learner().accumulate_gradient(agent.batch, torch.arange(8))
    state = agent.policy.optimizer.state.items()
    tensors = [t for w, own in state for t in (w, w.grad, own["exp_avg"], own["exp_avg_sq"])]
    held = sum(tensor.to_local().untyped_storage().nbytes() for tensor in tensors[0::4])
    held += sum(t.to_local().nbytes for i, t in enumerate(tensors) if i % 4)
    return held / sum(4 * tensor.numel() for tensor in tensors)


if __name__ == "__main__":
    models, task, seen = json.loads(sys.argv[1]), sys.argv[2], {}
    usual = micro_batches.MAX_TOKENS["cpu"]
    micro_batches.MAX_TOKENS["cpu"] = 20 + 40 * processes.index()  # unequal numbers of passes
    for name, (algorithm, family, options) in CASES.items():
        agent = one_update(algorithm, models[family], **options)
        seen[name] = agent.batch.episodes
        agent.save(name)
        agent.export(f"{name}-model")
    micro_batches.MAX_TOKENS["cpu"] = usual
    processes.wait()
    assert TextPPO.load("tied", device="cpu").policy.shards

    env = gym.make("CollabRLHF-v0", task=task)
    seen["share"] = share_held(TextPPO("LMPolicy", env, policy_kwargs=EVERYTHING).learn(1))
    torch.save(seen, f"shards{processes.index()}.pt")

    if processes.is_main():
        shutil.copytree("run", "whole")
    processes.wait()
    assert main(["train", "--resume", "whole", "--steps", "256"]) == 0
    for steps in ("128", "256"):
        assert main(["train", "--resume", "run", "--steps", steps]) == 0
