"""Work that a model's forward pass can skip: its frozen trunk, and outputs that nothing reads."""

import functools
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from collab_rlhf.models.speedups.layers import rebuilt, stack_of, stand_in


def recomputed(block: nn.Module) -> nn.Module:
    """A view that keeps no activations, and runs again in the backward pass."""
    return stand_in(block, functools.partial(checkpoint, block, use_reentrant=False))


class Shortcuts:
    """Set these around a forward pass of a model that has the stand-ins below."""

    def __init__(self) -> None:
        self.replay: Tensor | None = None  # the trunk's output, known already
        self.wanted: int | None = None  # only this many last positions are read
        self.real: Tensor | None = None  # the positions that are not padding
        self.read: Tensor | None = None  # in place of `wanted`: a mask of the positions
        self._trunk_output: Tensor | None = None

    def finish(self) -> Tensor | None:
        """End a pass. Gives the trunk's output, if the trunk ran."""
        output = self._trunk_output
        self.replay = self.wanted = self.real = self.read = self._trunk_output = None
        return output

    def trunk_block(self, block: nn.Module) -> nn.Module:
        def forward(*args: Any, **kwargs: Any) -> Any:
            if self.replay is not None:
                return self.replay
            self._trunk_output = block(*args, **kwargs)
            return self._trunk_output

        return stand_in(block, forward)

    def sparing(self, block: nn.Module, *, last: bool) -> nn.Module:
        """A view whose MLP skips padding and, in the last block, which nothing attends to, the
        positions that are not `wanted`.
        """
        mlp = getattr(block, "mlp", None)
        if mlp is None or not type(mlp).__name__.endswith("MLP"):
            return block

        def forward(states: Tensor, *args: Any) -> Tensor:
            if args:  # not a function of each position alone
                return mlp(states, *args)
            if last and self.wanted and (skipped := states.shape[1] - self.wanted):
                return nn.functional.pad(mlp(states[:, skipped:].contiguous()), (0, 0, skipped, 0))
            if (kept := self.read if last and self.read is not None else self.real) is not None:
                outputs = mlp(states[kept][None])[0]
                return outputs.new_zeros(states.shape).index_put_((kept,), outputs)
            return mlp(states)

        return rebuilt(block, {mlp: stand_in(mlp, forward)}.get)


def first_position_only(classifier: Any) -> Any:
    """A view of a BERT-like classifier whose last MLP skips all but the position that it reads."""
    if classifier.config.model_type not in ("bert", "roberta", "xlm-roberta", "distilbert"):
        return classifier
    view = rebuilt(classifier, lambda _: None)
    last: Any = stack_of(view)[-1]
    owner, name = (last.ffn, "forward") if hasattr(last, "ffn") else (last, "feed_forward_chunk")
    whole = getattr(owner, name)
    setattr(owner, name, lambda states: whole(states[:, :1]).expand_as(states))
    return view
