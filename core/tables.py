"""One reader for people's tables: prompts, rows to score and preference pairs."""

import csv
import io
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from collab_rlhf.errors import InputError, first_line, unknown

MAX_FILE_BYTES = 2 * 1024**3
MAX_TEXT_CHARACTERS = 1_000_000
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
                + (f"Name one with {flag}. " if flag else "")
                + "In a CSV or TSV file the header must be the first row, with no title above it."
            )
        return column


def read_table(source: Source, *, bare: str = "prompt", encoding: str = "utf-8") -> Table:
    """Read a file, a hub data set's name, a `datasets.Dataset` or a list.

    An entry that is not a mapping, such as a line of plain text, becomes the column `bare`.
    """
    if isinstance(source, str | os.PathLike):
        name, entries = str(source), _read_named(source, encoding)
    elif isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise InputError(f"Expected a file, a list or one Dataset, not a {type(source).__name__}.")
    else:
        name, entries = "The list", getattr(source, "to_list", lambda: source)()
    rows = [entry if isinstance(entry, dict) else {bare: entry} for entry in entries]
    if not rows:
        raise InputError(f"{name} has no rows.")
    return Table(name, rows)


def _read_named(source: str | os.PathLike[str], encoding: str) -> Iterable[Any]:
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    readers = {".jsonl": _json, ".ndjson": _json, ".json": _json, ".csv": _csv, ".tsv": _csv}
    suffixes = [*readers, ".txt", ".parquet"]
    if not path.is_file():
        if suffix in suffixes or path.exists() or str(source).count("/") != 1:
            raise InputError(f"There is no file {path}.")
        return _hub(str(source))
    if suffix not in suffixes:
        raise unknown(f"file type of {path}:", suffix, suffixes)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB.")
    if suffix == ".parquet":
        return _parquet(path)
    try:
        text = path.read_text(encoding=encoding).removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{path} is not {encoding} text ({error}). Save it as UTF-8, or name its encoding "
            "with --encoding."
        ) from None
    # Never splitlines(): Unicode line separators occur inside rows.
    return readers[suffix](path, text) if suffix in readers else text.rstrip("\n").split("\n")


def _json(path: Path, text: str) -> list[Any]:
    is_array = path.suffix.lower() == ".json" and text.lstrip().startswith("[")
    entries, number = [], 1
    try:
        if is_array:
            return json.loads(text)
        for number, line in enumerate(text.split("\n"), 1):  # noqa: B007
            if line.strip():
                entries.append(json.loads(line))
    except json.JSONDecodeError as error:
        where = f"{path}, line {number + error.lineno - 1}"
        raise InputError(f"{where}: invalid or cut-off JSON ({error.msg}).") from None
    except RecursionError:
        raise InputError(f"{path}, line {number}: the JSON is nested too deeply.") from None
    return entries


def _csv(path: Path, text: str) -> list[Row]:
    try:
        dialect = csv.Sniffer().sniff(text.lstrip("\n").partition("\n")[0], ",;\t|")
        delimiter, spaced = dialect.delimiter, dialect.skipinitialspace
    except csv.Error:  # a single column
        delimiter, spaced = "\t" if path.suffix.lower() == ".tsv" else ",", False
    csv.field_size_limit(max(MAX_TEXT_CHARACTERS, csv.field_size_limit()))

    def parse(quoting: Any) -> list[tuple[int, list[str]]]:
        reader = csv.reader(
            io.StringIO(text),
            delimiter=delimiter,
            quoting=quoting,
            skipinitialspace=spaced,
            strict=True,
        )
        try:
            return [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
        except csv.Error as error:
            if delimiter == "\t" and quoting != csv.QUOTE_NONE:
                return parse(csv.QUOTE_NONE)  # plain TSV, where a quotation mark is only text
            raise InputError(f"{path}, line {reader.line_num}: {error}.") from None

    if not (lines := parse(csv.QUOTE_MINIMAL)):
        return []
    header = lines[0][1]
    if len(set(named := [name for name in header if name])) < len(named):
        raise InputError(f"{path} has two columns of the same name: {header}.")
    for number, cells in lines[1:]:
        if "".join(cells[len(header) :]).strip():
            raise InputError(
                f"{path}, line {number}: {len(cells)} cells under a header of {len(header)}. "
                f"Remove any title above the header, and quote text that holds {delimiter!r}."
            )
    return [dict(zip(header, cells, strict=False)) for _, cells in lines[1:]]


def _parquet(path: Path) -> list[Row]:
    import pyarrow.parquet

    try:
        return pyarrow.parquet.read_table(path).to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{path} is not a whole Parquet file. {first_line(error)}") from None


def _hub(name: str) -> list[Row]:
    import datasets

    try:
        return datasets.load_dataset(name, split="train").to_list()
    except (OSError, ValueError) as error:
        raise InputError(
            f"{name!r} is not a file, and no data set of that name could be downloaded. "
            + first_line(error)
        ) from None
