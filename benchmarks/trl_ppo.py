"""TRL 1.12's PPO on one piece of work."""

import peer_setup
from datasets import Dataset
from peft import inject_adapter_in_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from trl.experimental.ppo import PPOConfig, PPOTrainer
from work import Work

work = Work.from_argv()
policy, tokenizer = peer_setup.policy_and_tokenizer(work)
reward_model = peer_setup.load(AutoModelForSequenceClassification, work.reward_model, work)
value_model = peer_setup.load(AutoModelForSequenceClassification, work.reward_model, work)
adapter = peer_setup.lora(policy, work)
if adapter:
    inject_adapter_in_model(peer_setup.lora(value_model, work, task=None), value_model)
    value_model.score.requires_grad_(True)

prompts = Dataset.from_dict({"input_ids": tokenizer(work.texts()).input_ids})
minibatches = work.responses // work.minibatch
config = PPOConfig(
    **peer_setup.arguments(),
    per_device_train_batch_size=work.minibatch,
    gradient_accumulation_steps=minibatches,
    num_mini_batches=minibatches,
    num_ppo_epochs=work.epochs,
    total_episodes=work.responses * work.rollouts,
    local_rollout_forward_batch_size=work.responses,
    response_length=work.new_tokens,
    temperature=1.0,
    num_sample_generations=0,
)
clock = peer_setup.Clock(1)
PPOTrainer(
    config,
    tokenizer,
    policy,
    None if adapter else peer_setup.load(AutoModelForCausalLM, work.model, work),
    reward_model,
    prompts,
    value_model,
    eval_dataset=prompts,
    callbacks=[clock],
    peft_config=adapter,
).train()
work.report(clock.times)
