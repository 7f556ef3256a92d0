"""Reusing the output of a model's frozen lower blocks, its trunk."""

import copy
from typing import Any

from torch import Tensor, nn


class Trunk:
    """Notes what the trunk gives or, while `replay` is set, hands that on without running it."""

    def __init__(self) -> None:
        self.replay: Tensor | None = None
        self.output: Tensor | None = None

    def tap(self, block: nn.Module) -> nn.Module:
        """A stand-in for one of the trunk's blocks."""

        def forward(*args: Any, **kwargs: Any) -> Any:
            if self.replay is not None:
                return self.replay
            self.output = block(*args, **kwargs)
            return self.output

        view = copy.copy(block)  # some models read attributes of their blocks
        view.forward = forward
        return view

    def take(self) -> Tensor | None:
        output, self.output = self.output, None
        return output
