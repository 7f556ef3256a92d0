"""The processes of one `accelerate launch`. In a lone process, each call here changes nothing.

Every process must make the same calls in the same order, since each waits for the others.
"""

import atexit
import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from collab_rlhf.errors import CollabError, LostProcess

T = TypeVar("T")

LOST = re.compile(r"gloo/transport|NCCL (error|communicator was aborted)")


@functools.cache
def _state() -> Any:
    """None in a lone process, which then imports neither torch nor accelerate here."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return None
    import accelerate
    import torch

    state = accelerate.PartialState(cpu=not torch.cuda.is_available())
    atexit.register(state.destroy_process_group)
    return state


def count() -> int:
    """The first call joins the others, and makes this process's GPU the current one."""
    return _state().num_processes if _state() else 1


def index() -> int:
    return _state().process_index if _state() else 0


def is_main() -> bool:
    """The one process that writes files and prints."""
    return index() == 0


def are_sharded() -> bool:
    """Whether the launch asked for FSDP."""
    return count() > 1 and os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"


def own_share(items: Sequence[T]) -> Sequence[T]:
    return items[index() :: count()]


def total(tensor: T) -> T:
    """The sum of every process's tensor, or dict of tensors."""
    if not _state():
        return tensor
    from accelerate.utils import reduce

    return reduce(tensor, "sum")


def gathered(items: list[T]) -> list[T]:
    """Every process's items, the main one's first."""
    if not _state():
        return items
    from accelerate.utils import gather_object

    return gather_object(items)


def from_main(value: T) -> T:
    return gathered([value] if is_main() else [])[0]


def copy_from_main(weights: Iterable[Any]) -> None:
    if _state():
        from accelerate.utils import broadcast

        broadcast([weight.data for weight in weights])


def wait() -> None:
    """Until every process has come this far."""
    gathered([])


@contextlib.contextmanager
def staying_in_touch() -> Iterator[None]:
    """Turn a failed exchange with the other processes into an error that says so."""
    try:
        yield
    except RuntimeError as error:
        if not _state() or isinstance(error, CollabError) or not LOST.search(str(error)):
            raise
        cause = re.sub(r"\[\S+:\d+\] |\. This is typically.*", "", str(error).partition("\n")[0])
        raise LostProcess(f"Another process has stopped, or cannot be reached. {cause}.") from error


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """An error of ours in one process is raised in all. The block must wait for no other."""
    errors = []
    try:
        yield
    except CollabError as error:
        errors.append(error)
    if errors := errors + gathered(errors):
        raise errors[0]
