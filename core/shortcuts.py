"""Work that a model's forward pass can skip: its frozen trunk, and outputs that nothing reads."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from collab_rlhf.layers import rebuilt


def _stand_in(module: nn.Module, forward: Callable[..., Any]) -> nn.Module:
    view = copy.copy(module)  # some models read attributes of their parts
    view.forward = forward
    return view


class Shortcuts:
    """Set `replay` and `wanted` around a forward pass of a model that has these stand-ins."""

    def __init__(self) -> None:
        self.replay: Tensor | None = None  # the trunk's output, known already
        self.wanted: int | None = None  # only this many last positions are read
        self._trunk_output: Tensor | None = None

    def finish(self) -> Tensor | None:
        """End a pass. Gives the trunk's output, if the trunk ran."""
        output = self._trunk_output
        self.replay = self.wanted = self._trunk_output = None
        return output

    def trunk_block(self, block: nn.Module) -> nn.Module:
        def forward(*args: Any, **kwargs: Any) -> Any:
            if self.replay is not None:
                return self.replay
            self._trunk_output = block(*args, **kwargs)
            return self._trunk_output

        return _stand_in(block, forward)

    def last_block(self, block: nn.Module) -> nn.Module:
        """No later block attends to the last one's output, so a prompt needs none of its MLP."""
        mlp = getattr(block, "mlp", None)
        if mlp is None or not type(mlp).__name__.endswith("MLP"):
            return block

        def forward(states: Tensor, *args: Any) -> Tensor:
            skipped = 0 if args or self.wanted is None else states.shape[1] - self.wanted
            if skipped <= 0:
                return mlp(states, *args)
            return nn.functional.pad(mlp(states[:, skipped:].contiguous()), (0, 0, skipped, 0))

        return rebuilt(block, {mlp: _stand_in(mlp, forward)}.get)
