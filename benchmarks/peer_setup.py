"""TRL's fastest honest settings, shared by its benchmarks."""

import tempfile
import time
from typing import Any

import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from work import Work

CUDA = torch.cuda.is_available()
BF16 = CUDA or torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
DTYPE = torch.bfloat16 if BF16 else torch.float32
CONTINUOUS_BATCHING = {"max_memory_percent": 0.5 if CUDA else 0.1}


def arguments() -> dict[str, Any]:
    return {
        "output_dir": tempfile.mkdtemp(),
        "use_cpu": not CUDA,
        "bf16": BF16,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
    }


def load(model_class: Any, name: str, work: Work) -> Any:
    """Whole in bf16, with the embeddings frozen as ours are."""
    model = model_class.from_pretrained(name, dtype=DTYPE, attn_implementation=work.attention)
    for embedding in (part for part in model.modules() if isinstance(part, torch.nn.Embedding)):
        embedding.requires_grad_(False)
    return model


def policy_and_tokenizer(work: Work) -> tuple[Any, Any]:
    tokenizer = AutoTokenizer.from_pretrained(work.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return load(AutoModelForCausalLM, work.model, work), tokenizer


def lora(model: Any, work: Work, task: str | None = "CAUSAL_LM") -> LoraConfig | None:
    if work.top_blocks is None:
        return None
    depth = model.config.num_hidden_layers
    top = list(range(depth - work.top_blocks, depth))
    return LoraConfig(r=16, lora_alpha=32, layers_to_transform=top, task_type=task)


class Clock(TrainerCallback):
    """Notes the time after every `steps`-th step."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.times: list[float] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % self.steps == 0:
            if CUDA:
                torch.cuda.synchronize()
            self.times.append(time.perf_counter())
