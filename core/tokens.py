"""Batches of token ids. Prompts are padded on the left and responses on the right, with `PAD`."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

PAD = -1


def padded(rows: Sequence[Sequence[int]], *, left: bool = False) -> Tensor:
    batch = np.full((len(rows), max(map(len, rows))), PAD, dtype=np.int64)
    for line, row in zip(batch, rows, strict=True):
        start = len(line) - len(row) if left else 0
        line[start : start + len(row)] = row
    return torch.from_numpy(batch)


def unpadded(batch: Tensor) -> list[list[int]]:
    return [[token for token in row if token != PAD] for row in batch.tolist()]


def longest(batch: Tensor) -> int:
    """The length of the longest row, padding aside."""
    return int((batch != PAD).sum(1).max())


def similar_lengths(lengths: Sequence[int], max_tokens: int, slack: float) -> Iterator[list[int]]:
    """Batches of indices, each of at most `max_tokens` once padded.

    A batch's longest row is at most `1 + slack` times its shortest, so slack 0 needs no padding.
    """
    batch: list[int] = []
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    for length, indices in groupby(order, key=lengths.__getitem__):
        for index in indices:
            full = (len(batch) + 1) * length > max_tokens
            if batch and (full or length > lengths[batch[0]] * (1 + slack)):
                yield batch
                batch = []
            batch.append(index)
    if batch:
        yield batch
