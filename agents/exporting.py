"""Writing a policy for Transformers or `peft`, with a note of the model that it began as."""

from pathlib import Path
from typing import Any

import torch

from collab_rlhf.agents.policy import LMPolicy
from collab_rlhf.agents.trained_parts import Adapters
from collab_rlhf.data import files
from collab_rlhf.errors import InputError, unknown
from collab_rlhf.models import loading

FORMAT_VERSION = 1
ORIGIN = "base_model.json"
SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def export(
    policy: LMPolicy,
    folder: Path,
    adapter: bool = False,
    dtype: str = "auto",
    weights: dict[str, torch.Tensor] | None = None,
) -> None:
    """`weights` are the trained ones, where they had to be gathered."""
    if adapter and not policy.settings.lora_rank:
        raise InputError("There is no adapter: the policy was trained without --lora-rank.")
    if dtype not in (choices := ["auto", *SHORT_NAMES, *SHORT_NAMES.values()]):
        raise unknown("dtype", dtype, choices)
    with files.new_folder_at(folder) as draft:
        base, part = policy.model_name, policy.part
        model = (
            part.adapter() if adapter and isinstance(part, Adapters) else part.plain_model(weights)
        )
        if dtype != "auto":
            _cast(model, getattr(torch, SHORT_NAMES.get(dtype, dtype))).save_pretrained(draft)
        elif adapter:
            model.save_pretrained(draft)
        else:
            _save_exactly(model, loading.load_config(base).dtype, draft)
        loading.plain_tokenizer(base).save_pretrained(draft)
        origin = {"version": FORMAT_VERSION, "name": base, "revision": loading.revision(base)}
        files.write_json(draft / ORIGIN, origin)


def _cast(model: Any, dtype: torch.dtype) -> Any:
    if not all(weight.isfinite().all() for weight in model.to(dtype).parameters()):
        raise InputError(f"The model has weights that are too large for {dtype}.")
    return model


def _save_exactly(model: Any, narrow: torch.dtype | None, folder: Path) -> None:
    """Most of an update is smaller than bf16's rounding, so the trained weights stay in fp32."""
    for weight in model.parameters() if narrow in (torch.bfloat16, torch.float16) else ():
        if torch.equal((narrowed := weight.data.to(narrow)).float(), weight.data):
            weight.data = narrowed
    model.save_pretrained(folder)
    model.config.dtype = torch.float32  # which is what Transformers then loads it in
    model.config.save_pretrained(folder)
