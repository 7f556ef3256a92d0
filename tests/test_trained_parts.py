"""Each way of training: top blocks, LoRA and everything."""

import copy
import json
from pathlib import Path

import peft
import pytest
import stable_baselines3 as sb3
import tiny
import torch
import transformers as hf
from test_agents import goods, logged

from collab_rlhf import InputError
from collab_rlhf.agents import GRPO, PPO_SETTINGS, LMPolicy, TextPPO, with_kl
from collab_rlhf.experiments.runs.folder import Run
from collab_rlhf.experiments.runs.policies import load_policy
from collab_rlhf.rewards import Fluency

WAYS = {"top": {}, "lora": {"lora_rank": 4}, "everything": {"train_blocks": "everything"}}
PROMPT, RESPONSE = torch.tensor([[5, 6, 7]]), torch.tensor([[8, 9, 10]])


def log_probs_of_policy(policy):
    backbone = policy.snapshot()
    with torch.no_grad():
        hidden = backbone.hidden(PROMPT, RESPONSE)[0]
        return backbone.head.logits(hidden, torch.arange(3), policy.sampling).log_softmax(-1)


@torch.no_grad()
def log_probs_of_model(model):
    if model.config.is_encoder_decoder:
        start = torch.tensor([[model.config.decoder_start_token_id]])
        shifted = torch.cat([start, RESPONSE[:, :-1]], 1)
        return model(input_ids=PROMPT, decoder_input_ids=shifted).logits[0].log_softmax(-1)
    return model(torch.cat([PROMPT, RESPONSE], 1)).logits[0, 2:-1].log_softmax(-1)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_learns_at_its_default_rate_and_is_exported_whole(
    make_agent, make_env, model_of, family, way
):
    judge = Fluency(model_of(family))
    before = judge(["the film"], [" was good"])
    env = make_env(model=model_of(family))
    agent = make_agent(env, learning_rate=None, rate_scale=3, policy_kwargs=WAYS[way], n_epochs=1)
    at_first = goods(agent.learn(1))
    assert agent.batch.log_ratios.abs().max() < 1e-4
    assert goods(agent.learn(900)) > at_first + 0.5
    agent.learning_rate = 0.0
    agent._setup_lr_schedule()
    assert logged(agent)["train/approx_kl"] < 1e-8  # what samples and what learns are one model
    torch.testing.assert_close(
        log_probs_of_model(agent.policy.plain_model()),
        log_probs_of_policy(agent.policy),
        atol=1e-4,
        rtol=1e-4,
    )
    assert judge(["the film"], [" was good"]) == before


def test_everything_moves_and_lora_keeps_only_its_adapters(make_agent, make_env, model_of):
    env = make_env(model=model_of("t5"))
    trained = make_agent(env, policy_kwargs=WAYS["everything"]).learn(100).policy.plain_model()
    base = hf.AutoModelForSeq2SeqLM.from_pretrained(model_of("t5")).state_dict()
    assert not any(torch.equal(base[name], now) for name, now in trained.state_dict().items())
    adapted = make_agent(env, policy_kwargs=WAYS["lora"]).policy
    assert all("lora_" in name or "value_net" in name for name in adapted.state_dict())


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_checkpointing_keeps_less_for_the_same_gradient(
    make_agent, make_env, model_of, family, way
):
    def gradient(checkpointing):
        options = WAYS[way] | {"gradient_checkpointing": checkpointing}
        env = make_env(model=model_of(family))
        agent = make_agent(env, policy_kwargs=options, learning_rate=0).learn(1)
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            agent.learner().accumulate_gradient(agent.batch, torch.arange(16))
        parts = [p.grad.flatten() for p in agent.policy.parameters()]
        return torch.cat(parts), sum(tensor.numel() for tensor in kept)

    (plain, plain_kept), (again, again_kept) = gradient(False), gradient(True)
    torch.testing.assert_close(again, plain, atol=1e-6, rtol=1e-4)
    assert plain.norm() > 0 and again_kept < plain_kept / 2


@pytest.mark.parametrize("way", ["lora", "everything"])
def test_bf16_sampled_softmax_saving_and_stock_ppo(make_agent, make_env, way):
    options = WAYS[way] | {"precision": "bf16"}
    agent = make_agent(algorithm=GRPO, policy_kwargs=options, softmax_samples=8, learning_rate=None)
    assert logged(agent)["train/approx_kl"] < 0.5
    agent.save("agent")
    for other in (GRPO.load("agent", device="cpu").policy, copy.deepcopy(agent.policy)):
        assert torch.equal(log_probs_of_policy(other), log_probs_of_policy(agent.policy))

    settings = PPO_SETTINGS | {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "device": "cpu"}
    stock = sb3.PPO(LMPolicy, with_kl(make_env()), policy_kwargs=WAYS[way], **settings).learn(64)
    assert stock.logger.name_to_value["train/approx_kl"] < 1e-8


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_an_adapter_and_a_merged_model_are_the_policy(cli, task, model_of, family):
    base = model_of(family)
    flags = "--lora-rank 4 --prompts prompts.jsonl --reward tiny:goodness --max-new-tokens 4"
    cli(f"train --steps 300 --eval-every 0 --out run {flags} --model", base)
    cli("export run merged")
    cli("export run adapter --adapter")
    auto = hf.AutoModelForSeq2SeqLM if family == "t5" else hf.AutoModelForCausalLM
    ours = log_probs_of_policy(load_policy(Run.open("run"), "cpu"))
    assert (ours - log_probs_of_model(auto.from_pretrained(base))).abs().max() > 0.01
    adapted = peft.PeftModel.from_pretrained(auto.from_pretrained(base), "adapter")
    for model in (auto.from_pretrained("merged"), adapted):
        torch.testing.assert_close(log_probs_of_model(model), ours, atol=1e-4, rtol=1e-4)
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == base
    assert not Path("adapter/model.safetensors").exists()


def test_the_default_rate_follows_the_weights_size_and_number(make_env, tmp_path):
    def rate(options=None, **config):
        model = tiny.save_language_model(tmp_path / str(config), "llama", **config)
        return TextPPO(
            "LMPolicy", make_env(model=model), policy_kwargs=options or {"train_blocks": 2}
        ).learning_rate

    assert rate(initializer_range=0.02) == pytest.approx(rate() / 10, rel=0.05)
    assert rate(hidden_size=128) == pytest.approx(rate() / 2, rel=0.05)
    assert rate({"train_blocks": "everything"}) < rate({"train_blocks": "all"}) < rate()
    assert rate({"lora_rank": 2, "train_blocks": 2}) == pytest.approx(4 * rate())
    with pytest.raises(InputError, match="LoRA adapts blocks"):
        rate({"lora_rank": 2, "train_blocks": "everything"})
