"""Dividing a batch into forward passes that fit in memory, and that read each prompt once."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from collab_rlhf.agents.batch import Batch, MicroBatch
from collab_rlhf.models.backbone import Backbone
from collab_rlhf.models.speedups.kinds import Speedup
from collab_rlhf.models.speedups.tree import Stem, common_length
from collab_rlhf.tokens import PAD, similar_lengths, unpadded

# More tokens than this in a pass would gain little speed.
MAX_TOKENS = {"cpu": 1024, "cuda": 16384}
SLACK = {"cpu": 0.3, "cuda": 4.0}  # how unequal padded rows may be
MIN_SPARED = {"cpu": 96, "cuda": 2048}  # tokens, which cost as much as a stem's own pass


@dataclass
class MicroBatcher:
    """A pass has at most `max_rows` rows, and more than one only within `max_tokens`."""

    backbone: Backbone
    max_rows: int | None = None
    max_tokens: int | None = None
    stems: bool = True  # whether a prefix that several passes share may have a pass of its own

    def split(self, batch: Batch, rows: Tensor | None = None) -> Iterator[MicroBatch]:
        """`rows`, or all. Finish each backward pass before asking for the next micro-batch."""
        device = batch.actions.device
        indices = list(range(len(batch.actions))) if rows is None else rows.tolist()
        self._batch, self._budget = batch, self.max_tokens or MAX_TOKENS[device.type]
        self._prompts = list(map(np.array, unpadded(batch.prompts)))
        self._lengths = (batch.tokens != PAD).sum(1).tolist()
        if indices and Speedup.SHARING in self.backbone.speedups:
            yield from self._sharing(sorted(indices, key=self._prompt_key), None)
            return
        lengths = [len(self._prompts[row]) + self._lengths[row] for row in indices]
        for similar in similar_lengths(lengths, self._budget, SLACK[device.type]):
            own = torch.tensor([indices[index] for index in similar], device=device)
            for part in own.split(self.max_rows or len(own)):
                yield MicroBatch(batch, part)

    def _prompt_key(self, row: int) -> bytes:
        """Sorted by this, prompts that begin alike are neighbours."""
        return self._prompts[row].tobytes()

    def _passes(self, rows: list[int], stem: Stem | None) -> int:
        """The fewest in which these rows could be read."""
        prompts = [self._prompts[row] for row in rows]
        shared = sum(map(common_length, prompts, prompts[1:])) + (stem.length if stem else 0)
        size = sum(map(len, prompts)) - shared + sum(self._lengths[row] for row in rows)
        passes = max(size / self._budget, len(rows) / (self.max_rows or len(rows)))
        return min(math.ceil(passes), len(rows))

    def _sharing(self, rows: list[int], stem: Stem | None) -> Iterator[MicroBatch]:
        """Whole groups where they fit, under a stem of what all these prompts begin with."""
        batch = self._batch
        if self._passes(rows, stem) == 1:
            yield MicroBatch(batch, batch.actions.new_tensor(rows), stem)
            return
        own_stem = self._stem(rows, stem)
        groups = [list(group) for _, group in groupby(rows, self._prompt_key)]
        waiting: list[int] = []
        for part in groups if groups[1:] else [[row] for row in rows]:
            if waiting and self._passes(waiting + part, own_stem or stem) > 1:
                yield from self._sharing(waiting, own_stem or stem)
                waiting = []
            waiting += part
        yield from self._sharing(waiting, own_stem or stem)
        if own_stem:
            own_stem.backward()

    def _stem(self, rows: list[int], parent: Stem | None) -> Stem | None:
        """It stops short of each prompt's last token, whose state chooses the first action."""
        batch, first, last = self._batch, self._prompts[rows[0]], self._prompts[rows[-1]]
        length = min(common_length(first, last), *(len(self._prompts[row]) - 1 for row in rows))
        gain = length - (parent.length if parent else 0)
        spared = gain * (self._passes(rows, parent) - 1)
        if not self.stems or spared < MIN_SPARED[batch.prompts.device.type]:
            return None
        start = batch.prompts.shape[1] - len(first)
        own = slice(rows[0], rows[0] + 1), slice(start, start + length)
        trunk = None if batch.trunk is None else batch.trunk[own]
        return self.backbone.read_stem(batch.prompts[own], trunk, parent)


@torch.no_grad()
def sampled_hidden(batch: Batch, backbone: Backbone) -> Tensor:
    """The states from which `backbone` chose the actions."""
    if batch.hidden is None:
        parts = [(micro, micro.hidden(backbone)) for micro in MicroBatcher(backbone).split(batch)]
        batch.hidden = parts[0][1].new_zeros(*batch.actions.shape, parts[0][1].shape[-1])
        for micro, states in parts:
            batch.hidden[micro.rows, : micro.length] = states
    return batch.hidden
