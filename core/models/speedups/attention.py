"""This package's entry in Transformers' table of attention functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

ATTENTION = "collab_rlhf_sdpa"

# From a layer's index, its [batch, heads, tokens, width] queries, keys and values, and the scale of
# their products, to its [batch, tokens, heads, width] output. It knows which tokens see which.
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]


def key_centre(keys: Tensor) -> Tensor:
    """Taken off every key, it changes no softmax. Scores are then near 0, where bf16 is fine enough
    even for a model whose keys have a large bias, as Qwen2's do.
    """
    return keys.detach().mean(-2, keepdim=True)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    attend: Attend | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    if attend is not None:
        if kwargs.get("sliding_window") or kwargs.get("softcap"):
            raise NotImplementedError("Only plain causal attention can be replaced.")
        return attend(module.layer_idx, query, key, value, scale), None
    if query.device.type != "cpu":
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)
    if (bias := kwargs.get("position_bias")) is not None:
        kwargs["position_bias"] = bias.float()
    with torch.autocast("cpu", enabled=False):  # on short rows, its kernel is faster in fp32
        return sdpa_attention_forward(
            module, query.float(), key.float(), value.float(), *args, **kwargs
        )


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)


def use_own_attention(module: nn.Module, wanted: bool = True) -> None:
    """Switch between this package's attention and PyTorch's, where a model has the choice."""
    for part in module.modules():
        config: Any = getattr(part, "config", None)
        now = getattr(config, "_attn_implementation", None)
        has_choice = isinstance(part, PreTrainedModel) and part._can_set_attn_implementation()
        if wanted and has_choice and now == "sdpa":
            config._attn_implementation_internal = ATTENTION  # its parts' configs may differ
        elif not wanted and now == ATTENTION:
            config._attn_implementation_internal = "sdpa"
