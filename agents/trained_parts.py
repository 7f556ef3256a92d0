"""Which of a model's weights are trained: its top blocks, adapters on them, or everything."""

import functools
import logging
import statistics
from collections import Counter
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from collab_rlhf.devices import spare_memory
from collab_rlhf.errors import InputError
from collab_rlhf.models import adapters, loading
from collab_rlhf.models.backbone import Backbone, every_block, find_blocks
from collab_rlhf.models.quantization import dense
from collab_rlhf.models.speedups import lora
from collab_rlhf.models.speedups.attention import use_own_attention
from collab_rlhf.models.speedups.kinds import Speedup
from collab_rlhf.models.speedups.layers import (
    rebuilt,
)
from collab_rlhf.models.speedups.shortcuts import recomputed

if TYPE_CHECKING:
    from collab_rlhf.agents.sharding import Shards

Weights = dict[str, Tensor]

MAX_MERGED_SHARE = 0.3  # of the memory that is left
# Adam's rate over the size of a typical weight, for one block of GPT-2's width.
RELATIVE_RATE, RELATIVE_WIDTH = 2.3e-3, 768

log = logging.getLogger(__name__)


def _suited_rate(blocks: list[nn.Module], width: int) -> float:
    """Adam moves every weight by about its rate, so small weights, and many, need a low one."""
    matrices = (
        dense(p).detach().float() for block in blocks for p in block.parameters() if p.ndim > 1
    )
    size = statistics.median(float(m.square().mean().sqrt()) for m in matrices)
    return RELATIVE_RATE * size * (RELATIVE_WIDTH / width / len(blocks)) ** 0.5


def _top_blocks(blocks: list[nn.Module], count: int | None) -> list[nn.Module]:
    """The top `count`, and any lower ones that share their weights, which would change too."""
    first = asked = max(0, len(blocks) - (count or len(blocks)))
    for index in reversed(range(asked)):
        if set(blocks[index].parameters()) & set(nn.ModuleList(blocks[first:]).parameters()):
            first = index
    if first < asked:
        log.warning("The top %d blocks are trained, since they share weights.", len(blocks) - first)
    return blocks[first:]


def _linear_layers(block: nn.Module) -> list[nn.Module]:
    """A subclass is often a router, so one counts only in a block with nothing plainer."""
    plain: list[nn.Module] = [part for part in block.modules() if type(part) in (nn.Linear, Conv1D)]
    return plain or [part for part in block.modules() if isinstance(part, nn.Linear)]


class TopBlocks:
    """`module` holds the weights. The views are built on `base`, the shared frozen model."""

    key: ClassVar[str] = "blocks"  # of `module`, in the policy's saved weights
    module: nn.Module

    def __init__(self, name: str, count: int | None) -> None:
        """A `count` of None takes every block."""
        self.name = name
        model = loading.load_language_model(name)
        self.width: int = model.get_output_embeddings().weight.shape[1]
        self.revision = loading.revision(name)
        self.blocks = _top_blocks(list(find_blocks(model)), count)
        self.rate = _suited_rate(self.blocks, self.width)
        self.module = self._trainable(model)
        self.shards: Shards | None = None

    def _trainable(self, model: Any) -> nn.Module:
        return nn.ModuleList(self.blocks).requires_grad_(True)

    def _all_blocks(self) -> list[nn.Module]:
        return self.blocks

    def place(self, head: nn.Module, device: torch.device, sharded: bool) -> "Shards | None":
        """From the checkpoint's file to fp32 on the device, with the value `head`."""
        if sharded:
            from collab_rlhf.agents.sharding import Shards  # which takes a second to import

            self.shards = Shards(self.module, self._all_blocks(), head, device)
        else:
            for weight in (*self.module.parameters(), *head.parameters()):
                weight.data = weight.data.to(device, torch.float32, copy=True)
        for layer in self.module.modules():
            for name, buffer in layer.named_buffers(recurse=False):
                setattr(layer, name, buffer.to(device, copy=True))
        return self.shards

    def _match(self, base: Backbone) -> None:
        if Speedup.PACKING not in base.speedups:
            use_own_attention(self.module, False)
        if self.shards and (Speedup.PADDING not in base.speedups or base.rope_switch):
            raise InputError(
                f"{self.name!r} takes a pass for each length of prompt, so processes that shard it "
                "could not keep in step. Launch without FSDP."
            )

    def _learning(self, block: nn.Module, checkpointing: bool) -> nn.Module:
        view = recomputed(block) if checkpointing else block
        return self.shards.gathering(block, view) if self.shards else view

    def _whole(self, module: nn.Module) -> nn.Module:
        return self.shards.whole(module) if self.shards else module

    def trained(self, base: Backbone, checkpointing: bool) -> Backbone:
        self._match(base)
        return base.with_top([self._learning(block, checkpointing) for block in self.blocks])

    def reference(self, base: Backbone) -> Backbone:
        return base.with_top(base.blocks[-len(self.blocks) :])

    def snapshot(self, base: Backbone) -> Backbone:
        return base.with_top([base.frozen(self._whole(block)) for block in self.blocks])

    def _base_model(self) -> Any:
        loading.require_revision(self.name, self.revision)
        return loading.load_plain(self.name, loading.language_model_class(self.name))

    def _top_of(self, model: Any) -> nn.ModuleList:
        return nn.ModuleList(list(find_blocks(model))[-len(self.blocks) :])

    def plain_model(self, weights: Weights | None = None) -> Any:
        model = self._base_model()
        self._top_of(model).load_state_dict(weights or self.module.state_dict())
        return model


