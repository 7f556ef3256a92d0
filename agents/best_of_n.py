"""Best-of-N sampling: what a reward is worth with no training at all."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from torch import Tensor

from collab_rlhf.agents.base import TextAgent
from collab_rlhf.agents.batch import Batch
from collab_rlhf.agents.monitoring.budget import ENDLESS, EPISODES
from collab_rlhf.agents.settings import BestOfSettings
from collab_rlhf.agents.wrappers.replay import judged_steps, rewards_of
from collab_rlhf.data.chats import Messages
from collab_rlhf.episode import Episode, Prompt
from collab_rlhf.errors import CollabError, InputError
from collab_rlhf.sampling.sampler import Sampler


class BestOfN(TextAgent):
    """Writes `group_size` responses to a prompt, and keeps the one that the environment pays most.

    `learn` only evaluates, at its first step and its last, which draws a level line.
    """

    settings_class = BestOfSettings

    def targets(self, batch: Batch) -> dict[str, Tensor]:
        raise CollabError("BestOfN is never trained.")

    def _train_to_the_end(self, callback: BaseCallback, log_interval: int) -> None:
        callback.on_rollout_start()
        is_endless = self._total_timesteps > ENDLESS // 2
        self.num_timesteps = (
            EPISODES * self.policy.text.max_new_tokens if is_endless else self._total_timesteps
        )

    def respond(
        self, prompts: list[Prompt], generator: torch.Generator
    ) -> tuple[list[Episode], list[float]]:
        """The KL is the known bound on it, log N − (N − 1) / N."""
        if self.env is None:
            raise InputError("BestOfN needs an environment, whose reward makes the choice.")
        sub_env, n, kept = self.sub_envs()[0], self.group_size, []
        for start in range(0, len(prompts), size := self.n_episodes // n):
            sampler = Sampler(self.policy.snapshot(), self.policy.text.sampling(), generator)
            tries = [prompt for prompt in prompts[start : start + size] for _ in range(n)]
            episodes = sub_env.text_env.play(tries, sampler)
            totals = list(map(sum, rewards_of(judged_steps(dict.fromkeys(episodes, sub_env)))))
            best = np.reshape(totals, (-1, n)).argmax(1) + np.arange(0, len(episodes), n)
            kept += [episodes[row] for row in best]
        return kept, [math.log(n) - (n - 1) / n] * len(kept)

    def best(self, prompts: Sequence[str | Messages]) -> list[str]:
        """The best response to each prompt."""
        if isinstance(prompts, str):
            raise InputError("best() takes a list of prompts.")
        generator = torch.Generator(self.device).manual_seed(int(torch.randint(2**62, ())))
        episodes, _ = self.respond(list(map(Prompt, prompts)), generator)
        return [episode.messages[-1]["content"] for episode in episodes]
