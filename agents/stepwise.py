"""Hidden states for observations as SB3 hands them over: one step at a time, or shuffled."""

import torch
from torch import Tensor

from collab_rlhf.envs.spaces import TextSpec
from collab_rlhf.models.backbone import Backbone
from collab_rlhf.sampling.decoding import Decoding, start_decoding
from collab_rlhf.sampling.shared import SharedDecoding
from collab_rlhf.tokens import PAD, longest


def steps_taken(observations: Tensor, text: TextSpec) -> Tensor:
    return (observations[:, text.max_prompt_tokens :] != PAD).sum(1)


def shared_hidden(backbone: Backbone, observations: Tensor, text: TextSpec) -> Tensor:
    """The state after each observation. Those from one episode share a forward pass."""
    # Padding sorts first, so an observation comes just before those that continue it.
    rows, row_of = observations.unique(dim=0, return_inverse=True)
    start = text.max_prompt_tokens
    same = rows[:-1] == rows[1:]
    continued = same[:, :start].all(1) & (same | (rows[:-1] == PAD))[:, start:].all(1)
    is_longest = torch.cat([~continued, continued.new_ones(1)])
    episode_of = is_longest.cumsum(0) - is_longest.long()
    prompts, responses = rows[is_longest, :start], rows[is_longest, start:]
    responses = torch.nn.functional.pad(responses[:, : longest(responses)], (0, 1), value=PAD)
    return backbone.hidden(prompts, responses)[episode_of[row_of], steps_taken(observations, text)]


class Follower:
    """Keeps a key and value cache for as long as each observation continues the one before."""

    def __init__(self, backbone: Backbone, text: TextSpec) -> None:
        self.backbone, self.text = backbone, text
        self._decoding: Decoding | SharedDecoding | None = None
        self._seen = torch.empty(0)

    @torch.no_grad()
    def hidden(self, observations: Tensor) -> Tensor:
        steps = steps_taken(observations, self.text)
        if self._decoding is not None and observations.shape == self._seen.shape:
            if torch.equal(observations, self._seen):
                return self._decoding.hidden
            last = (self.text.max_prompt_tokens + steps - 1)[:, None]
            if steps.all() and torch.equal(observations.scatter(1, last, PAD), self._seen):
                self._decoding.step(observations.gather(1, last)[:, 0])
                self._seen = observations.clone()
                return self._decoding.hidden
        if self.backbone.encoder is not None and steps.any():
            return shared_hidden(self.backbone, observations, self.text)
        padding_first = (observations != PAD).to(torch.uint8).argsort(dim=1, stable=True)
        context = observations.gather(1, padding_first)[:, -longest(observations) :]
        self._decoding = start_decoding(self.backbone, context, self.text.max_new_tokens)
        self._seen = observations.clone()
        return self._decoding.hidden
