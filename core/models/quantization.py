"""Frozen weights in 4 bits, by `bitsandbytes`."""

import importlib.util
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from collab_rlhf.errors import InputError


def is_quantized(config: Any) -> bool:
    """Whether the checkpoint itself holds 4-bit weights."""
    settings = getattr(config, "quantization_config", None) or {}
    return bool(dict(settings).get("load_in_4bit") or dict(settings).get("_load_in_4bit"))


def loading_options(config: Any) -> dict[str, Any]:
    """QLoRA's format, for `from_pretrained`."""
    if importlib.util.find_spec("bitsandbytes") is None:
        raise InputError("A 4-bit model needs `bitsandbytes`. Install it with pip.")
    if is_quantized(config):
        return {}
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    return {"quantization_config": nf4}


def is_packed(weight: Tensor) -> bool:
    return hasattr(weight, "quant_state")


def dense(weight: Any) -> Tensor:
    if not is_packed(weight):
        return weight
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data, weight.quant_state)


def multiply_in(module: nn.Module, dtype: torch.dtype) -> None:
    layer: Any
    for layer in module.modules():
        if is_packed(getattr(layer, "weight", None)):  # type: ignore[arg-type]
            layer.compute_dtype, layer.compute_type_is_set = dtype, True
            # Its faster layout for CPUs has no backward pass.
            layer.support_avx512bf16_for_cpu = False
