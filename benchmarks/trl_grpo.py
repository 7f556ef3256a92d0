"""Today's TRL's GRPO on one piece of work."""

from typing import Any

import peer_setup
from datasets import Dataset
from transformers import AutoModelForSequenceClassification
from trl import GRPOConfig, GRPOTrainer
from work import Work


def steps_per_rollout(work: Work) -> int:
    return work.responses // work.minibatch * work.epochs


def trainer(
    work: Work, reward: Any, callback: Any, master_weights: bool = False, **settings: Any
) -> GRPOTrainer:
    """Weights in bf16 are fastest, but lose small updates. `master_weights` keeps them in fp32."""
    policy, tokenizer = peer_setup.policy_and_tokenizer(work)
    if master_weights:
        policy.float()
    config = GRPOConfig(
        **peer_setup.arguments() | {"num_generations": 4, "beta": 0.03} | settings,
        per_device_train_batch_size=work.minibatch,
        generation_batch_size=work.responses,
        num_iterations=work.epochs,
        max_steps=work.rollouts * steps_per_rollout(work),
        max_completion_length=work.new_tokens,
        generation_kwargs={"min_new_tokens": work.new_tokens},
        model_init_kwargs={"dtype": peer_setup.DTYPE, "attn_implementation": work.attention},
        disable_dropout=True,
    )
    return GRPOTrainer(
        policy,
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": work.texts()}),
        processing_class=tokenizer,
        callbacks=[callback],
        peft_config=peer_setup.lora(policy, work),
    )


if __name__ == "__main__":
    work = Work.from_argv()
    clock = peer_setup.Clock(steps_per_rollout(work))
    reward = peer_setup.load(AutoModelForSequenceClassification, work.reward_model, work)
    trainer(work, reward, clock).train()
    work.report(clock.times)
