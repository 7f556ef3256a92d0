"""A progress bar on standard error, where that is a terminal."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import track

T = TypeVar("T")


def tracked(items: Sequence[T], description: str) -> Iterable[T]:
    console = Console(stderr=True)
    return track(items, description, console=console, disable=not console.is_terminal)
