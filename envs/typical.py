"""The base model's own responses, from which a reward takes its scale."""

from dataclasses import dataclass

import numpy as np
import torch

from collab_rlhf.data import files
from collab_rlhf.envs.text_env import TextEnv
from collab_rlhf.episode import Episode, Prompt
from collab_rlhf.models import loading
from collab_rlhf.models.verification import load_backbone
from collab_rlhf.rewards.judge import Sample
from collab_rlhf.sampling.sampler import Sampler

COUNT = 256
BATCH = 64
SEED = 0  # never the run's seed: a text gets one reward in every run


@dataclass(frozen=True, eq=False)
class TypicalResponses:
    """Sampled on first use, then read from the cache on disk."""

    env: TextEnv
    device: str

    def __call__(self) -> list[Sample]:
        env, random = self.env, np.random.default_rng(SEED)
        prompts = [env.draw(random) for _ in range(COUNT)]
        if env.text.max_turns > 1 or env.make_turn_env:  # its replies may differ another time
            return list(map(env.codec.sample, self._played(prompts)))
        episodes = [episode for prompt in prompts for episode in env.start(prompt)]
        key = [env.text, env.in_4bit, [episode.prompt.ids for episode in episodes]]
        kept = files.cached(
            "typical-tokens", key, lambda: [e.actions for e in self._played(prompts)]
        )
        for episode, tokens in zip(episodes, kept, strict=True):
            episode.write(tokens)
        env.advance(episodes)
        return list(map(env.codec.sample, episodes))

    def _played(self, prompts: list[Prompt]) -> list[Episode]:
        model, sampling = self.env.text.model, self.env.text.sampling()
        compute = loading.compute_for(model, self.device, "auto")
        backbone = load_backbone(model, compute, in_4bit=self.env.in_4bit)
        generator = torch.Generator(backbone.compute.device).manual_seed(SEED)
        batches = (prompts[start : start + BATCH] for start in range(0, COUNT, BATCH))
        played = (self.env.play(own, Sampler(backbone, sampling, generator)) for own in batches)
        return [episode for batch in played for episode in batch]
