"""Episodes as tensors, and the micro-batches in which they go through a model."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from collab_rlhf.episode import Episode
from collab_rlhf.models.backbone import Backbone
from collab_rlhf.models.head import Sampling, Support
from collab_rlhf.models.speedups.tree import Stem
from collab_rlhf.sampling.generation import token_log_probs
from collab_rlhf.sampling.sampler import Sampler
from collab_rlhf.tokens import PAD, longest, padded


def _joined(turns: list[Tensor]) -> Tensor:
    return torch.cat(turns) if turns[1:] else turns[0]  # which is then not copied


@dataclass
class Batch:
    """From `actions` on, a tensor has a column for each token that the policy wrote, and no other.

    So no loss, KL or advantage can fall on a reply, and GAE steps over one.
    """

    episodes: Sequence[Episode]
    prompts: Tensor  # padded on the left
    tokens: Tensor  # all that follow the prompt
    actions: Tensor
    positions: Tensor  # in `tokens`
    turns: Tensor  # the number of each one's turn, from 0
    log_probs: Tensor  # the sampler's
    rewards: Tensor  # the environment's, with no KL
    support: Support | None = None
    hidden: Tensor | None = None  # these two are the sampler's, and only save time
    trunk: Tensor | None = None
    targets: dict[str, Tensor] = field(default_factory=dict)  # advantages, and a critic's returns
    read_reference: Callable[["Batch"], Tensor] = field(init=False)

    @classmethod
    def of(
        cls,
        episodes: Sequence[Episode],
        sampler: Sampler,
        rewards: Sequence[Sequence[float]] | None = None,
    ) -> Self:
        """`rewards` are as a user's wrappers left them. One may have ended an episode sooner."""
        device, rewards = sampler.backbone.compute.device, rewards or [e.rewards for e in episodes]

        def table(rows: Sequence[Any], **options: Any) -> Tensor:
            played = [torch.as_tensor(row[: len(r)]) for row, r in zip(rows, rewards, strict=True)]
            return pad_sequence(played, batch_first=True, **options).to(device)

        turns = [
            np.searchsorted(e.turn_starts, range(len(e.actions)), "right") - 1 for e in episodes
        ]
        batch = cls(
            episodes,
            padded([episode.prompt.ids for episode in episodes], left=True).to(device),
            padded([episode.tokens for episode in episodes]).to(device),
            table([episode.actions for episode in episodes], padding_value=PAD),
            table([episode.positions for episode in episodes]),
            table(turns),
            table([episode.log_probs for episode in episodes]),
            table(rewards),
        )
        own = [sampler.records.pop(episode, {}) for episode in episodes]
        kept = {name: [_joined(each[name]) for each in own] for name in own[0]}
        if "ids" in kept:
            batch.support = Support(table(kept["ids"]), table(kept["offsets"]))
        batch.hidden = table(kept["hidden"]) if "hidden" in kept else None
        if trunks := kept.get("trunk"):
            gaps = ((batch.prompts == PAD).sum(1) * (sampler.backbone.encoder is None)).tolist()
            ends = [gap + len(trunk) for gap, trunk in zip(gaps, trunks, strict=True)]
            batch.trunk = trunks[0].new_zeros(len(trunks), max(ends), *trunks[0].shape[1:])
            for row, trunk in enumerate(trunks):
                batch.trunk[row, gaps[row] : ends[row]] = trunk
        return batch

    @functools.cached_property
    def mask(self) -> Tensor:
        return self.actions != PAD

    @functools.cached_property
    def reference_draws(self) -> Tensor:
        """Its log-probabilities, with a last axis of draws. With no KL penalty, nothing asks."""
        return self.read_reference(self)

    @property
    def reference_log_probs(self) -> Tensor:
        return self.reference_draws[..., 0]

    @property
    def log_ratios(self) -> Tensor:
        """log policy − log reference. An episode's sum estimates its KL."""
        return (self.log_probs - self.reference_log_probs) * self.mask


@dataclass
class MicroBatch:
    """Some rows of a batch, with their shared padding cut off."""

    batch: Batch
    rows: Tensor
    stem: Stem | None = None

    def __post_init__(self) -> None:
        self.length = longest(self.batch.actions[self.rows])
        self.actions = self.of(self.batch.actions)

    def of(self, record: Tensor) -> Tensor:
        return record[self.rows, : self.length]

    @property
    def support(self) -> Support | None:
        return self.batch.support and Support(*map(self.of, self.batch.support))

    def hidden(self, backbone: Backbone) -> Tensor:
        """The state from which each action is chosen."""
        batch, positions = self.batch, self.of(self.batch.positions)
        trunk = None if batch.trunk is None else batch.trunk[self.rows]
        tokens = batch.tokens[self.rows, : int(positions.max()) + 1]
        states = backbone.hidden(batch.prompts[self.rows], tokens, trunk, self.stem)
        return states.take_along_dim(positions[..., None], 1)

    def log_probs(self, backbone: Backbone, hidden: Tensor, sampling: Sampling) -> Tensor:
        return token_log_probs(backbone, hidden, self.actions, sampling, self.support)
