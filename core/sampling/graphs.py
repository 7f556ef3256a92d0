"""CUDA graphs, which spare a decoding step the time that Python takes to launch its kernels."""

import functools
import weakref
from collections.abc import Callable

import torch
from torch import Tensor


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch's own is on whichever GPU was current at its first capture."""
    return torch.cuda.Stream(device)


def capture(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Record `work` without running it. Gives what runs it."""
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as NCCL's, may go on calling CUDA.
    with torch.cuda.graph(graph, stream=_capture_stream(device), capture_error_mode="thread_local"):
        work()
    return graph.replay


class Replayed:
    """Calls a method on a step's tokens: if `wanted`, through a graph of it."""

    def __init__(self, step: Callable[[Tensor], None], wanted: bool) -> None:
        self.step = weakref.WeakMethod(step)  # or a cycle would keep the cache through the update
        self.wanted = wanted
        self.forget()

    def forget(self) -> None:
        """A tensor that the step uses has been replaced."""
        self.tokens: Tensor | None = None
        self.replay: Callable[[], None] | None = None

    def __call__(self, tokens: Tensor) -> None:
        step = self.step()
        assert step is not None
        if not self.wanted:
            step(tokens)
        elif self.tokens is None:  # kernels must have run once before a capture
            self.tokens = tokens.clone()
            step(self.tokens)
        else:
            self.tokens.copy_(tokens)
            self.replay = self.replay or capture(
                functools.partial(step, self.tokens), tokens.device
            )
            self.replay()
