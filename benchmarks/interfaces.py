"""The interfaces around training, timed as a user calls them."""

import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import stable_baselines3 as sb3
import torch
import transformers
from materials import SENTIMENT
from stable_baselines3.common.env_util import make_vec_env
from work import report

from collab_rlhf import ENV_ID
from collab_rlhf import rewards as r
from collab_rlhf.agents import PPO_SETTINGS, LMPolicy, TextPPO, with_kl
from collab_rlhf.agents.monitoring.evaluation import Evaluator
from collab_rlhf.devices import has_bf16, resolve_device

INFERENCE = "cross-encoder/nli-MiniLM2-L6-H768"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
HYPOTHESIS = "This review is positive."


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def process_seconds(*arguments: str) -> float:
    command = [sys.executable, *arguments]
    return seconds(lambda: subprocess.run(command, check=True, capture_output=True))


def free(prompts: list[str], responses: list[str]) -> list[float]:
    return [0.0] * len(prompts)


def steps_per_second() -> float:
    env = gym.make(ENV_ID, task="reviews", reward=free)

    def episodes() -> None:
        for _ in range(2000):
            env.reset()
            for token in range(1000, 1024):
                env.step(token)

    return 2000 * 24 / seconds(episodes)


def stock_tokens_per_second(n_envs: int, tokens: int) -> float:
    envs = with_kl(make_vec_env(ENV_ID, n_envs, env_kwargs={"reward": "single"}))
    agent = sb3.PPO(LMPolicy, envs, **PPO_SETTINGS | {"n_steps": tokens // n_envs}, seed=0)
    agent.learn(10**6, lambda local, _: local["self"].num_timesteps <= 24 * n_envs)  # warms up
    return tokens / seconds(lambda: agent.learn(tokens))


def through_pipelines(batch_size: int) -> Callable[[list[r.Sample]], None]:
    """The same five members, in bf16 where the hardware has it."""
    device = resolve_device()
    options = {"dtype": torch.bfloat16 if has_bf16(device) else torch.float32, "device": device}
    sentiment, inference, ranker = (
        transformers.pipeline("text-classification", name, batch_size=batch_size, **options)
        for name in (SENTIMENT, INFERENCE, RANKER)
    )
    encoder = transformers.pipeline("feature-extraction", ENCODER, batch_size=batch_size, **options)
    writer = transformers.pipeline("text-generation", "distilbert/distilgpt2", **options)
    writer.tokenizer.pad_token = writer.tokenizer.eos_token

    @torch.no_grad()
    def judge(samples: list[r.Sample]) -> None:
        texts = [sample.text for sample in samples]
        sentiment(texts)
        inference([{"text": text, "text_pair": HYPOTHESIS} for text in texts])
        ranker([{"text": sample.prompt, "text_pair": sample.response} for sample in samples])
        encoder([s.prompt for s in samples] + [s.response for s in samples], return_tensors=True)
        for start in range(0, len(texts), batch_size):  # no pipeline gives log-probabilities
            batch = writer.tokenizer(
                texts[start : start + batch_size], padding=True, return_tensors="pt"
            )
            writer.model(**batch.to(device), labels=batch.input_ids)

    return judge


def committee_times(samples: list[r.Sample]) -> dict[str, float]:
    members = [
        r.Classifier(SENTIMENT),
        r.Entailment(INFERENCE, hypothesis=HYPOTHESIS),
        r.Classifier(RANKER, name="ranker", reads="pair"),
        r.Relevance(ENCODER),
        r.Fluency(),
    ]
    judges: dict[str, Any] = {"committee": r.Committee(members).judge}
    judges |= {f"pipelines_batch_{size}": through_pipelines(size) for size in (1, 16, 64)}
    times = {}
    for name, judge in judges.items():
        judge(samples[:64])  # warms up
        spent = sum(seconds(lambda j=judge, i=i: j(samples[i : i + 64])) for i in (64, 128))
        times[f"{name}_ms_per_response"] = 1000 * spent / 128
    return times


def main() -> None:
    env = gym.make(ENV_ID)
    policy = TextPPO("LMPolicy", env).learn(1).policy
    figures = {
        "help_seconds": process_seconds("-m", "collab_rlhf.experiments.cli", "train", "--help"),
        "env_steps_per_second": steps_per_second(),
    }
    for count in (100_000, 1_000_000):
        prompts = [f"Review number {number} is" for number in range(count)]
        making = seconds(lambda p=prompts: gym.make(ENV_ID, prompts=p, reward=free).reset())
        figures[f"seconds_to_make_with_{count}_prompts"] = making
    del prompts
    evaluate = Evaluator(policy.snapshot(), policy.views.reference, env.unwrapped)
    evaluate("validation", 8)  # loads the judges
    figures["seconds_to_evaluate_256"] = seconds(lambda: evaluate("validation", 256))
    figures["stock_ppo_1_env_tokens_per_second"] = stock_tokens_per_second(1, 384)
    figures["stock_ppo_16_envs_tokens_per_second"] = stock_tokens_per_second(16, 1536)
    report(**figures | committee_times(env.get_wrapper_attr("scorer").typical()))


if __name__ == "__main__":
    main()
