"""Stepping through episodes that have been played, so that a user's wrappers see each token."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, is_vecenv_wrapped

from collab_rlhf import processes
from collab_rlhf.agents.stock import KLPenalty, VecKLPenalty
from collab_rlhf.agents.wrappers import refusals
from collab_rlhf.envs import RewardWrapper
from collab_rlhf.episode import Episode
from collab_rlhf.errors import CollabError, InputError
from collab_rlhf.rewards.reward import Reward

# What one sampler does alike for every episode.
SHARED = (
    "model",
    "max_prompt_tokens",
    "min_new_tokens",
    "max_new_tokens",
    "max_turns",
    "stop",
    "tools",
)


class Step(NamedTuple):
    reward: float
    done: bool
    info: dict[str, Any]


def reward_wrapper(env: gym.Env) -> RewardWrapper:
    found = unwrap_wrapper(env, RewardWrapper)
    if not isinstance(found, RewardWrapper):
        raise InputError("This agent trains in gym.make('CollabRLHF-v0'), wrapped or not.")
    return found


class SubEnv:
    """One of an agent's environments, driven alone so that episodes can differ in length."""

    def __init__(self, env: gym.Env, outer: VecEnv | None) -> None:
        self.env, self.outer = env, outer
        self.wrapper = reward_wrapper(env)
        self.text_env = self.wrapper.text_env

    def require_own_prompts(self) -> None:
        """A wrapper may choose a prompt only where it is given none, and an agent gives one."""
        self._reset(None)

    def replay(self, episode: Episode) -> Iterator[Step]:
        """Step through an episode that has been played and judged."""
        text_env, start = self.text_env, self.text_env.text.max_prompt_tokens
        expected = self._reset({"episode": episode})
        for steps, (token, position) in enumerate(
            zip(episode.actions, episode.positions, strict=True), 1
        ):
            observation, reward, done, truncated, info = self._step(token)
            if steps == len(episode.actions):
                self._require(done, refusals.GOES_ON)
            elif done:
                self._require(
                    not refusals.ended_unpaid(reward, truncated, info), refusals.ENDS_UNPAID
                )
            expected[start + position] = token
            expected = (
                text_env.observation(episode, steps) if steps in episode.turn_starts else expected
            )
            self._require(np.array_equal(observation, expected), refusals.EDITS_TOKENS)
            yield Step(reward, done, info)
            if done:
                break

    def _require(self, condition: bool, deed: str) -> None:
        if not condition:
            raise refusals.refusal(self.outer or self.env, deed)

    def _reset(self, options: dict[str, Any] | None) -> np.ndarray:
        try:
            if self.outer is None:
                observation = self.env.reset(options=options and dict(options))[0]
            else:
                self.outer.unwrapped.set_options([options or {}])
                observation = self.outer.reset()[0]  # type: ignore[index]
        except KeyError as error:  # it looked for the prompt among the options
            raise refusals.refusal(self.outer or self.env, refusals.CHOOSES_PROMPT) from error
        text_env = self.text_env
        self._require(list(text_env.reset_options) == list(options or ()), refusals.CHOOSES_PROMPT)
        assert text_env.episode is not None
        expected = text_env.observation(text_env.episode, 0)
        self._require(np.array_equal(observation, expected), refusals.EDITS_TOKENS)
        return expected

    def _step(self, token: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self.outer is None:
            observation, reward, terminated, truncated, info = self.env.step(token)
            return observation, float(reward), terminated or truncated, truncated, info
        (observation,), (reward,), (done,), (info,) = self.outer.step(np.array([token]))
        last = info.get("terminal_observation", observation)
        return last, float(reward), bool(done), info.get("TimeLimit.truncated", False), info


def sub_envs_of(venv: VecEnv) -> list[SubEnv]:
    inner = venv.unwrapped
    if not isinstance(inner, DummyVecEnv) or (inner is not venv and venv.num_envs > 1):
        raise InputError(
            "This agent makes its own batches, of n_episodes responses. Give it one environment "
            f"or a plain DummyVecEnv; {type(venv).__name__} needs n_envs=1, around a DummyVecEnv."
        )
    if is_vecenv_wrapped(venv, VecKLPenalty) or any(inner.env_is_wrapped(KLPenalty)):
        raise InputError("This agent has its own KL penalty, kl_coef. with_kl is for stock agents.")
    sub_envs = [SubEnv(env, None if inner is venv else venv) for env in inner.envs]
    for name in SHARED:
        if len(values := {str(getattr(sub_env.text_env.text, name)) for sub_env in sub_envs}) > 1:
            raise InputError(f"One agent's environments need one {name}, not {sorted(values)}.")
    return sub_envs


def share_reward_state(rewards: Sequence[Reward]) -> None:
    """Among many processes, the main one calibrates and refits, and the others take its scales."""
    for reward in rewards if processes.count() > 1 else ():
        with processes.failing_together():
            if processes.is_main():
                reward.prepare()
        reward.load_state(processes.from_main(reward.state()))


def judged_steps(owners: Mapping[Episode, SubEnv]) -> Iterator[Step]:
    """Judge the episodes at once, then step through each in the environment that it came from."""
    for sub_env in dict.fromkeys(owners.values()):
        sub_env.wrapper.pay([episode for episode, owner in owners.items() if owner is sub_env])
    for episode, sub_env in owners.items():
        yield from sub_env.replay(episode)


def rewards_of(steps: Iterable[Step]) -> list[list[float]]:
    """For each episode, as the wrappers left them."""
    rewards: list[list[float]] = [[]]
    for step in steps:
        if not math.isfinite(step.reward):
            raise CollabError("A wrapper around the environment gave a reward that is not finite.")
        rewards[-1].append(step.reward)
        rewards += [[]] * step.done
    return rewards[:-1]
