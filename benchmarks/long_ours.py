"""Our GRPO on a `LongWork`."""

import gc
import itertools
from dataclasses import replace
from typing import Any

import gymnasium as gym
from long_work import TOOL_OUTPUT, LongWork, Meter, arbitrary

from collab_rlhf import ENV_ID
from collab_rlhf.agents import GRPO
from collab_rlhf.episode import Prompt


class Tool:
    """Answers every turn, whatever it says: a small model seldom makes four calls in a row."""

    def reset(self, *, seed: int, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return options["prompt"], {}

    def step(self, text: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        return TOOL_OUTPUT, 0.0, False, False, {}


def agent_for(work: LongWork) -> GRPO:
    env = gym.make(
        ENV_ID,
        model=work.model,
        prompts=work.rows(),
        reward=arbitrary,
        max_prompt_tokens=1536,
        max_new_tokens=work.new_tokens,
        **{"turn_env": Tool, "max_turns": work.turns} if work.turns > 1 else {},
    )
    responses = work.groups * work.group_size
    return GRPO(
        "LMPolicy",
        env,
        n_episodes=responses,
        batch_size=responses,
        group_size=work.group_size,
        n_epochs=1,
        kl_coef=0.0,
        softmax_samples=0,
        learning_rate=work.learning_rate,
        policy_kwargs={"lora_rank": work.lora_rank, "train_blocks": "all"},
        seed=0,
    )


def rollout(agent: GRPO, rows: list[Any]) -> list[int]:
    """And its update, on the prompts that TRL gets, where an environment would draw its own."""
    coming = itertools.cycle(rows)
    agent.sub_envs()[0].text_env.draw = lambda *_: Prompt(next(coming))
    agent.learn(1, reset_num_timesteps=False)
    return [len(episode.actions) for episode in agent.batch.episodes]


if __name__ == "__main__":
    work, meter = LongWork.from_argv(), Meter()
    warming, agent = (
        agent_for(replace(work, new_tokens=work.warm_up_tokens or work.new_tokens)),
        agent_for(work),
    )
    for start in range(0, len(rows := work.rows()), work.groups):
        meter.lengths.append(rollout(warming or agent, rows[start : start + work.groups]))
        warming = None
        gc.collect()
        meter.mark()
    meter.report()
