"""Rows of tokens as a prefix tree: one sequence with no padding, and no prefix in it twice."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from collab_rlhf.models.speedups.attention import key_centre
from collab_rlhf.tokens import PAD

BLOCK = 96  # queries whose scores are held at once, on a CPU
MAX_KEYS_KEPT = 384  # with more, probabilities are computed again in the backward pass
# From this many tokens, plain bf16 products are two or three times as fast as a CPU's fused kernel.
MIN_PRODUCTS_LENGTH = 96

KeysAndValues = dict[int, tuple[Tensor, Tensor]]  # by layer, each [heads, tokens, width]


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def branches(rows: Sequence[np.ndarray]) -> Iterator[tuple[int, int]]:
    """Each row's index, in sorted order, and how many tokens it shares with the one before."""
    previous = rows[0][:0]
    for index in sorted(range(len(rows)), key=lambda index: rows[index].tolist()):
        yield index, common_length(previous, rows[index])
        previous = rows[index]


@dataclass
class Stem:
    """Tokens with which every row of several trees begins. They are read once for them all."""

    length: int
    read: KeysAndValues
    # Gradients gather here, and go back through the stem in one pass.
    layers: KeysAndValues = field(init=False)

    def __post_init__(self) -> None:
        self.layers = {
            index: tuple(t.detach().requires_grad_(t.requires_grad) for t in pair)  # type: ignore[misc]
            for index, pair in self.read.items()
        }

    def backward(self) -> None:
        pairs = [
            (output, leaf.grad)
            for index, outputs in self.read.items()
            for output, leaf in zip(outputs, self.layers[index], strict=True)
            if leaf.grad is not None
        ]
        if pairs:
            torch.autograd.backward([output for output, _ in pairs], [slope for _, slope in pairs])


class Block(NamedTuple):
    queries: slice
    keys: list[slice]  # all that its last query sees, in order


