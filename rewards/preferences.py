"""Preference pairs: read in the layouts that people keep them in, and split by prompt."""

import logging
import os.path
import re
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from collab_rlhf.errors import InputError
from collab_rlhf.rewards.judge import Sample, is_chat
from collab_rlhf.tables import PROMPT_COLUMNS, Row, Source, Table, read_table
from collab_rlhf.text import from_cell

ASSISTANT_TURN = "\n\nAssistant:"
LABEL_COLUMNS = ("response_a", "response_b", "preferred")  # a file of disputes, once labelled
NO_PREFERENCE = ("", "tie", "none", "neither", "both", "skip")

log = logging.getLogger(__name__)


class Pair(NamedTuple):
    chosen: Sample
    rejected: Sample

    @property
    def topic(self) -> str:
        """The prompt or, for a conversation, its first request, which all its later turns share."""
        requests = (
            turn["content"] for turn in self.chosen.messages or () if turn["role"] == "user"
        )
        return next(requests, self.chosen.prompt.partition(ASSISTANT_TURN)[0]).strip()


def _shared_start(chosen: Any, rejected: Any) -> tuple[Any, Any, Any]:
    """The prompt of two whole transcripts, and the rest of each."""
    if isinstance(chosen, str) and isinstance(rejected, str):
        shared = os.path.commonprefix([chosen, rejected])
        if ASSISTANT_TURN in shared:
            end = shared.rindex(ASSISTANT_TURN) + len(ASSISTANT_TURN)
        else:
            end = max((gap.start() for gap in re.finditer(r"\s+", shared)), default=0)
    elif is_chat(chosen) and is_chat(rejected):
        same = [ours == theirs for ours, theirs in zip(chosen[:-1], rejected[:-1], strict=False)]
        end = [*same, False].index(False)
    else:
        raise InputError("chosen and rejected must both be text, or both lists of messages.")
    return chosen[:end], chosen[end:], rejected[end:]


def _pair(prompt: Any, chosen: Any, rejected: Any, columns: Row) -> Pair:
    # Some sets have a prompt column and whole conversations too.
    whole = is_chat(chosen) and len(chosen) > 1 and chosen[0]["role"] != "assistant"
    if prompt is None or whole:
        prompt, chosen, rejected = _shared_start(chosen, rejected)
    return Pair(*(Sample.of(prompt, side, columns=columns) for side in (chosen, rejected)))


def _labelled(row: Row, prompt: str | None, columns: Sequence[str]) -> tuple[Any, Any, Any] | None:
    cells = [row.get(prompt or ""), *(row.get(column) or "" for column in columns)]
    text, first, second, label = (from_cell(c) if isinstance(c, str) else c for c in cells)
    if (label := str(label).strip().lower()) in NO_PREFERENCE:
        return None
    if label not in ("a", "b"):
        raise InputError(f"preferred must be a, b, tie or empty, not {label!r:.40}.")
    return (text, first, second) if label == "a" else (text, second, first)


def _side_columns(table: Table) -> list[str]:
    if table.find(["preferred"]) and table.find(["response_a"]):
        return [table.require([name]) for name in LABEL_COLUMNS]
    return [table.require(["chosen"]), table.require(["rejected"])]


def read_pairs(source: Source, encoding: str = "utf-8", column: str | None = None) -> list[Pair]:
    """Rows of prompt, chosen and rejected; transcripts; message lists; or labelled disputes."""
    table = read_table(source, ["chosen", "preferred"], encoding)
    sides, prompt = _side_columns(table), table.find(PROMPT_COLUMNS, column, "--prompt-column")
    pairs = []
    for number, row in enumerate(table.rows, 1):
        rest = {key: value for key, value in row.items() if key not in (prompt, *sides)}
        try:
            if len(sides) == len(LABEL_COLUMNS):
                texts = _labelled(row, prompt, sides)
            else:
                texts = (row.get(prompt or ""), row.get(sides[0]), row.get(sides[1]))
            if texts and texts[1] != texts[2]:
                pairs.append(_pair(*texts, rest))
        except InputError as error:
            raise InputError(f"{table.name}, row {number}: {error}") from None
    if not pairs:
        raise InputError(f"{table.name} has no row that prefers one response to another.")
    if skipped := len(table.rows) - len(pairs):
        log.warning(
            "%s: skipped %d rows with no preference or equal responses.", table.name, skipped
        )
    return pairs


def folds_of(pairs: Sequence[Pair], count: int, seed: int) -> np.ndarray:
    """A fold for each pair. A prompt's pairs share one, whatever the order of the rows."""
    topics = sorted({pair.topic for pair in pairs}, key=lambda t: (zlib.crc32(t.encode()), t))
    if len(topics) < count:
        raise InputError(
            f"Holding prompts out needs {count} distinct ones; there are {len(topics)}."
        )
    order = np.random.default_rng(seed).permutation(len(topics))
    fold_of = dict(zip(topics, order % count, strict=True))
    return np.array([fold_of[pair.topic] for pair in pairs])


def distinct_samples(pairs: Sequence[Pair]) -> tuple[list[Sample], np.ndarray]:
    """Each text once, and the [pairs, 2] positions of every pair's chosen and rejected."""
    samples = {(sample.prompt, sample.response): sample for pair in pairs for sample in pair}
    position = {key: index for index, key in enumerate(samples)}
    return list(samples.values()), np.array(
        [[position[sample.prompt, sample.response] for sample in pair] for pair in pairs]
    )
