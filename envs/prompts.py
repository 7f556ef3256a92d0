"""Prompts: read from a table, and split into training, validation and test."""

import contextlib
import gc
import heapq
import logging
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from collab_rlhf.errors import InputError, unknown
from collab_rlhf.rewards.judge import Messages, as_text, is_chat
from collab_rlhf.tables import MAX_TEXT_CHARACTERS, PROMPT_COLUMNS, Source, read_table

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
SPLIT_NAMES = {"val": "validation", "valid": "validation", "dev": "validation"}
MAX_HELD_OUT = 512  # distinct prompts in each of validation and test

log = logging.getLogger(__name__)


class Prompt(NamedTuple):
    content: str | Messages
    columns: Mapping[str, Any] = {}


@dataclass(frozen=True)
class Prompts:
    train: list[Prompt]
    validation: list[Prompt]
    test: list[Prompt]

    def split(self, name: str) -> list[Prompt]:
        if name not in SPLITS:
            raise unknown("split", name, SPLITS)
        return getattr(self, name)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Python would search the whole heap for cycles again and again as a million rows are made."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_collector_paused()
def read_prompts(
    source: Source, column: str | None = None, encoding: str = "utf-8"
) -> list[Prompt]:
    """Every prompt that is not empty. None is tokenised yet."""
    if isinstance(source, list) and source and is_chat(source):
        raise InputError("These are the messages of one chat. Give a list of such lists.")
    table = read_table(source, [column] if column else PROMPT_COLUMNS, encoding)
    column = table.require(PROMPT_COLUMNS, column, "--prompt-column")
    prompts = []
    for number, row in enumerate(table.rows, 1):
        content = row.get(column)
        if type(content) in (int, float):
            content = str(content)
        if content is None or isinstance(content, str):
            text = content or ""
        elif is_chat(content):
            if content and content[-1]["role"] == "assistant":
                content = content[:-1]  # the policy writes that turn
            text = as_text(content)
        else:
            raise InputError(
                f"{table.name}, row {number}: a prompt is text or a list of messages with a role "
                f"and content, not {content!r:.80}."
            )
        if len(text) > MAX_TEXT_CHARACTERS:
            raise InputError(
                f"{table.name}, row {number}: the prompt is over the limit of "
                f"{MAX_TEXT_CHARACTERS:,} characters."
            )
        if content and text.strip():
            prompts.append(Prompt(content, {k: v for k, v in row.items() if k != column}))
    if not prompts:
        raise InputError(f"{table.name} has no prompts: its column {column!r} is empty.")
    if skipped := len(table.rows) - len(prompts):
        log.warning("%s: skipped %d empty prompts of %d.", table.name, skipped, len(table.rows))
    return prompts


def split_prompts(prompts: list[Prompt], held_out: list[Prompt] | None = None) -> Prompts:
    """By the column `split` if there is one. Otherwise a tenth each is kept for validation and
    test, chosen by the prompt's text, so that copies stay together and row order is no matter.
    """
    if held_out is not None:
        return Prompts(prompts, held_out, held_out)
    parts: dict[str, list[Prompt]] = {name: [] for name in SPLITS}
    for prompt, name in zip(
        prompts, _named_splits(prompts) or _hashed_splits(prompts), strict=True
    ):
        parts[name].append(prompt)
    train, validation, test = parts.values()
    if not validation and not test:
        log.warning("Too few prompts to hold any out: evaluation will use the training prompts.")
    return Prompts(train, validation or test or train, test or validation or train)


def _named_splits(prompts: list[Prompt]) -> list[str] | None:
    column = next((key for key in prompts[0].columns if key.lower() == "split"), "")
    cells = (str(prompt.columns.get(column)).strip().lower() for prompt in prompts)
    names = [SPLIT_NAMES.get(cell, cell) for cell in cells] if column else []
    # A column with one value only says where a file came from.
    if len(set(names)) < 2 or "train" not in names:
        return None
    if strays := set(names) - set(SPLITS):
        raise unknown("split", min(strays), SPLITS)
    return names


def _hashed_splits(prompts: list[Prompt]) -> list[str]:
    keys = [zlib.crc32(as_text(prompt.content).encode(errors="replace")) for prompt in prompts]
    distinct = set(keys)
    size = min(len(distinct) // 10, MAX_HELD_OUT)
    lowest = heapq.nsmallest(2 * size, distinct)
    names = dict.fromkeys(lowest[:size], "test") | dict.fromkeys(lowest[size:], "validation")
    return [names.get(key, "train") for key in keys]
