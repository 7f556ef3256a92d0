"""Faster stand-ins for single layers. Every model keeps Transformers' own forward pass."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from collab_rlhf.devices import Compute
from collab_rlhf.errors import InputError
from collab_rlhf.models import quantization

M = TypeVar("M", bound=nn.Module)

# A layer this narrow gives a score, where bf16 would keep two digits and save no time.
MAX_SCORE_OUTPUTS = 16
MAX_HELD_TWICE = 4_000_000  # weights in a layer
# oneDNN's packed layout is tried on x86 alone.
_CAN_PACK = torch.backends.mkldnn.is_available() and (
    torch.backends.cpu.get_cpu_capability().startswith("AVX")
)


class FrozenLinear(nn.Module):
    """A linear layer whose weight is cast, and on a CPU packed for oneDNN, once."""

    def __init__(self, weight: Tensor, bias: Tensor | None, compute: Compute) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.dtype = torch.float32 if self.out_features <= MAX_SCORE_OUTPUTS else compute.dtype
        self.weight = weight.detach().to(compute.device, self.dtype).contiguous()
        self.bias = (
            None if bias is None else bias.detach().to(compute.device, self.dtype, copy=True)
        )
        packs_bf16 = _CAN_PACK and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        if compute.on_cpu and (_CAN_PACK if self.dtype == torch.float32 else packs_bf16):
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, 64)
        self.gelu: str | None = None  # the approximation of a GELU that follows
        self._transposed: list[FrozenLinear] = []  # a list, which this layer's views share

    def dense_weight(self) -> Tensor:
        return self.weight.to_dense() if self.weight.is_mkldnn else self.weight

    def transposed(self) -> "FrozenLinear | None":
        """For the backward pass. A large layer is unpacked each time, and not held twice."""
        small = self.in_features > MAX_SCORE_OUTPUTS and self.weight.numel() <= MAX_HELD_TWICE
        if small and self.weight.is_mkldnn and not self._transposed:
            compute = Compute(self.weight.device, self.dtype)
            self._transposed.append(FrozenLinear(self.dense_weight().T, None, compute))
        return next(iter(self._transposed), None)

    def product(self, inputs: Tensor, gelu: str | None = None) -> Tensor:
        if self.weight.is_mkldnn:
            then: tuple = ("gelu", [], gelu) if gelu else ("none", [], "")
            return torch.ops.mkldnn._linear_pointwise(
                inputs.contiguous(), self.weight, self.bias, *then
            )
        with torch.autocast(inputs.device.type, enabled=False):
            outputs = functional.linear(inputs, self.weight, self.bias)
        return functional.gelu(outputs, approximate=gelu) if gelu else outputs

    def forward(self, inputs: Tensor, *adapter: Tensor) -> Tensor:
        """`adapter` is LoRA's A and B, if the layer has them."""
        inputs = inputs.to(self.dtype)
        if not (inputs.requires_grad or adapter):
            return self.product(inputs, self.gelu)
        outputs = _Product.apply(inputs, self, *adapter)
        return functional.gelu(outputs, approximate=self.gelu) if self.gelu else outputs


