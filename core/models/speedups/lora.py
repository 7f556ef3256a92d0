"""LoRA on the shared frozen model's own layers, so that no weight of it is held twice."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from collab_rlhf.devices import Compute
from collab_rlhf.models.speedups.fusions import Joined, Member
from collab_rlhf.models.speedups.layers import FrozenLinear, rebuilt, stand_in

Adapter = Callable[[], tuple[Tensor, Tensor]]  # gives A and B as they are now. The scale is 1.
Change = Callable[[Any, Adapter], nn.Module]


def adapted(layer: nn.Module, adapter: Adapter) -> nn.Module:
    def forward(inputs: Tensor) -> Tensor:
        down, up = adapter()
        if isinstance(layer, FrozenLinear):
            return layer.forward(inputs, down, up)
        return layer(inputs) + inputs.to(down.dtype) @ down.T @ up.T

    return stand_in(layer, forward)


@torch.no_grad()
def as_it_is_now(layer: nn.Module, adapter: Adapter, compute: Compute, merge: bool) -> nn.Module:
    """For generation, which pays nothing for an adapter that is merged."""
    down, up = (matrix.detach().to(compute.dtype) for matrix in adapter())
    if not (merge and isinstance(layer, FrozenLinear) and layer.dtype == compute.dtype):
        return adapted(layer, lambda: (down, up))
    view = FrozenLinear(layer.dense_weight().addmm(up, down), layer.bias, compute)
    view.gelu = layer.gelu
    return view


def frozen_bytes(module: nn.Module) -> int:
    layers = {m.joined.layer if isinstance(m, Member) else m for m in module.modules()}
    return sum(m.weight.numel() * m.dtype.itemsize for m in layers if isinstance(m, FrozenLinear))


def _side_by_side(adapters: dict[int, Adapter], widths: list[int]) -> Adapter:
    """The adapters of joined layers, as one of their ranks' sum."""

    def adapter() -> tuple[Tensor, Tensor]:
        own = {index: adapters[index]() for index in sorted(adapters)}
        down = torch.cat([pair[0] for pair in own.values()])
        ups = (own[i][1] if i in own else down.new_zeros(n, 0) for i, n in enumerate(widths))
        return down, torch.block_diag(*ups)

    return adapter


def with_adapters(frozen: nn.Module, trained: Any, change: Change) -> nn.Module:
    """A view of a `frozen` block, changed wherever its `peft` twin has an adapter."""
    changed: dict[nn.Module, nn.Module] = {}
    joins: dict[Joined, dict[int, Adapter]] = defaultdict(dict)
    for name, twin in trained.named_modules():
        if hasattr(twin, "lora_A"):
            if isinstance(layer := frozen.get_submodule(name), Member):
                joins[layer.joined][layer.index] = _adapter_of(twin)
            else:
                changed[layer] = change(layer, _adapter_of(twin))
    for joined, adapters in joins.items():
        view = Joined(change(joined.layer, _side_by_side(adapters, joined.widths)), joined.widths)
        layers = (m for m in frozen.modules() if isinstance(m, Member) and m.joined is joined)
        changed |= {layer: Member(view, layer.index) for layer in layers}
    return rebuilt(frozen, changed.get)


def _adapter_of(layer: Any) -> Adapter:
    down, up = layer.lora_A["default"], layer.lora_B["default"]
    return lambda: (down.weight, up.weight)
