"""Our agents on one piece of work: python ours.py WORK OPTIONS."""

import json
import sys
import time
from dataclasses import replace
from typing import Any

import gymnasium as gym
import torch
from stable_baselines3.common.callbacks import BaseCallback
from torch.utils._python_dispatch import TorchDispatchMode
from work import Work, report

from collab_rlhf import ENV_ID, agents
from collab_rlhf.devices import has_bf16
from collab_rlhf.envs import load_task


class Clock(BaseCallback):
    """Notes the time and the step as each rollout starts, and stops after the last."""

    def __init__(self, rollouts: int) -> None:
        super().__init__()
        self.rollouts = rollouts
        self.marks: list[tuple[float, int]] = []

    def _on_rollout_start(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.marks.append((time.perf_counter(), self.model.num_timesteps))

    def _on_step(self) -> bool:
        return len(self.marks) <= self.rollouts


def product_rate(device: torch.device) -> float:
    """The machine's best operations a second, on a large square matrix product."""
    size = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(size, size, device=device)
    matrix = matrix.bfloat16() if has_bf16(device) else matrix
    times = []
    for _ in range(10):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


class Products(TorchDispatchMode):
    """Counts the operations of matrix products, attention's aside."""

    operations = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        left = {"mm": 0, "addmm": 1, "_linear_pointwise": 0}.get(function.__name__.split(".")[0])
        if left is not None:
            self.operations += 2 * result.numel() * args[left].shape[-1]
        return result


# The work that TRL does: a fixed KL price, and a critic that asks no judge.
PLAIN = {"kl_coef": 0.03, "judge_prefixes": 0, "novelty": 0.0, "dense_kl": False}


def main(work: Work, options: dict[str, Any]) -> None:
    fixed_length = options.pop("fixed_length", True)
    task = replace(load_task("reviews"), agent=PLAIN)
    env = gym.make(
        ENV_ID,
        task=task if fixed_length else None,
        model=work.model,
        prompts=work.texts(),
        reward=task.reward(options.pop("reward", work.reward_model)),
        max_prompt_tokens=work.prompt_tokens,
        min_new_tokens=work.new_tokens if fixed_length else 0,
        max_new_tokens=work.new_tokens,
        credit_every=0,
    )
    env.get_wrapper_attr("scorer").typical = None  # the warm-up rollout sets the scale
    counts_operations = options.pop("count_operations", False)
    agent = getattr(agents, options.pop("agent", "TextPPO"))(
        "LMPolicy",
        env,
        n_episodes=work.responses,
        batch_size=work.minibatch,
        n_epochs=work.epochs,
        policy_kwargs={"train_blocks": work.top_blocks or "all"},
        seed=0,
        **{"softmax_samples": 64} | options,
    )
    clock = Clock(work.rollouts)
    agent.learn(10**9, clock)
    (start, first_step), (end, last_step) = clock.marks[1], clock.marks[-1]
    figures = {"tokens_per_second": (last_step - first_step) / (end - start)}
    if counts_operations:
        rate = product_rate(agent.device)
        agent.cuda_graphs = False  # a replay's products would go uncounted
        with Products() as products:
            agent.learn(1)
        used = products.operations / agent.num_timesteps * figures["tokens_per_second"]
        figures |= {"machine_gflops": rate / 1e9, "share_of_machine": used / rate}
    report(**figures)


if __name__ == "__main__":
    main(Work.from_argv(), json.loads(sys.argv[2]))
