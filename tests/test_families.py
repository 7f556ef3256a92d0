"""Tiny models of many families, each against Transformers' own forward pass."""

import functools

import families
import pytest
import torch
from test_generation import ENDING, PROMPTS, frozen, seeded

from collab_rlhf import InputError
from collab_rlhf.agents.batch import Batch
from collab_rlhf.models.head import Sampling
from collab_rlhf.models.speedups import attention as attention_module
from collab_rlhf.models.speedups.kinds import Speedup
from collab_rlhf.sampling.generation import generate, token_log_probs
from collab_rlhf.tokens import padded, unpadded

DENSE = "mistral gemma2 phi3 falcon bloom opt gptj gpt_neo cohere2 granite"
EXPERTS = "mixtral qwen3_moe gpt_oss deepseek_v3 llama4_text"
HYBRID = "qwen3_5_text lfm2 granitemoehybrid jamba zamba2 falcon_h1"
RECURRENT = "mamba rwkv recurrent_gemma"
SHARED_KEYS = "gemma3n_text gemma4_text"
MULTIMODAL = "gemma3 qwen3_5 qwen3_vl llava"
ENCODER_DECODER = "t5gemma bart"
DEEP_HEAD = "roberta modernbert-decoder"
KINDS = (DENSE, EXPERTS, HYBRID, RECURRENT, SHARED_KEYS, MULTIMODAL, ENCODER_DECODER, DEEP_HEAD)
FAMILIES = " ".join(KINDS).split()


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    return functools.cache(lambda family: families.save(tmp_path_factory.mktemp(family), family))


@torch.no_grad()
def plain_log_probs(model, prompt, response):
    """Each token from a pass over what came before it, and nothing else."""
    values = []
    for step, token in enumerate(response):
        inputs = {"input_ids": torch.tensor([prompt + response[:step]])}
        if model.config.is_encoder_decoder:
            start = model.generate(torch.tensor([prompt]), max_new_tokens=1, use_cache=False)[0, 0]
            written = torch.tensor([[start, *response[:step]]])
            inputs = {"input_ids": torch.tensor([prompt]), "decoder_input_ids": written}
        values.append(model(**inputs, use_cache=False).logits[0, -1].log_softmax(0)[token])
    return torch.stack(values)


def assert_plain(model, written, *log_probs):
    actions = written.actions if isinstance(written, Batch) else written.responses
    rows = zip(unpadded(written.prompts[:3]), unpadded(actions[:3]), strict=True)
    for row, (prompt, response) in enumerate(rows):
        expected = plain_log_probs(model, prompt, response)
        for ours in log_probs:
            torch.testing.assert_close(ours[row, : len(response)], expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_sampling_and_learning_are_the_plain_models(saved, family):
    name, model = saved(family)
    base = frozen(name)
    backbone = base.with_top(base.blocks[-2:])
    for static in (False, True):
        prompts = padded(PROMPTS, left=True)
        written = generate(backbone, prompts, 7, ENDING, seeded(), static=static)
        hidden = backbone.hidden(written.prompts, written.responses, written.trunk)
        learnt = token_log_probs(backbone, hidden, written.responses, ENDING)
        assert_plain(model, written, written.log_probs, learnt)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "granitemoehybrid", "t5gemma"])
def test_these_keep_the_static_cache(saved, family):
    assert Speedup.STATIC_CACHE in frozen(saved(family)[0]).speedups


@pytest.mark.parametrize("lengths", [(3, 9), (9, 11, 12), (4, 20), (13, 20)])
def test_long_rope_is_right_on_both_sides_of_its_switch(saved, lengths):
    name, model = saved("phi3")
    prompts = padded([list(range(4, 4 + length)) for length in lengths], left=True)
    never_ending = Sampling()
    written = generate(frozen(name), prompts, 6, never_ending, seeded())
    hidden = frozen(name).hidden(written.prompts, written.responses)
    learnt = token_log_probs(frozen(name), hidden, written.responses, never_ending)
    assert_plain(model, written, written.log_probs, learnt)


@pytest.mark.parametrize("part", [{}, {"lora_rank": 2}], ids=["top", "lora"])
@pytest.mark.parametrize("family", FAMILIES)
def test_it_trains_and_what_it_samples_is_what_it_exports(
    make_agent, make_env, saved, family, part
):
    name, untrained = saved(family)
    env = make_env(model=name, max_new_tokens=3, reward=lambda p, r: [len(text) for text in r])
    agent = make_agent(env, policy_kwargs=part, n_episodes=8, n_epochs=1).learn(1)
    assert agent.batch.log_ratios.abs().max() < 2e-3
    agent.collect(agent._init_callback(None))
    written = agent.batch
    assert agent.batch.log_ratios.abs().max() > 3e-3
    assert agent.learner().accumulate_gradient(agent.batch, torch.arange(8))["approx_kl"] < 1e-6
    assert_plain(agent.policy.plain_model(), written, written.log_probs)
    assert_plain(untrained, written, agent.batch.reference_log_probs)


@pytest.mark.parametrize(
    "fault", [lambda out: 1.1 * out, lambda out: 1 / 0], ids=["wrong", "fails"]
)
def test_a_faulty_speed_up_is_dropped_with_a_note(
    make_agent, make_env, tmp_path, monkeypatch, caplog, fault
):
    attention = attention_module.AttentionInterface._global_mapping[attention_module.ATTENTION]
    monkeypatch.setitem(
        attention_module.AttentionInterface._global_mapping,
        attention_module.ATTENTION,
        lambda *args, **kwargs: (fault(attention(*args, **kwargs)[0]), None),
    )
    name, model = families.save(tmp_path / "model", "llama")
    written = make_agent(make_env(model=name)).learn(1).batch
    assert_plain(model, written, written.log_probs)
    assert "disagreed with Transformers' own forward pass: packed layers" in caplog.text


def test_a_usual_model_keeps_every_speed_up(make_agent, make_env, tmp_path, caplog):
    env = make_env(model=families.save(tmp_path / "model", "llama")[0])
    assert make_agent(env).learn(1).batch.trunk is not None
    assert "speed-ups" not in caplog.text


def test_a_model_that_reads_ahead_is_refused(make_agent, make_env, tmp_path):
    with pytest.raises(InputError, match="not a supported text generator"):
        make_agent(make_env(model=families.save(tmp_path / "model", "bert")[0])).learn(1)
