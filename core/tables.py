"""One reader for people's tables: prompts, rows to score and preference pairs."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from collab_rlhf.delimited import read_delimited
from collab_rlhf.errors import InputError, first_line, unknown

MAX_FILE_BYTES = 2 * 1024**3
MAX_ROWS = 10_000_000
MAX_TEXT_CHARACTERS = 1_000_000
MAX_NESTING = 64
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")
PROMPT_COLUMNS = ("prompt", "prompts", "messages", "question", "instruction", "query", "text")

Row = dict[str, Any]
Source = str | os.PathLike[str] | Iterable[Any]


@dataclass
class Table:
    name: str  # for messages
    rows: list[Row]

    def columns(self) -> list[str]:
        return list(dict.fromkeys(key for row in self.rows for key in row))

    def find(self, usual: Sequence[str], chosen: str | None = None, flag: str = "") -> str | None:
        """The column named `chosen`, or the one with a usual name, in any letter case.

        The first usual name is the plain one, and wins over the others.
        """
        columns = self.columns()
        if chosen in columns:
            return chosen
        for names in [[chosen.lower()]] if chosen else [usual[:1], usual]:
            found = [column for column in columns if column.strip().lower() in names]
            if len(found) > 1:
                choice = f"Name one with {flag}" if flag else "Rename all but one"
                raise InputError(f"{self.name} has the columns {found}, which all fit. {choice}.")
            if found:
                return found[0]
        if chosen:
            raise unknown(f"column in {self.name}:", chosen, columns)
        return None

    def require(self, usual: Sequence[str], chosen: str | None = None, flag: str = "") -> str:
        if (column := self.find(usual, chosen, flag)) is None:
            raise InputError(
                f"{self.name} has no {usual[0]!r} column; its columns are {self.columns()[:20]}. "
                + (f"Name one with {flag}." if flag else "")
            )
        return column


def read_table(
    source: Source, expected: Sequence[str] = PROMPT_COLUMNS, encoding: str = "utf-8"
) -> Table:
    """Read a file, a hub data set's name, a `datasets.Dataset`, a data frame or a list.

    A header is known from a title above it by holding one of the `expected` names. An entry that
    is not a mapping, such as a line of plain text, becomes the column `prompt`.
    """
    entries: Iterable[Any]
    if isinstance(source, str | os.PathLike):
        name, entries = str(source), _read_named(source, expected, encoding)
    elif isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise InputError(f"Expected a file, a list or one Dataset, not a {type(source).__name__}.")
    elif hasattr(source, "iterrows") and hasattr(source, "to_json"):  # it iterates over columns
        name, entries = "The data frame", json.loads(source.to_json(orient="records"))
    else:
        name, entries = "The list", getattr(source, "to_list", lambda: source)()
    rows = [entry if isinstance(entry, dict) else {"prompt": entry} for entry in entries]
    if not rows:
        raise InputError(f"{name} has no rows.")
    return Table(name, rows)


def _read_named(source: str | os.PathLike[str], expected: Sequence[str], encoding: str) -> list:
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if not path.is_file():
        if suffix in SUFFIXES or path.exists() or str(source).count("/") != 1:
            raise InputError(f"There is no file {path}.")
        return _hub(str(source))
    if suffix not in SUFFIXES:
        raise unknown(f"file type of {path}:", suffix, SUFFIXES)
    _require_within_limits(path, path.stat().st_size, 0)
    if suffix == ".parquet":
        return _parquet(path)
    text = _decoded(path, encoding)
    _require_within_limits(path, 0, text.count("\n"))
    if suffix in (".csv", ".tsv"):
        return read_delimited(path, text, expected, MAX_TEXT_CHARACTERS)
    # Never splitlines(): Unicode line separators occur inside rows.
    return text.rstrip("\n").split("\n") if suffix == ".txt" else _json(path, text)


def _require_within_limits(path: Path, size: int, lines: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB.")
    if lines > MAX_ROWS:
        raise InputError(f"{path} is longer than the limit of {MAX_ROWS:,} rows.")


def _decoded(path: Path, encoding: str) -> str:
    try:
        text = path.read_text(encoding=encoding).removeprefix("\ufeff")
        if "\0" in text:
            raise UnicodeError("it holds null characters, as UTF-16 does")
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{path} is not {encoding} text ({error}). Save it as UTF-8, or name its encoding "
            "with --encoding."
        ) from None
    return text


def _json(path: Path, text: str) -> list[Any]:
    is_array = path.suffix.lower() == ".json" and text.lstrip().startswith("[")
    entries, number = [], 1
    try:
        for number, part in enumerate([text] if is_array else text.split("\n"), 1):  # noqa: B007
            if part.strip():
                entries.append(entry := json.loads(part))
                if part.count("[") + part.count("{") > MAX_NESTING:
                    _require_shallow(entry)
                if "\\ud" in part or "\\uD" in part:  # half a character would fail in a tokenizer
                    json.dumps(entry, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        where = f"{path}, line {number + error.lineno - 1}"
        raise InputError(f"{where}: invalid or cut-off JSON ({error.msg}).") from None
    except RecursionError:
        raise InputError(
            f"{path}, line {number}: the JSON is nested too deeply. The limit is {MAX_NESTING}."
        ) from None
    except ValueError as error:
        raise InputError(f"{path}, line {number}: {error}") from None
    return entries[0] if is_array else entries


def _require_shallow(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        holders = [item for item in level if isinstance(item, dict | list)]
        if not holders:
            return
        level = [v for item in holders for v in (item.values() if isinstance(item, dict) else item)]
    raise RecursionError


def _parquet(path: Path) -> list[Row]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            _require_within_limits(path, 0, file.metadata.num_rows)
            batches, size = [], 0
            for batch in file.iter_batches(1024):  # a small file can unpack to any size
                _require_within_limits(path, size := size + batch.nbytes, 0)
                batches.append(batch)
        return [row for batch in batches for row in batch.to_pylist()]
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{path} is not a whole Parquet file. {first_line(error)}") from None


def _hub(name: str) -> list[Row]:
    import datasets

    try:
        return datasets.load_dataset(name, split="train").to_list()
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{name!r} is not a file, and no data set of that name could be downloaded. "
            + first_line(error)
        ) from None
