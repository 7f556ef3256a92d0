"""Getting rewards for a generated batch from the environment, through every wrapper on it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, is_vecenv_wrapped
from torch import Tensor

from collab_rlhf import processes
from collab_rlhf.agents.stock import KLPenalty, VecKLPenalty
from collab_rlhf.envs import RewardWrapper
from collab_rlhf.envs.codec import Opening
from collab_rlhf.errors import CollabError, InputError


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


def share_reward_state(lanes: Sequence[Lane]) -> None:
    """Among many processes, the main one calibrates and refits, and the others take its scales."""
    for reward in [lane.wrapper.scorer for lane in lanes] if processes.count() > 1 else ():
        if processes.is_main():
            reward.prepare()
        reward.load_state(processes.from_main(reward.state()))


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


def tabulated(steps: Sequence[Step], like: Tensor) -> tuple[Tensor, Tensor, list[dict[str, Any]]]:
    """The rewards and the mask of the steps taken, shaped `like` the responses; the last infos."""
    rewards, played = np.zeros(like.shape, dtype=np.float32), np.zeros(like.shape, dtype=bool)
    episodes, indices, paid, _, infos = zip(*steps, strict=True)
    rewards[episodes, indices], played[episodes, indices] = paid, True
    if not np.isfinite(rewards).all():
        raise CollabError("A wrapper around the environment gave a reward that is not finite.")
    endings = list(dict(zip(episodes, infos, strict=True)).values())
    return (
        torch.from_numpy(rewards).to(like.device),
        torch.from_numpy(played).to(like.device),
        endings,
    )
