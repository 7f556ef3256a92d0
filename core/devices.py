"""Where a model runs, and in what precision."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar, get_args

import psutil
import torch

from collab_rlhf import processes
from collab_rlhf.errors import CollabError, InputError, is_out_of_memory, unknown

T = TypeVar("T")
Precision = Literal["auto", "bf16", "fp32"]

# Narrower models spend their time outside matrix products, so bf16 would only add rounding.
MIN_BF16_WIDTH = 256


def resolve_device(name: str | torch.device = "auto") -> torch.device:
    """CUDA where there is one. Asking for a device that is missing is an error, unlike in SB3."""
    processes.count()  # which gives each of many processes its own GPU
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(name).partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (index and not index.isdigit()):
        raise unknown("device", str(name), ["auto", "cpu", "cuda", "cuda:N"])
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(
            f"device={str(name)!r} was asked for, but PyTorch {torch.__version__} finds {count} "
            "CUDA devices. Use device='cpu' or 'auto'."
        )
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


@contextmanager
def memory_advice(doing: str, advice: str) -> Iterator[None]:
    """Turn running out of memory into an error that says what to change."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise CollabError(f"Out of memory while {doing}. {advice}") from error


def spare_memory(device: torch.device) -> int:
    """The bytes that this process may still take. Other programs are not counted, so that the
    sizes that follow from it, and with them a run's random draws, do not change from day to day.
    """
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        return total - torch.cuda.memory_allocated(device)
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # a container's limit, if there is one
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - psutil.Process().memory_info().rss


def how_many_fit(device: torch.device, bytes_each: float, reserved: int = 0) -> int:
    """A power of two, and at least 1, with a margin."""
    count = max(1, int(0.8 * (spare_memory(device) - reserved) / bytes_each))
    return 1 << count.bit_length() - 1


def halving(size: int, attempt: Callable[[int], T]) -> T:
    """`attempt(size)`, with half the size each time that it runs out of memory."""
    while True:
        try:
            return attempt(size)
        except (MemoryError, RuntimeError) as error:
            if size == 1 or not is_out_of_memory(error):
                raise
        size //= 2


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bf16. Emulating it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


@dataclass(frozen=True)
class Compute:
    """A device, and the dtype of matrix products on it. All else stays in fp32."""

    device: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, device: str | torch.device, precision: Precision, width: int) -> "Compute":
        """For a model whose hidden size is `width`."""
        if precision not in get_args(Precision):
            raise unknown("precision", precision, get_args(Precision))
        found = resolve_device(device)
        if precision == "auto":
            precision = "bf16" if width >= MIN_BF16_WIDTH and has_bf16(found) else "fp32"
        return cls(found, torch.bfloat16 if precision == "bf16" else torch.float32)

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    def autocast(self) -> torch.autocast:
        enabled = self.dtype != torch.float32
        return torch.autocast(self.device.type, torch.bfloat16, enabled, cache_enabled=False)