class PrefixTree:
    """`rows` and `columns` say where in the padded batch each of its tokens came from, and `places`
    where each token of that batch went. A stem's tokens are left out, and have no place.
    """

    def __init__(self, tokens: Tensor, stem: Stem | None = None) -> None:
        self.stem, self.known, batch = stem, stem.length if stem else 0, tokens.cpu().numpy()
        self.layers: KeysAndValues | None = None  # filled by a pass, if it is set to a dict
        filled = [np.flatnonzero(row != PAD) for row in batch]
        places, sources = np.zeros(batch.shape, np.int64), []
        # For each row, the index of each of its tokens among the keys, where a stem's come first.
        self.paths: list[np.ndarray] = []
        self.forks: list[int] = []
        path, size = np.arange(self.known), self.known
        for row, fork in branches([line[own] for line, own in zip(batch, filled, strict=True)]):
            fork = max(fork, self.known)
            own = np.arange(fork, len(filled[row]))
            path = np.concatenate([path[:fork], own - fork + size])
            places[row, filled[row]] = (path - self.known).clip(min=0)
            if len(own):
                sources.append([np.full(len(own), row), filled[row][own], own])
                self.paths.append(path)
                self.forks.append(fork)
            size += len(own)
        self.places = torch.from_numpy(places).to(tokens.device)
        gathered = torch.from_numpy(np.concatenate(sources, 1)).to(tokens.device)
        self.rows, self.columns, self.positions = gathered
        self.size, self.longest = size - self.known, max(map(len, self.paths))

    def packed(self, record: Tensor) -> Tensor:
        """[1, tokens, ...], from the padded [rows, columns, ...]."""
        return record[self.rows, self.columns][None]

    def attend(
        self,
        dtype: torch.dtype,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
    ) -> Tensor:
        query, key, value = query[0], key[0], value[0]
        if self.stem:
            earlier = self.stem.layers[layer]
            key, value = torch.cat([earlier[0], key], 1), torch.cat([earlier[1], value], 1)
        if self.layers is not None:
            self.layers[layer] = key, value
        if query.is_cpu and self.longest >= MIN_PRODUCTS_LENGTH:
            return _Blockwise.apply(query, key, value, self._blocks, scale, dtype)[None]
        return self._by_rows(query, key, value, scale, torch.float32 if query.is_cpu else dtype)

    @functools.cached_property
    def _blocks(self) -> list[Block]:
        blocks = []
        for path, fork in zip(self.paths, self.forks, strict=True):
            for part in np.array_split(range(fork, len(path)), -((fork - len(path)) // BLOCK)):
                seen = path[: part[-1] + 1]
                runs = np.split(seen, np.flatnonzero(np.diff(seen) != 1) + 1)
                queries = slice(int(path[part[0]]) - self.known, int(seen[-1]) + 1 - self.known)
                blocks.append(Block(queries, [slice(int(r[0]), int(r[-1]) + 1) for r in runs]))
        return blocks

    @functools.cached_property
    def _as_rows(self) -> tuple[Tensor, Tensor]:
        """The keys of each path, padded on the right, and where the tree's tokens are in those."""
        table = np.stack([np.pad(path, (0, self.longest - len(path))) for path in self.paths])
        own = [
            np.arange(fork, len(path)) + row * self.longest
            for row, (path, fork) in enumerate(zip(self.paths, self.forks, strict=True))
        ]
        device = self.rows.device
        return torch.from_numpy(table).to(device), torch.from_numpy(np.concatenate(own)).to(device)

    def _by_rows(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, dtype: torch.dtype
    ) -> Tensor:
        """One call of PyTorch's fused kernel. Padding comes last, so causality is the only mask."""
        table, own = self._as_rows
        query = functional.pad(query, (0, 0, self.known, 0)) if self.known else query
        rows = (
            t.transpose(0, 1).to(dtype).index_select(0, table.flatten())
            for t in (query, key, value)
        )
        query, key, value = (t.unflatten(0, table.shape).transpose(1, 2) for t in rows)
        with torch.autocast(query.device.type, enabled=False):
            output = functional.scaled_dot_product_attention(
                query, key, value, is_causal=True, scale=scale, enable_gqa=True
            )
        return output.transpose(1, 2).flatten(0, 1).index_select(0, own)[None]


@functools.cache
def _future(count: int, dtype: torch.dtype) -> Tensor:
    return torch.full((count, count), -torch.inf, dtype=dtype).triu(1)


def _operands(
    block: Block, query: Tensor, key: Tensor, value: Tensor, known: Tensor | None = None
) -> tuple[Tensor, ...]:
    """The block's queries, keys and values, and its attention probabilities."""
    queries = query[:, :, block.queries].flatten(1, 2)
    keys, values = (torch.cat([whole[:, run] for run in block.keys], 1) for whole in (key, value))
    if known is not None:
        return queries, keys, values, known
    scores, count = torch.bmm(queries, keys.mT), block.queries.stop - block.queries.start
    scores.view(-1, count, keys.shape[1])[..., -count:] += _future(count, scores.dtype)
    return queries, keys, values, scores.softmax(-1)


class _Blockwise(torch.autograd.Function):
    """Attention as plain products, in which no prefix is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        blocks: list[Block],
        scale: float,
        dtype: torch.dtype,
    ) -> Tensor:
        query = (query * scale).to(dtype).unflatten(0, (len(key), -1))  # by the head of its keys
        key, value = (key - key_centre(key)).to(dtype), value.to(dtype)
        output = query.new_empty(query.shape[2], *query.shape[:2], value.shape[-1])
        kept: list[Tensor | None] = []
        keeps = any(ctx.needs_input_grad)
        for block in blocks:
            *_, values, probs = _operands(block, query, key, value)
            kept.append(probs if keeps and probs.shape[2] <= MAX_KEYS_KEPT else None)
            own = torch.bmm(probs, values).unflatten(1, (query.shape[1], -1))
            output[block.queries] = own.permute(2, 0, 1, 3)
        ctx.save_for_backward(query, key, value, *kept)
        ctx.blocks, ctx.scale = blocks, scale
        return output.flatten(1, 2)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        slope = slope.transpose(0, 1).unflatten(0, query.shape[:2])
        by_query = torch.empty_like(query, dtype=torch.float32)
        by_key, by_value = (torch.zeros(t.mT.shape) for t in (key, value))
        for block, known in zip(ctx.blocks, kept, strict=True):
            queries, keys, values, probs = _operands(block, query, key, value, known)
            by_output = slope[:, :, block.queries].flatten(1, 2)
            by_probs = torch.bmm(by_output, values.mT)
            by_scores = torch._softmax_backward_data(by_probs, probs, -1, probs.dtype)
            own = torch.bmm(by_scores, keys)
            by_query[:, :, block.queries] = own.unflatten(1, (query.shape[1], -1))
            lengths = [run.stop - run.start for run in block.keys]
            # Transposing the narrow operand, and not the scores, spares a copy of them.
            for total, left, right in ((by_key, queries, by_scores), (by_value, by_output, probs)):
                parts = torch.bmm(left.mT, right).float().split(lengths, 2)
                for run, part in zip(block.keys, parts, strict=True):
                    total[..., run].add_(part)
        return by_query.flatten(0, 1).mul_(ctx.scale), by_key.mT, by_value.mT, None, None, None
