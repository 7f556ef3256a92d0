"""Decoding in which a group's rows read one copy of their prompt's keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from collab_rlhf.models.backbone import Backbone, positions_of
from collab_rlhf.models.speedups.attention import key_centre
from collab_rlhf.models.speedups.tree import KeysAndValues, PrefixTree
from collab_rlhf.sampling.graphs import Replayed
from collab_rlhf.tokens import PAD

# The cache grows by this many tokens at a time. In between, every shape stays the same, so a CPU's
# kernels and a GPU's graph are built once.
GROWTH = {"cpu": 16, "cuda": 256}
# A prompt's keys are kept apart where that spares reading this many of them a row.
MIN_SPARED = 24
READ_AT_ONCE = 64  # columns of a reply, whose scores are all held together


@dataclass(eq=False)
class Keys:
    """Keys and values, each [heads, rows, columns, width], and the columns that hold a token."""

    layers: KeysAndValues
    filled: Tensor

    def of_rows(self, rows: Tensor) -> "Keys":
        layers = self.layers.items()
        return Keys(
            {i: (k.index_select(1, rows), v.index_select(1, rows)) for i, (k, v) in layers},
            self.filled[rows],
        )


class Past(NamedTuple):
    """The tokens that a row has read: its group's prompt, if that is shared, and then its own."""

    length: int
    prompts: Keys | None
    group: int
    own: KeysAndValues
    centres: dict[int, Tensor]  # by layer, what has been taken off every key


def past_lengths(pasts: Sequence[Past], rows: int) -> list[int]:
    return [past.length for past in pasts] or [0] * rows


