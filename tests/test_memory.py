"""What a model is held in: its own dtype, or 4 bits."""

import families
import peft
import pytest
import tiny
import torch
import transformers as hf
from test_agents import goods
from test_generation import PROMPTS, frozen, seeded
from test_trained_parts import log_probs_of_model, log_probs_of_policy

from collab_rlhf import InputError
from collab_rlhf.agents import GRPO
from collab_rlhf.devices import Compute
from collab_rlhf.models import quantization, verification
from collab_rlhf.models.head import Sampling
from collab_rlhf.models.speedups import fusions, lora
from collab_rlhf.models.speedups.kinds import Speedup
from collab_rlhf.rewards import Committee
from collab_rlhf.sampling.generation import generate, token_log_probs
from collab_rlhf.tokens import padded


def saved(model, folder):
    model.save_pretrained(folder)
    tiny.word_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen3_moe", "gpt_oss", "t5"])
def test_a_bf16_model_is_never_whole_in_fp32(make_agent, make_env, tmp_path, monkeypatch, family):
    model = families.build(family).bfloat16()
    name, count = saved(model, tmp_path / "model"), model.num_parameters()
    monkeypatch.setattr(verification, "MAX_WIDENED_AT_ONCE", 0)
    widest, expected = [], verification.Expected.of

    def watched(loaded, name):
        def note(*_):
            widest.append(sum(w.numel() for w in loaded.parameters() if w.dtype == torch.float32))

        with torch.nn.modules.module.register_module_forward_hook(note):
            return expected(loaded, name)

    monkeypatch.setattr(verification.Expected, "of", watched)
    options = {"lora_rank": 2, "precision": "bf16"}
    agent = make_agent(make_env(model=name), policy_kwargs=options, n_epochs=1).learn(200)
    assert 0 < max(widest) < 0.4 * count
    base = frozen(name, "bf16")
    assert Speedup.PACKING in base.speedups and base.compute.dtype == torch.bfloat16
    blocks = torch.nn.ModuleList(base.blocks)
    held = lora.frozen_bytes(blocks) + sum(weight.nbytes for weight in blocks.parameters())
    plain = verification.every_block(model)[-len(blocks) :]
    assert held < 2.2 * sum(w.numel() for block in plain for w in block.parameters())
    ours = log_probs_of_policy(agent.policy)
    assert (ours - log_probs_of_model(agent.policy.plain_model())).abs().mean() < 0.1


def test_keys_with_a_large_bias_stay_precise_in_bf16(tmp_path, monkeypatch):
    monkeypatch.setattr("collab_rlhf.models.speedups.tree.MIN_PRODUCTS_LENGTH", 1)
    model = families.build("gpt2")
    for block in model.transformer.h:
        block.attn.c_attn.bias.data[:32] = 8.0  # queries
        block.attn.c_attn.bias.data[32:64] = 8.0  # keys
    name, prompts = saved(model, tmp_path / "model"), padded(PROMPTS, left=True)
    narrow = frozen(name, "bf16")
    assert Speedup.SHARING in narrow.speedups and narrow.compute.dtype == torch.bfloat16
    written = generate(narrow, prompts, 8, Sampling(), seeded())
    learnt, exact = (
        token_log_probs(b, b.hidden(prompts, written.responses), written.responses, Sampling())
        for b in (narrow, frozen(name))
    )
    assert all((ours - exact).abs().mean() < 0.06 for ours in (written.log_probs, learnt))


def test_adapters_too_large_to_merge_generate_the_same(make_agent, make_env, model_of, monkeypatch):
    env = make_env(model=model_of("llama"))
    policy = make_agent(env, policy_kwargs={"lora_rank": 2}).learn(200).policy
    expected = log_probs_of_policy(policy)
    monkeypatch.setattr("collab_rlhf.agents.trained_parts.spare_memory", lambda _: 0)
    policy.drop_snapshot()
    torch.testing.assert_close(log_probs_of_policy(policy), expected, atol=1e-4, rtol=0)
    down = policy.snapshot().decoder.layers[0].mlp.down_proj
    assert down.weight is policy.views.reference.decoder.layers[0].mlp.down_proj.weight


@pytest.mark.parametrize("stored_in_4bit", [False, True])
def test_a_4bit_base_trains_under_lora(make_agent, make_env, tmp_path, stored_in_4bit):
    name = tiny.save_language_model(tmp_path / "model", "llama", hidden_size=64)
    options = quantization.loading_options(hf.AutoConfig.from_pretrained(name))
    base = hf.AutoModelForCausalLM.from_pretrained(name, device_map="cpu", **options)
    name = saved(base, tmp_path / "small") if stored_in_4bit else name
    env = make_env(model=name, reward=Committee([tiny.goodness]))
    policy = {"load_in_4bit": not stored_in_4bit}
    with pytest.raises(InputError, match="Give a lora_rank"):
        make_agent(env, GRPO, policy_kwargs=policy | {"lora_rank": 0})

    agent = make_agent(env, GRPO, policy_kwargs=policy | {"lora_rank": 4}, learning_rate=0.02)
    at_first = goods(agent.learn(1))
    assert goods(agent.learn(900)) > at_first + 0.5
    assert agent.policy.snapshot().blocks[0].mlp.up_proj.weight.dtype == torch.uint8
    agent.export("merged")
    agent.export("adapter", adapter=True)
    quantization.multiply_in(base, torch.float32)
    adapted = peft.PeftModel.from_pretrained(base, "adapter")
    for model in (hf.AutoModelForCausalLM.from_pretrained("merged"), adapted):
        expected = log_probs_of_model(model)
        torch.testing.assert_close(log_probs_of_policy(agent.policy), expected, atol=1e-3, rtol=0)


def test_joined_layers_take_no_more_memory_where_they_are_not_packed(monkeypatch):
    monkeypatch.setattr("collab_rlhf.models.speedups.layers._CAN_PACK", False)
    mlp, inputs = (
        families.build("llama").model.layers[0].mlp.requires_grad_(False),
        torch.randn(3, 32),
    )
    expected = mlp(inputs)
    view = fusions.with_joined_layers(mlp, Compute(torch.device("cpu"), torch.float32))
    layers = (view.up_proj.joined.layer, mlp.gate_proj, mlp.up_proj)
    assert len({layer.weight.untyped_storage().data_ptr() for layer in layers}) == 1
    torch.testing.assert_close([view(inputs), mlp(inputs)], [expected] * 2)
