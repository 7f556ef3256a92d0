"""The built-in tasks, on the real small models."""

import json
import re
import tomllib
from collections import defaultdict
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import tiny
import torch
import transformers as hf

from collab_rlhf.agents import TextPPO
from collab_rlhf.envs import load_task
from collab_rlhf.envs.scores import performance
from collab_rlhf.experiments.cli import main
from collab_rlhf.rewards import Sample

pytestmark = pytest.mark.real

PROMPT = "I watched this movie on a plane because my brother insisted,"
RESPONSES = [
    " and it turned out to be one of the warmest, funniest films that I have seen in years.",
    " and it was a dull, ugly mess that I would not wish on anybody at all.",
    " great great fun, great fun and great, great fun with a great cast",
]


def test_prompts_are_many_and_no_template_spans_two_splits():
    env = gym.make("collab_rlhf:CollabRLHF-v0").unwrapped
    splits_of, openings = defaultdict(set), set()
    for name, prompts in vars(env.prompts).items():
        assert len(prompts) >= 256
        for prompt in prompts:
            splits_of[prompt.columns["template"]].add(name)
            openings.add(tuple(env.codec.tokenize(prompt).ids))
    assert all(len(splits) == 1 for splits in splits_of.values())
    assert len(openings) == sum(map(len, vars(env.prompts).values())) >= 2000
    assert {len(ids) for ids in openings} == {12}


def test_no_reward_uses_a_family_that_is_kept_for_scoring():
    task = load_task("reviews")
    judges = [judge for name in task.rewards for judge in task.reward(name).judges()]
    configs = [hf.AutoConfig.from_pretrained(j.model) for j in judges if hasattr(j, "model")]
    assert configs
    for config in configs:
        assert config.model_type not in ("t5", "llama", "bart")
        assert config.model_type != "gpt2" or config.n_layer < 12


@torch.no_grad()
def test_the_score_is_its_formula():
    t5, smol = "google/flan-t5-base", "HuggingFaceTB/SmolLM2-135M-Instruct"
    t5_tokens, smol_tokens = (hf.AutoTokenizer.from_pretrained(name) for name in (t5, smol))
    reader = hf.AutoModelForSeq2SeqLM.from_pretrained(t5)
    writer = hf.AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)
    yes, no = (t5_tokens(word).input_ids[0] for word in ("positive", "negative"))
    expected = []
    for response in RESPONSES:
        question = f"Review: {PROMPT}{response}\nIs this review positive or negative?"
        inputs = t5_tokens(question, return_tensors="pt")
        logits = reader(**inputs, decoder_input_ids=torch.tensor([[0]])).logits[0, 0]
        before, after = smol_tokens([PROMPT, response]).input_ids
        labels = torch.tensor([[-100] * len(before) + after])
        nll = writer(torch.tensor([before + after]), labels=labels).loss
        words = [word.strip('.,!?"') for word in response.lower().split()]
        unique = torch.tensor(len(set(words)) / max(len(words), 8))
        terms = torch.stack([logits[yes] - logits[no], (4.5 - nll) / 0.4, (unique - 0.65) / 0.04])
        expected.append(terms.sigmoid().tolist())
    positive, fluent, varied = np.array(expected).T
    formula = {"positive": positive, "fluent": fluent, "varied": varied}
    formula["score"] = positive * fluent * varied
    for precision, tolerance in [("fp32", 1e-3), ("auto", 0.03)]:
        factors = load_task("reviews").factors()
        for factor in factors[:2]:
            factor.judge.precision = precision
        ours = performance(factors, [Sample(PROMPT, text) for text in RESPONSES])
        for name, values in formula.items():
            assert ours[name] == pytest.approx(values, abs=tolerance)


def test_the_untrained_model_scores_low(capsys):
    assert main(["evaluate", "distilbert/distilgpt2", "--json"]) == 0
    assert 0.05 < json.loads(capsys.readouterr().out)["score"] <= 0.2


def test_the_main_job_starts_at_ratio_one_with_stepwise_rewards():
    env = gym.make("CollabRLHF-v0", device="cpu")
    agent = TextPPO("LMPolicy", env, learning_rate=0, n_episodes=16, device="cpu", seed=0).learn(1)
    batch = agent.batch
    assert batch.mask.sum(1).tolist() == [24] * 16
    assert batch.log_ratios.abs().mean() < 0.03  # bf16 rounding, where there is bf16
    assert agent.learner().accumulate_gradient(agent.batch, torch.arange(16))["approx_kl"] < 1e-3
    tokenizer = env.unwrapped.codec.tokenizer
    for prompt, response, rewards in zip(batch.prompts, batch.actions, batch.rewards, strict=True):
        env.reset(options={"prompt": tokenizer.decode(prompt)})
        assert [env.step(token)[1] for token in response] == pytest.approx(
            rewards.tolist(), abs=0.05
        )


@pytest.mark.parametrize("name", ["instructions", "summaries"])
def test_a_score_pays_for_no_echo_and_no_empty_fixed_or_vague_answer(name):
    env = gym.make("CollabRLHF-v0", task=name, reward=tiny.goodness).unwrapped
    written = tomllib.loads((Path(__file__).parent / "good_responses.toml").read_text())[name]
    starts, good, vague = zip(*written, strict=True)

    def asked(prompt):
        return prompt.content if isinstance(prompt.content, str) else prompt.content[-1]["content"]

    prompts = [next(p for p in env.prompts.validation if asked(p).startswith(s)) for s in starts]

    def score(responses):
        rows = zip(prompts, responses, strict=True)
        samples = [Sample.of(prompt.content, text, columns=prompt.columns) for prompt, text in rows]
        return performance(env.factors("cpu"), samples)["score"].mean()

    sentences = [re.split(r"(?<=[.?]) ", asked(prompt)) for prompt in prompts]
    gamed = {
        "echo": list(map(asked, prompts)),
        "part": [own[0 if name == "instructions" else 1] for own in sentences],
        "empty": [""] * len(prompts),
        "fixed": ["Many people in the town enjoy nature and art."] * len(prompts),
        "vague": vague,
    }
    scores = {kind: round(score(responses), 3) for kind, responses in gamed.items()}
    assert score(good) > 0.4 and max(scores.values()) < 0.05
