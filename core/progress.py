"""Showing and timing work as it goes."""

import time
from collections.abc import Iterable, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import track

T = TypeVar("T")


def tracked(items: Sequence[T], description: str) -> Iterable[T]:
    """With a bar on standard error, where that is a terminal."""
    console = Console(stderr=True)
    return track(items, description, console=console, disable=not console.is_terminal)


class Stopwatch:
    """Adds up the time spent inside `with` blocks."""

    seconds = 0.0

    def __enter__(self) -> None:
        self._started = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter() - self._started