class SharedDecoding:
    """A `Decoding` with a cache of its own, whose steps never wait for the host."""

    hidden: Tensor
    trunk: Tensor | None
    can_drop_rows = True

    @torch.no_grad()
    def __init__(
        self,
        backbone: Backbone,
        context: Tensor,
        room: int,
        *,
        graphs: bool = False,
        pasts: Sequence[Past] = (),
    ) -> None:
        self.backbone, self.dtype, self.room = backbone, backbone.compute.dtype, room
        self._step = Replayed(self._read_one, graphs)
        self.prompts: Keys | None = None
        self.groups = context.new_tensor([past.group for past in pasts])
        self.centres: dict[int, Tensor] = pasts[0].centres if pasts else {}
        if pasts:
            self._resume(context, pasts)
        else:
            self._read_prompts(context)

    def _read_prompts(self, context: Tensor) -> None:
        known: dict[tuple[int, ...], int] = {}  # in order, so that whole groups need no seating
        rows = map(tuple, context.tolist())
        self.groups = context.new_tensor([known.setdefault(row, len(known)) for row in rows])
        distinct = context.new_tensor(list(known))
        tree = PrefixTree(distinct)
        tree.layers = {}
        states, trunk = self.backbone.read_tree(tree, distinct, tree.places[:, -1])
        places = tree.places[self.groups]
        self.hidden = states[places[:, -1]].float()
        self.trunk = None if trunk is None else trunk[0, places]
        self.position = (context != PAD).sum(1, keepdim=True)
        shares = (1 - len(distinct) / len(context)) * context.shape[1] >= MIN_SPARED
        places, layers = tree.places if shares else places, {}

        def gathered(packed: Tensor) -> Tensor:
            rows = packed.to(self.dtype).index_select(1, places.flatten())
            return rows.unflatten(1, places.shape)

        while tree.layers:
            index, (keys, values) = tree.layers.popitem()
            self.centres[index] = centre = key_centre(keys)
            layers[index] = gathered(keys - centre), gathered(values)
        if shares:
            self.prompts = Keys(layers, distinct != PAD)
            empty = {i: (k[:, :, :0], v[:, :, :0]) for i, (k, v) in layers.items()}
            self._begin(Keys(empty, self.prompts.filled[:, :0]).of_rows(self.groups))
        else:
            self._begin(Keys(layers, context != PAD))

    def _resume(self, context: Tensor, pasts: Sequence[Past]) -> None:
        def stacked(index: int, side: int) -> Tensor:
            rows = [past.own[index][side].transpose(0, 1) for past in pasts]
            return pad_sequence(rows, batch_first=True).permute(2, 0, 1, 3).contiguous()

        self.prompts, real = pasts[0].prompts, context != PAD
        self.position = context.new_tensor([[past.length] for past in pasts])
        lengths = context.new_tensor([[next(iter(p.own.values()))[0].shape[1]] for p in pasts])
        filled = torch.arange(int(lengths.max()), device=context.device) < lengths
        self._begin(Keys({i: (stacked(i, 0), stacked(i, 1)) for i in pasts[0].own}, filled))
        self._grow(context.shape[1])
        trunks = []
        for tokens, own in zip(*(t.split(READ_AT_ONCE, 1) for t in (context, real)), strict=True):
            self.backbone.shortcuts.real = None if own.all() else own
            self._read(self.backbone.filled(tokens), own)
            trunks.append(self.trunk)
        self.used += context.shape[1]
        self.trunk = None if self.trunk is None else torch.cat(trunks, 1)  # type: ignore[arg-type]

    def _begin(self, own: Keys) -> None:
        self.own, self.used = own, own.filled.shape[1]
        self.cursor = self.position.new_tensor(self.used)  # the same, on the device
        self._seat_rows()

    def _seat_rows(self) -> None:
        """A group's queries meet its prompt in one product, which has a seat for each of them."""
        if self.prompts is None:
            return
        present, groups, counts = self.groups.unique(return_inverse=True, return_counts=True)
        everyone = len(present) == len(self.prompts.filled)
        self.shared = self.prompts if everyone else self.prompts.of_rows(present)
        rows, width = torch.arange(len(groups), device=groups.device), int(counts.max())
        earlier = torch.nn.functional.one_hot(groups).cumsum(0)[rows, groups] - 1
        self.seats = groups * width + earlier
        self.sitters = rows.new_zeros(len(present) * width).index_copy_(0, self.seats, rows)
        self.shared_filled = self.shared.filled[groups]
        self.in_order = torch.equal(self.sitters, rows)

    def _grow(self, count: int) -> None:
        step = GROWTH[self.cursor.device.type]
        if (lack := self.used + count - self.own.filled.shape[1]) > 0:
            more, layers = lack + min(step - 1, max(0, self.room - 1)), self.own.layers
            for index, (keys, values) in layers.items():
                layers[index] = pad(keys, (0, 0, 0, more)), pad(values, (0, 0, 0, more))
            self.own.filled = pad(self.own.filled, (0, more))
            self._step.forget()

    def _read(self, tokens: Tensor, real: Tensor) -> None:
        """Changes its state in place, as a graph needs."""
        filled, count = self.own.filled, tokens.shape[1]
        columns = torch.arange(filled.shape[1], device=tokens.device)
        self.columns = self.cursor + columns[:count]
        filled.index_copy_(1, self.columns, real)
        sees = filled[:, None] & (columns <= self.columns[:, None])
        if self.prompts:
            sees = torch.cat([self.shared_filled[:, None].expand(-1, count, -1), sees], 2)
        self.bias = (~sees[:, None]).to(self.dtype) * (torch.finfo(self.dtype).min / 2)
        self.backbone.shortcuts.wanted = 1
        positions = self.position + positions_of(real)
        states, self.trunk = self.backbone.read(tokens, positions, self._attend)
        self.hidden = states[:, -1].float()
        self.cursor += count
        self.position += real.sum(1, keepdim=True)

    def _read_one(self, tokens: Tensor) -> None:
        self._read(tokens[:, None], torch.ones_like(tokens[:, None], dtype=torch.bool))

    def _attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        keys, values = self.own.layers[layer]
        keys.index_copy_(
            2, self.columns, (key - self.centres[layer]).transpose(0, 1).to(self.dtype)
        )
        values.index_copy_(2, self.columns, value.transpose(0, 1).to(self.dtype))
        (heads, rows, length, width), count = keys.shape, query.shape[2]
        # The queries that read one head's keys are the rows of one product.
        query = (query * scale).to(self.dtype).reshape(rows, heads, -1, width)
        query = query.transpose(0, 1).reshape(heads * rows, -1, width)
        scores = query.bmm(keys.flatten(0, 1).mT)
        if self.prompts:
            shared_keys, shared_values = self.shared.layers[layer]
            scores = torch.cat([self._by_group(query, shared_keys.mT), scores], 2)
        scores.view(heads, rows, -1, count, scores.shape[2]).add_(self.bias)
        probs = scores.softmax(-1, self.dtype)
        output = probs[:, :, -length:].contiguous().bmm(values.flatten(0, 1))
        if self.prompts:
            output += self._by_group(probs[:, :, :-length], shared_values)
        output = output.view(heads, rows, -1, count, output.shape[2])
        return output.permute(1, 3, 0, 2, 4).flatten(2, 3)

    def _by_group(self, left: Tensor, right: Tensor) -> Tensor:
        """[heads × rows, queries, n] times [heads, groups, n, m]."""
        (heads, groups, inner, outer), queries = right.shape, left.shape[1]
        if not self.in_order:
            left = left.unflatten(0, (heads, -1)).index_select(1, self.sitters)
        product = left.contiguous().view(heads * groups, -1, inner).bmm(right.flatten(0, 1))
        if not self.in_order:
            product = product.view(heads, -1, queries, outer).index_select(1, self.seats)
        return product.view(-1, queries, outer)

    @torch.no_grad()
    def step(self, tokens: Tensor) -> None:
        self._grow(1)
        self._step(tokens)
        self.used, self.room = self.used + 1, self.room - 1

    def past(self, row: int, length: int) -> Past:
        """Of the row's first `length` tokens, which take in the whole of a shared prompt."""
        shared = int(self.shared_filled[row].sum()) if self.prompts else 0
        columns = self.own.filled[row].nonzero()[: length - shared, 0]
        own = {i: (k[:, row, columns], v[:, row, columns]) for i, (k, v) in self.own.layers.items()}
        return Past(length, self.prompts, int(self.groups[row]), own, self.centres)

    def keep(self, rows: Tensor) -> None:
        layers = self.own.layers
        for index, (keys, values) in layers.items():  # in turn, so the cache is never held twice
            layers[index] = keys.index_select(1, rows), values.index_select(1, rows)
        self.own.filled, self.groups = self.own.filled[rows], self.groups[rows]
        self.position, self.hidden = self.position[rows], self.hidden[rows]
        self.trunk = None if self.trunk is None else self.trunk[rows]
        self._seat_rows()
        self._step.forget()
