"""Results go to standard output, and everything else to standard error."""

import json
from collections.abc import Iterable, Mapping, Sequence

from rich.console import Console
from rich.table import Table

from collab_rlhf.data.text import printable

# With markup off, brackets in generated text are only text.
results = Console(markup=False, emoji=False, highlight=False)
status = Console(markup=False, emoji=False, highlight=False, stderr=True, soft_wrap=True)


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], lines: bool = False
) -> None:
    table = Table(show_lines=lines)
    for title in header:
        table.add_column(printable(title), overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    results.print(table)


def print_figures(figures: Mapping[str, object], as_json: bool = False) -> None:
    if as_json:
        results.out(json.dumps(figures))
    else:
        known = {name: value for name, value in figures.items() if value not in (None, {}, [])}
        print_table(["Figure", "Value"], [[name, _rounded(v)] for name, v in known.items()])


def _rounded(value: object) -> object:
    if isinstance(value, dict):
        return "\n".join(f"{name}: {_rounded(part)}" for name, part in value.items())
    if isinstance(value, list):
        return (", " if isinstance(value[0], str) else " to ").join(
            str(_rounded(part)) for part in value
        )
    return f"{value:.3f}" if isinstance(value, float) else value
