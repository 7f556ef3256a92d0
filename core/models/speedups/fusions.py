"""Stand-ins that do in one operation what a frozen block writes as several."""

import itertools
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from collab_rlhf.devices import Compute
from collab_rlhf.models.speedups.layers import FrozenLinear, rebuilt, stand_in

M = TypeVar("M", bound=nn.Module)

SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class _RMSNorm(torch.autograd.Function):
    """A CPU has no kernel for it. This takes half of autograd's passes, and keeps less."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, gain: Tensor, eps: float) -> Tensor:
        norms = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
        scale = norms.square_().div_(len(gain)).add_(eps).rsqrt_()
        ctx.save_for_backward(states, gain, scale)
        return (states * scale).mul_(gain)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        states, gain, scale = ctx.saved_tensors
        slope = slope * gain
        along = torch.linalg.vecdot(slope, states)[..., None] * scale.square() / len(gain)
        return slope.addcmul_(states, along, value=-1).mul_(scale), None, None


def _rms_norm(norm: Any) -> nn.Module | None:
    """If this layer is one with a plain gain, whatever its family."""
    eps, gain = getattr(norm, "variance_epsilon", None), getattr(norm, "weight", None)
    if not (
        type(norm).__name__.endswith("RMSNorm") and eps and gain is not None and gain.ndim == 1
    ):
        return None

    def forward(states: Tensor, *more: Any, **options: Any) -> Tensor:
        if more or options or states.dtype != gain.dtype:
            return norm(states, *more, **options)
        if states.requires_grad and states.is_cpu:
            return _RMSNorm.apply(states, gain, eps)
        return functional.rms_norm(states, gain.shape, gain, eps)

    probe = torch.linspace(-1, 2, len(gain), device=gain.device, dtype=gain.dtype)[None]
    return stand_in(norm, forward) if torch.allclose(forward(probe), norm(probe)) else None


def with_fused_norms(module: M) -> M:
    return rebuilt(module, _rms_norm)


def with_narrow_rotary(module: M, compute: Compute) -> M:
    """Sines and cosines in the dtype of the queries, which would else be widened to meet them."""

    def swap(rotary: nn.Module) -> nn.Module | None:
        def forward(states: Tensor, *args: Any, **kwargs: Any) -> Any:
            return rotary(states.to(compute.dtype), *args, **kwargs)

        return (
            stand_in(rotary, forward) if type(rotary).__name__.endswith("RotaryEmbedding") else None
        )

    return rebuilt(module, swap)


class Joined:
    """One product for layers that are called in turn on the same input."""

    def __init__(self, layer: Any, widths: list[int]) -> None:
        self.layer, self.widths = layer, widths
        self.inputs: Tensor | None = None
        self.outputs: dict[int, Tensor] = {}

    def take(self, index: int, inputs: Tensor) -> Tensor:
        if inputs is not self.inputs or index not in self.outputs:
            outputs = self.layer.forward(inputs)  # "unsafe" lets a model change a part in place
            self.outputs = dict(enumerate(outputs.unsafe_split_with_sizes(self.widths, -1)))
        self.inputs = inputs if len(self.outputs) > 1 else None
        return self.outputs.pop(index)


class Member(nn.Module):
    def __init__(self, joined: Joined, index: int) -> None:
        super().__init__()
        self.joined, self.index = joined, index

    def forward(self, inputs: Tensor) -> Tensor:
        return self.joined.take(self.index, inputs)


def _point_at(whole: Tensor, layers: list[Any]) -> None:
    """Frozen layers give up their own copy, or a model would be held nearly twice as it loads."""
    own = layers[0].weight
    same = not whole.is_mkldnn and (whole.dtype, whole.device) == (own.dtype, own.device)
    if same and not own.requires_grad:
        for layer, part in zip(layers, whole.split([x.out_features for x in layers]), strict=True):
            layer.weight.data = part


def with_joined_layers(module: M, compute: Compute) -> M:
    changed: dict[nn.Module, nn.Module] = {}
    for part, names in itertools.product(module.modules(), SIBLINGS):
        layers: list[Any] = [getattr(part, name, None) for name in names]
        if any(type(layer) is not nn.Linear for layer in layers):
            continue
        if len({(layer.in_features, layer.bias is None) for layer in layers}) == 1:
            bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
            whole = FrozenLinear(torch.cat([layer.weight for layer in layers]), bias, compute)
            joined = Joined(whole, [layer.out_features for layer in layers])
            _point_at(whole.weight, layers)
            changed |= {layer: Member(joined, index) for index, layer in enumerate(layers)}
    return rebuilt(module, changed.get)
