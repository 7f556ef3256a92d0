"""What `commands.py` compares with: `transformers.pipeline` for scoring, and TRL for the rest."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import pipeline

command, file, judge_name, *more = sys.argv[1:]
rows = [json.loads(line) for line in Path(file).read_text(encoding="utf-8").splitlines()]
bf16 = torch.cuda.is_available() or torch.cpu._is_avx512_bf16_supported()
judge = pipeline("text-classification", judge_name, dtype=torch.bfloat16 if bf16 else torch.float32)


def positive(texts: list[str]) -> list[float]:
    """In batches of similar length, which is the pipeline's fastest."""
    order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
    verdicts = judge([texts[index] for index in order], batch_size=16, truncation=True)
    found = dict(zip(order, verdicts, strict=True))
    return [
        found[i]["score"] * (-1) ** (found[i]["label"] != "POSITIVE") for i in range(len(texts))
    ]


def reward(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    return positive([p + c for p, c in zip(prompts, completions, strict=True)])


def grpo(model: str, evaluated: int) -> Any:
    import peer_setup
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    config = GRPOConfig(
        **peer_setup.arguments(),
        beta=0.03,
        max_steps=1,
        num_generations=4,
        num_generations_eval=1,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=min(64, evaluated),
        max_completion_length=24,
        generation_kwargs={"min_new_tokens": 24},
        model_init_kwargs={"dtype": peer_setup.DTYPE},
    )
    prompts = Dataset.from_list(rows)
    held_out = prompts.select(index % len(rows) for index in range(evaluated))
    return GRPOTrainer(model, reward, config, train_dataset=prompts, eval_dataset=held_out)


if command == "score":
    print(json.dumps([s > 0 for s in positive([row["prompt"] + row["response"] for row in rows])]))
elif command == "train":
    grpo(more[0], 1).train()
else:
    grpo(more[0], int(more[1])).evaluate()