class _Product(torch.autograd.Function):
    """x Wᵀ + x Aᵀ Bᵀ. The packed kernel has no backward pass, and the sums are made in place."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: FrozenLinear, *adapter: Tensor) -> Tensor:
        ctx.layer, outputs = layer, layer.product(inputs)
        if adapter:
            rows, (down, up) = inputs.flatten(0, -2), (m.to(layer.dtype) for m in adapter)
            with torch.autocast(inputs.device.type, enabled=False):
                outputs.view(len(rows), -1).addmm_(low := rows @ down.T, up.T)
            ctx.save_for_backward(rows, low, down, up)
        return outputs

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        by_outputs, by_inputs, by_adapter = slope.flatten(0, -2), None, []
        if ctx.needs_input_grad[0]:
            back = ctx.layer.transposed()
            by_inputs = back.product(slope) if back else slope @ ctx.layer.dense_weight()
        if saved := ctx.saved_tensors:
            rows, low, down, up = saved
            by_low = by_outputs @ up
            by_adapter = [by_low.T @ rows, (low.T @ by_outputs).T]
            if by_inputs is not None:
                by_inputs.view_as(rows).addmm_(by_low, down)
        return by_inputs, None, *by_adapter


def stand_in(module: nn.Module, forward: Callable[..., Any]) -> nn.Module:
    view = copy.copy(module)  # some models read attributes of their parts
    view.forward = forward
    return view


def rebuilt(module: M, swap: Callable[[nn.Module], nn.Module | None]) -> M:
    """A view of `module` that shares its weights, with the parts that `swap` answers replaced."""
    if (replacement := swap(module)) is not None:
        return replacement  # type: ignore[return-value]
    view = copy.copy(module)
    view._modules = {
        name: None if child is None else rebuilt(child, swap)
        for name, child in module._modules.items()
    }
    return view


def with_weights(module: M, change: Callable[[nn.Module, Tensor], Tensor]) -> M:
    """A view of `module` with `change(layer, weight)` for each weight, frozen."""
    view = rebuilt(module, lambda _: None)
    for layer in view.modules():
        layer._parameters = {
            name: weight
            if weight is None or quantization.is_packed(weight)
            else nn.Parameter(change(layer, weight.detach()), requires_grad=False)
            for name, weight in layer._parameters.items()
        }
    return view


def placed(module: M, compute: Compute, *, narrow: bool) -> M:
    """A frozen view on the device, in fp32. If `narrow`, experts are in the dtype of products, and
    embeddings in their own.
    """

    def place(layer: nn.Module, weight: Tensor) -> Tensor:
        dtype = torch.float32 if weight.is_floating_point() else weight.dtype
        if narrow and type(layer).__name__.endswith("Experts"):
            dtype = compute.dtype
        elif narrow and type(layer) is nn.Embedding:
            dtype = weight.dtype
        # On a CPU, the copy frees the checkpoint's file, from which the weight may still be read.
        return weight.to(compute.device, dtype, copy=compute.on_cpu)

    def widening(layer: nn.Module) -> nn.Module | None:
        if type(layer) is not nn.Embedding or layer.weight.dtype == torch.float32:
            return None
        return stand_in(layer, lambda ids: layer(ids).float())

    return rebuilt(with_weights(module, place).to(compute.device), widening)


def stack_of(module: nn.Module) -> nn.ModuleList:
    """The stack of transformer blocks in `module`: its list with the most layers inside."""
    if not (lists := [part for part in module.modules() if isinstance(part, nn.ModuleList)]):
        raise InputError(f"{type(module).__name__} has no stack of blocks to train.")
    return max(lists, key=lambda part: sum(1 for _ in part.modules()))


def with_fused_gelu(module: M) -> M:
    """GPT-2's GELU is written as eight tensor operations; PyTorch has it as one."""
    return rebuilt(
        module, lambda part: nn.GELU("tanh") if isinstance(part, NewGELUActivation) else None
    )


def for_inference(module: M, compute: Compute) -> M:
    """A view of `module` whose linear layers hold today's weights, ready to multiply."""

    def swap(part: Any) -> nn.Module | None:
        if type(part) is nn.Linear:
            return FrozenLinear(part.weight, part.bias, compute)
        if type(part) is Conv1D:
            return FrozenLinear(part.weight.T, part.bias, compute)
        if type(part).__name__ == "GPT2MLP" and isinstance(part.act, nn.GELU):
            # PyTorch's tanh GELU is slow on a CPU, and costs nothing inside oneDNN's product.
            first = for_inference(part.c_fc, compute)
            first.gelu = part.act.approximate
            parts = {part.c_fc: first, part.act: nn.Identity()}
            return rebuilt(part, lambda c: None if c is part else parts.get(c) or swap(c))
        return None

    return rebuilt(module, swap)
