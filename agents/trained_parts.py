"""Which of a model's weights are trained: its top blocks, adapters on them, or everything."""

import statistics
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from collab_rlhf import models
from collab_rlhf.backbone import Backbone, find_blocks
from collab_rlhf.layers import FrozenLinear, for_inference, rebuilt, stack_of
from collab_rlhf.shortcuts import recomputed

# Adam's rate over the size of a typical weight, for one block of GPT-2's width.
RELATIVE_RATE, RELATIVE_WIDTH = 2.3e-3, 768


def _suited_rate(blocks: list[nn.Module], width: int) -> float:
    """Adam moves every weight by about its rate, so small weights, and many, need a low one."""
    matrices = (p.detach() for block in blocks for p in block.parameters() if p.ndim > 1)
    size = statistics.median(float(m.square().mean().sqrt()) for m in matrices)
    return RELATIVE_RATE * size * (RELATIVE_WIDTH / width / len(blocks)) ** 0.5


class TopBlocks:
    """`module` holds the weights. The views are built on `base`, the shared frozen model."""

    key: ClassVar[str] = "blocks"  # of `module`, in the policy's saved weights
    module: nn.Module

    def __init__(self, name: str, count: int | None) -> None:
        """A `count` of None takes every block."""
        self.name = name
        model = models.load_language_model(name)
        self.width: int = model.get_output_embeddings().weight.shape[1]
        self.blocks = list(find_blocks(model))[-(count or 0) :]
        self.rate = _suited_rate(self.blocks, self.width)
        self.module = models.unmapped(self._trainable(model))

    def _trainable(self, model: Any) -> nn.Module:
        return nn.ModuleList(self.blocks).requires_grad_(True)

    def trained(self, base: Backbone, checkpointing: bool) -> Backbone:
        return base.with_top(list(map(recomputed, self.blocks)) if checkpointing else self.blocks)

    def reference(self, base: Backbone) -> Backbone:
        return base.with_top(base.blocks[-len(self.blocks) :])

    def snapshot(self, base: Backbone) -> Backbone:
        return base.with_top([for_inference(block, base.compute) for block in self.blocks])

    def _base_model(self) -> Any:
        return models.load_plain(self.name, models.language_model_class(self.name))

    def _top_of(self, model: Any) -> nn.ModuleList:
        return nn.ModuleList(list(find_blocks(model))[-len(self.blocks) :])

    def plain_model(self) -> Any:
        model = self._base_model()
        self._top_of(model).load_state_dict(self.module.state_dict())
        return model


class Adapters(TopBlocks):
    """LoRA on every linear layer of the top blocks."""

    def __init__(self, name: str, count: int | None, rank: int) -> None:
        self.rank = rank
        super().__init__(name, count)
        self.rate *= (self.width / rank) ** 0.5  # for as large a step as the whole matrix takes

    def _config(self, model: Any) -> Any:
        import peft

        top = set(self._top_of(model).modules())
        layers = {
            name: layer
            for name, layer in model.named_modules()
            if layer in top and type(layer) in (nn.Linear, Conv1D)
        }
        return peft.LoraConfig(
            task_type="SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
            r=self.rank,
            lora_alpha=self.rank,
            target_modules=list(layers),
            fan_in_fan_out=any(type(layer) is Conv1D for layer in layers.values()),
        )

    def _trainable(self, model: Any) -> nn.Module:
        import peft

        peft.inject_adapter_in_model(self._config(model), model)
        top = nn.ModuleList(self.blocks)
        # As such buffers, frozen weights move with the policy, but are never optimised or saved.
        for layer in top.modules():
            for name, weight in list(layer.named_parameters(recurse=False)):
                if not weight.requires_grad:
                    delattr(layer, name)
                    layer.register_buffer(name, weight.detach().clone(), persistent=False)
        return top

    def _adapted(self) -> Iterable[Any]:
        return (layer for layer in self.module.modules() if hasattr(layer, "lora_A"))

    def trained(self, base: Backbone, checkpointing: bool) -> Backbone:
        for layer in self._adapted():
            layer.base_layer.to(base.compute.dtype)
        return super().trained(base, checkpointing)

    @torch.no_grad()
    def snapshot(self, base: Backbone) -> Backbone:
        """Merged, so that generation pays nothing for the adapters."""

        def merged(layer: Any) -> nn.Module | None:
            if not hasattr(layer, "lora_A"):
                return None
            weight = layer.base_layer.weight + layer.get_delta_weight("default")
            weight = weight.T if layer.fan_in_fan_out else weight
            return FrozenLinear(weight, layer.base_layer.bias, base.compute)

        return base.with_top([for_inference(rebuilt(b, merged), base.compute) for b in self.blocks])

    def peft_model(self) -> Any:
        import peft

        model = self._base_model()
        adapted = peft.get_peft_model(model, self._config(model))
        adapted.active_peft_config.base_model_name_or_path = self.name
        top = self._top_of(model)
        top.load_state_dict(top.state_dict() | self.module.state_dict())
        return adapted.eval()

    def plain_model(self) -> Any:
        return self.peft_model().merge_and_unload()


class Everything(TopBlocks):
    """Embeddings, the output head and an encoder too. No trunk is left to reuse."""

    key = "network"

    def __init__(self, name: str) -> None:
        super().__init__(name, None)
        self.rate /= 2  # as many weights again, or more, move beside the blocks

    def _trainable(self, model: Any) -> nn.Module:
        return model.requires_grad_(True)

    def trained(self, base: Backbone, checkpointing: bool) -> Backbone:
        view = base.with_every_weight_of(self.module, frozen=False)
        if checkpointing:
            view.encoder, view.decoder = (
                stack and rebuilt(stack, {b: recomputed(b) for b in stack_of(stack)}.get)
                for stack in (view.encoder, view.decoder)
            )
        return view

    def snapshot(self, base: Backbone) -> Backbone:
        return base.with_every_weight_of(self.module, frozen=True)

    def plain_model(self) -> Any:
        model = self._base_model()
        model.load_state_dict(self.module.state_dict())
        return model
