"""TRL's GRPO on a `LongWork`."""

from typing import Any

import peer_setup
from datasets import Dataset
from long_work import TOOL_OUTPUT, LongWork, Meter, arbitrary
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

work, meter = LongWork.from_argv(), Meter()
settings = dict(work.peer)
tokenizer = AutoTokenizer.from_pretrained(work.model, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(
    work.model, dtype=peer_setup.DTYPE, attn_implementation="sdpa"
)


class Clock(TrainerCallback):
    def on_step_end(self, *_: Any, **__: Any) -> None:
        meter.mark()
        trainer.generation_config.max_new_tokens = work.new_tokens


def reward(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
    if work.turns == 1:
        meter.lengths.append(list(map(len, completion_ids)))
    return arbitrary(completions)


def turns(prompts: list[Any], trainer: GRPOTrainer) -> dict[str, Any]:
    """TRL's tool loop generates like this, but refuses SmolLM2's template."""
    starts = trainer._tokenize_prompts(prompts)[0]
    reply = f"\n<|im_start|>user\n{TOOL_OUTPUT}<|im_end|>\n<|im_start|>assistant\n"
    completions: list[list[int]] = [[] for _ in starts]
    masks: list[list[int]] = [[] for _ in starts]
    for turn in range(1, work.turns + 1):
        histories = [start + own for start, own in zip(starts, completions, strict=True)]
        written = trainer._generate_single_turn(histories, None, 1)[0]
        for own, mask, ids in zip(completions, masks, written, strict=True):
            end = "" if ids[-1] == tokenizer.eos_token_id else tokenizer.eos_token
            answer = tokenizer(end + reply).input_ids if turn < work.turns else []
            own += ids + answer
            mask += [1] * len(ids) + [0] * len(answer)
    meter.lengths.append(list(map(sum, masks)))
    return {
        "prompt_ids": starts,
        "completion_ids": completions,
        "logprobs": None,
        "env_mask": masks,
    }


micro_batch = settings.pop("micro_batch")
config = GRPOConfig(
    **peer_setup.arguments() | settings,
    transformers_continuous_batching_config=peer_setup.CONTINUOUS_BATCHING,
    beta=0.0,
    num_generations=work.group_size,
    per_device_train_batch_size=micro_batch,
    gradient_accumulation_steps=work.groups * work.group_size // micro_batch,
    max_steps=work.rollouts + 1,
    max_completion_length=work.new_tokens,
    learning_rate=work.learning_rate,
    shuffle_dataset=False,
    disable_dropout=True,
)
trainer = GRPOTrainer(
    model,
    reward_funcs=reward,
    args=config,
    train_dataset=Dataset.from_dict({"prompt": work.rows()}),
    processing_class=tokenizer,
    callbacks=[Clock()],
    peft_config=LoraConfig(
        r=work.lora_rank, lora_alpha=work.lora_rank, target_modules="all-linear"
    ),
    rollout_func=turns if work.turns > 1 else None,
)
trainer.generation_config.max_new_tokens = work.warm_up_tokens or work.new_tokens
trainer.train()
meter.report()