class Adapters(TopBlocks):
    """LoRA on every linear layer of the top blocks. It holds no weight but the adapters'."""

    def __init__(self, name: str, count: int | None, rank: int, in_4bit: bool) -> None:
        self.rank, self.in_4bit = rank, in_4bit
        super().__init__(name, count)
        self.rate *= (self.width / rank) ** 0.5  # for as large a step as the whole matrix takes

    def _config(self, model: Any) -> Any:
        import peft

        top = {layer for block in self._top_of(model) for layer in _linear_layers(block)}
        # Two adapters could not both be merged into one weight.
        uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
        layers = {
            name: layer
            for name, layer in model.named_modules()
            if layer in top and uses[id(layer.weight)] <= 1 and adapters.takes_lora(model, name)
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
        for layer in top.modules():
            for name, weight in list(layer.named_parameters(recurse=False)):
                if not weight.requires_grad:
                    layer.register_parameter(name, None)
        return top

    def place(self, head: nn.Module, device: torch.device, sharded: bool) -> "Shards | None":
        if sharded:
            log.warning("Nothing is sharded: adapters are small, and each process generates.")
        return super().place(head, device, False)

    def _on(self, base: Backbone, change: lora.Change) -> list[nn.Module]:
        pairs = zip(base.blocks[-len(self.blocks) :], self.blocks, strict=True)
        return [lora.with_adapters(frozen, ours, change) for frozen, ours in pairs]

    def trained(self, base: Backbone, checkpointing: bool) -> Backbone:
        blocks = self._on(base, lora.adapted)
        return base.with_top([self._learning(block, checkpointing) for block in blocks])

    def snapshot(self, base: Backbone) -> Backbone:
        """Merged, if another copy of these blocks is easily held."""
        size = lora.frozen_bytes(nn.ModuleList(base.blocks[-len(self.blocks) :]))
        merge = size <= MAX_MERGED_SHARE * spare_memory(base.compute.device)
        change = functools.partial(lora.as_it_is_now, compute=base.compute, merge=merge)
        return base.with_top(self._on(base, change))

    def _base_model(self) -> Any:
        if not self.in_4bit:
            return super()._base_model()
        loading.require_revision(self.name, self.revision)
        model_class = loading.language_model_class(self.name)
        return loading.load_stored(self.name, model_class, in_4bit=True).dequantize().float()

    def peft_model(self) -> Any:
        import peft

        model = self._base_model()
        wrapped = peft.get_peft_model(model, self._config(model))
        wrapped.active_peft_config.base_model_name_or_path = self.name
        top = self._top_of(model)
        top.load_state_dict(top.state_dict() | self.module.state_dict())
        return wrapped.eval()

    def adapter(self) -> Any:
        """With any adapter that the run began from, so that it applies to a plain model."""
        if not adapters.base_of(self.name):
            return self.peft_model()
        first = loading.load_adapted(self.name, loading.language_model_class(self.name), "first")
        return adapters.stacked(first, self.peft_model())

    def plain_model(self, weights: Weights | None = None) -> Any:
        return self.peft_model().merge_and_unload()


class Everything(TopBlocks):
    """Embeddings, the output head and an encoder too. No trunk is left to reuse."""

    key = "network"

    def __init__(self, name: str) -> None:
        super().__init__(name, None)
        self.rate /= 2  # as many weights again, or more, move beside the blocks

    def _trainable(self, model: Any) -> nn.Module:
        return model.requires_grad_(True)

    def _all_blocks(self) -> list[nn.Module]:
        return every_block(self.module)

    def trained(self, base: Backbone, checkpointing: bool) -> Backbone:
        self._match(base)
        blocks = {block: self._learning(block, checkpointing) for block in self._all_blocks()}
        return base.with_every_weight_of(rebuilt(self.module, blocks.get), frozen=False)

    def snapshot(self, base: Backbone) -> Backbone:
        # A block at a time, so that no process holds them all in fp32.
        blocks = {block: base.frozen(self._whole(block)) for block in self._all_blocks()}
        model = self._whole(rebuilt(self.module, blocks.get))
        return base.with_every_weight_of(model, frozen=True)

    def plain_model(self, weights: Weights | None = None) -> Any:
        model = self._base_model()
        model.load_state_dict(weights or self.module.state_dict())
        return model
