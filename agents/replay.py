"""Getting rewards for a generated batch from the environment, through every wrapper on it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, is_vecenv_wrapped

from collab_rlhf.agents.stock import KLPenalty, VecKLPenalty
from collab_rlhf.envs import RewardWrapper
from collab_rlhf.envs.codec import Opening
from collab_rlhf.errors import InputError


class Step(NamedTuple):
    episode: int
    index: int  # type: ignore[assignment]
    reward: float
    done: bool
    info: dict[str, Any]


def reward_wrapper(env: gym.Env) -> RewardWrapper:
    found = unwrap_wrapper(env, RewardWrapper)
    if not isinstance(found, RewardWrapper):
        raise InputError("This agent trains in gym.make('CollabRLHF-v0'), wrapped or not.")
    return found


class Lane:
    """One of an agent's environments, driven alone so that episodes can differ in length."""

    def __init__(self, env: gym.Env, outer: VecEnv | None) -> None:
        self.env, self.outer = env, outer
        self.wrapper = reward_wrapper(env)

    def start(self, opening: Opening) -> Callable[[int], tuple[float, bool, dict[str, Any]]]:
        if (outer := self.outer) is None:
            self.env.reset(options={"prompt": opening})
            return self._step
        outer.unwrapped.set_options([{"prompt": opening}])
        outer.reset()

        def step(token: int) -> tuple[float, bool, dict[str, Any]]:
            _, rewards, dones, infos = outer.step(np.array([token]))
            return float(rewards[0]), bool(dones[0]), infos[0]

        return step

    def _step(self, token: int) -> tuple[float, bool, dict[str, Any]]:
        _, reward, terminated, truncated, info = self.env.step(token)
        return float(reward), terminated or truncated, info


def lanes_of(venv: VecEnv) -> list[Lane]:
    inner = venv.unwrapped
    if not isinstance(inner, DummyVecEnv) or (inner is not venv and venv.num_envs > 1):
        raise InputError(
            "This agent makes its own batches, of n_episodes responses. Give it one environment "
            "or a plain DummyVecEnv; a VecEnv wrapper needs n_envs=1."
        )
    if is_vecenv_wrapped(venv, VecKLPenalty) or any(inner.env_is_wrapped(KLPenalty)):
        raise InputError("This agent has its own KL penalty, kl_coef. with_kl is for stock agents.")
    return [Lane(env, None if inner is venv else venv) for env in inner.envs]


def replay(
    lanes: Sequence[Lane],
    openings: Sequence[Opening],
    responses: Sequence[Sequence[int]],
    group_size: int,
) -> Iterator[Step]:
    """Judge the batch at once, then step through it. The lanes take its groups in turn."""
    lane_of = [lanes[episode // group_size % len(lanes)] for episode in range(len(openings))]
    for lane in lanes:
        own = [episode for episode, owner in enumerate(lane_of) if owner is lane]
        lane.wrapper.score_ahead([openings[i] for i in own], [responses[i] for i in own])
    for episode, (opening, response) in enumerate(zip(openings, responses, strict=True)):
        take = lane_of[episode].start(opening)
        for index, token in enumerate(response):
            step = Step(episode, index, *take(token))
            yield step
            if step.done:  # early, if a wrapper such as TimeLimit says so
                break
