"""One trial of TRL's GRPO on a job of the suite, evaluated as ours are."""

import dataclasses
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jobs
import peer_setup
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from collab_rlhf.agents.monitoring.evaluation import Evaluator
from collab_rlhf.envs import make_env
from collab_rlhf.experiments.runs.subjects import frozen

EVERY = 15  # optimiser steps between evaluations

trial = jobs.Trial(**json.loads(sys.argv[1]))
job, settings = (
    jobs.job(trial.job, trial.pairs, Path(json.loads(sys.argv[2]))),
    dict(trial.settings),
)
env, curve = make_env(**job.arguments), []
rank, blocks = settings.pop("lora_rank", 0), settings.pop("train_blocks", 0)
responses, micro_batch = settings.pop("n_episodes", 64), settings.pop("micro_batch", 16)
model = AutoModelForCausalLM.from_pretrained(job.arguments["model"], dtype=peer_setup.DTYPE)
if blocks:  # in fp32, since bf16 would lose the updates
    model.requires_grad_(False).model.layers[-blocks:].float().requires_grad_(True)


class Evaluating(TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.spent, self.resumed, self.steps = 0.0, time.monotonic(), 0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.spent += time.monotonic() - self.resumed
        is_last = control.should_training_stop = self.spent >= 60 * trial.minutes
        if is_last or state.global_step % EVERY == 0:
            with tempfile.TemporaryDirectory() as folder:
                trainer.save_model(folder)
                evaluator = Evaluator(frozen(folder, "auto"), None, env.text_env, env.scorer)
                self.result = evaluator(
                    trial.split, jobs.FINAL_EPISODES if is_last else trial.episodes
                )
            curve.append(
                [round(self.spent), self.steps, round(job.figure(self.result.metrics()), 3)]
            )
        self.resumed = time.monotonic()


def reward(completion_ids: list[list[int]], **arguments: Any) -> list[Any]:
    watch.steps += sum(map(len, completion_ids))
    return env.scorer(**arguments)


rows = [
    {"prompt": [{"role": "user", "content": prompt.content}], **prompt.columns}
    for prompt in env.text_env.prompts.train
]
config = GRPOConfig(
    **peer_setup.arguments() | {"num_generations": 4, "lr_scheduler_type": "constant"} | settings,
    per_device_train_batch_size=micro_batch,
    gradient_accumulation_steps=responses // micro_batch,
    max_steps=10_000,
    disable_dropout=True,
    seed=trial.seed,
)
trainer = GRPOTrainer(
    model,
    reward,
    config,
    Dataset.from_list(rows),
    callbacks=[watch := Evaluating()],
    peft_config=LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear") if rank else None,
)
trainer.train()
record = {"threads": torch.get_num_threads(), "responses": trainer.state.global_step * responses}
record |= {"curve": curve, "final": watch.result.metrics()}
record["samples"] = [sample.shown for sample in watch.result.samples[:6]]
print(json.dumps(dataclasses.asdict(trial) | record))
