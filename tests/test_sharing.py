"""Reading a shared prompt once, in generation and in the update, against reading rows whole."""

from unittest import mock

import families
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_generation import ENDING, frozen, plain_log_probs, seeded
from torch.utils._python_dispatch import TorchDispatchMode

from collab_rlhf.agents import GRPO, RLOO, TextPPO, learner
from collab_rlhf.models import loading
from collab_rlhf.models.backbone import Backbone
from collab_rlhf.models.head import Sampling
from collab_rlhf.models.speedups import tree
from collab_rlhf.models.speedups.kinds import Speedup
from collab_rlhf.sampling import graphs, sampler
from collab_rlhf.sampling.decoding import GRAPHED_FAMILIES
from collab_rlhf.sampling.generation import generate
from collab_rlhf.sampling.sampler import Sampler
from collab_rlhf.tokens import PAD, padded, unpadded

SYSTEM = [5, 9, 6, 10, 7, 11, 8, 12]
GROUPS = [SYSTEM + own for own in ([4], [13, 14, 15], [13, 14, 4, 4, 6]) for _ in range(4)]
WORDS = [" ".join(tiny.VOCABULARY[token] for token in row) for row in GROUPS[::4]]
PARTS = {"top": {}, "lora": {"lora_rank": 2}, "everything": {"train_blocks": "everything"}}


@pytest.fixture
def tokens_read(monkeypatch):
    counts, read = [], Backbone.read
    monkeypatch.setattr(
        Backbone, "read", lambda self, ids, *a: counts.append(ids.numel()) or read(self, ids, *a)
    )
    return counts


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=7), min_size=1), st.booleans())
def test_a_tree_has_each_prefix_once(rows, left):
    tokens = padded(rows, left=left)
    own = tree.PrefixTree(tokens)
    assert own.size == len({tuple(row[: n + 1]) for row in rows for n in range(len(row))})
    real = tokens != PAD
    assert torch.equal(own.packed(tokens)[0][own.places][real], tokens[real])
    assert own.positions[own.places][real].tolist() == [n for row in rows for n in range(len(row))]


def assert_plain(name, prompts, responses, log_probs):
    plain = loading.language_model_class(name).from_pretrained(name)
    for prompt, response, ours in zip(prompts, responses, log_probs, strict=True):
        expected = plain_log_probs(plain, prompt, response)
        torch.testing.assert_close(
            torch.as_tensor(ours)[: len(response)], expected, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen"])
def test_groups_read_their_prompt_once_and_finished_rows_leave(
    model_of, family, small_scale, tokens_read
):
    backbone = frozen(model_of(family))
    tokens_read.clear()
    written = generate(backbone, padded(GROUPS, left=True), 20, ENDING, seeded())
    assert_plain(model_of(family), GROUPS, unpadded(written.responses), written.log_probs)
    assert tokens_read[0] == len(SYSTEM) + 1 + 3 + 3
    assert tokens_read[-1] <= tokens_read[1] / 3


class Recording(TorchDispatchMode):
    """A CUDA graph on a CPU: the same operations, on the same memory, with no Python."""

    def __init__(self, work, _device):
        super().__init__()
        self.calls, self.overwritten = [], []
        with self, mock.patch("transformers.masking_utils.is_tracing", return_value=True):
            work()
        for tensor, before in reversed(self.overwritten):  # a capture runs nothing
            tensor.copy_(before)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert not any(name in str(function) for name in ("_local_scalar", "nonzero", "unique"))
        if function._schema.is_mutable:
            self.overwritten.append((args[0], args[0].clone()))
        self.calls.append((function, args, kwargs or {}, result := function(*args, **kwargs or {})))
        return result

    def __call__(self):
        for function, args, kwargs, result in self.calls:
            fresh = function(*args, **kwargs)
            pairs = zip(*map(torch.utils._pytree.tree_leaves, (result, fresh)), strict=True)
            for old, new in pairs:
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.mark.parametrize("family", GRAPHED_FAMILIES)
def test_a_gpus_path_is_right_when_its_steps_are_replayed(
    tmp_path, family, small_scale, monkeypatch
):
    captured = []
    monkeypatch.setattr(
        graphs, "capture", lambda *a: captured.append(Recording(*a)) or captured[-1]
    )
    base = frozen(name := families.save(tmp_path / "model", family)[0])
    backbone = base.using(base.speedups | Speedup.GRAPHS).with_top(base.blocks[-1:])
    prompts, rare_end = padded(GROUPS, left=True), Sampling(end_tokens=(3, 7))
    written = generate(backbone, prompts, 24, rare_end, seeded(), static=True, cuda_graphs=True)
    assert_plain(name, GROUPS, unpadded(written.responses), written.log_probs)
    assert len(captured) == 1 if family == "t5" else 1 < len(captured) < 9


@pytest.mark.parametrize("family", ["gpt2", "qwen"])
def test_later_turns_still_share_the_prompt(model_of, family, small_scale):
    own, rows = Sampler(frozen(model_of(family)), ENDING, seeded()), dict(enumerate(GROUPS))
    for turn in range(3):
        completions = own.complete(rows, 5, more_turns=True)
        assert_plain(model_of(family), rows.values(), *zip(*completions, strict=True))
        assert len({id(past.prompts) for past in own._pasts.values() if past.prompts}) == 1
        grown = zip(rows.items(), completions, strict=True)
        rows = {k: ids + c.tokens + [9] * (k % 4) for (k, ids), c in grown if k != turn}


def gradient(agent):
    metrics = agent.learner().accumulate_gradient(
        agent.batch, torch.arange(agent.n_episodes, device=agent.device)
    )
    weights = agent.policy.part.module.parameters()
    return torch.cat([weight.grad.flatten() for weight in weights]), metrics


def unshared(agent):
    views = (view.using(view.speedups & ~Speedup.SHARING) for view in agent.policy.views)
    agent.policy._views = type(agent.policy.views)(*views)
    return agent


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("blockwise", [False, True])
def test_the_gradient_is_that_of_whole_rows(
    make_agent,
    make_env,
    model_of,
    small_scale,
    tokens_read,
    monkeypatch,
    blockwise,
    part,
    checkpointing,
):
    monkeypatch.setattr(tree, "MIN_PRODUCTS_LENGTH", 1 if blockwise else 1000)
    env = make_env(model=model_of("qwen"), prompts=WORDS, eval_prompts=["the"], max_new_tokens=8)
    options = PARTS[part] | {"gradient_checkpointing": checkpointing}
    agent = make_agent(env, GRPO, policy_kwargs=options, group_size=8, n_episodes=32).learn(200)
    found = []
    for agent._micro_batch_tokens in (1000, 60, 10):
        tokens_read.clear()
        found.append(gradient(agent)[0])
        prompts = {tuple(e.prompt.ids) for e in agent.batch.episodes}
        once = sum(map(len, prompts)) - len(SYSTEM) * (len(prompts) - 1) + len(tokens_read)
        assert sum(tokens_read) <= once + 16 + agent.batch.mask.sum()
    assert len(tokens_read) > 10
    expected = gradient(unshared(agent))[0]
    for ours in found:
        assert (ours - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("algorithm", [GRPO, RLOO])
def test_equal_groups_and_the_reference_are_left_out_of_the_same_update(
    make_agent, make_env, monkeypatch, algorithm
):
    def reward(prompts, responses):
        return [0.1 + len(r) * (p == "the film") for p, r in zip(prompts, responses, strict=True)]

    env = make_env(prompts=["the film", "the plot"], eval_prompts=["the"], reward=reward)
    agent = make_agent(env, algorithm, kl_coef=0, n_episodes=32).learn(1)
    assert "reference_draws" not in vars(agent.batch) and agent.batch.hidden is None
    rows, terms = [], learner.Learner._terms
    monkeypatch.setattr(
        learner.Learner, "_terms", lambda s, micro: rows.extend(micro.rows) or terms(s, micro)
    )
    ours = gradient(agent)[0]
    assert {agent.batch.episodes[row].prompt.text for row in rows} == {"the film"}
    monkeypatch.setattr(algorithm, "has_extra_loss", True)
    rows.clear()
    torch.testing.assert_close(ours, gradient(agent)[0])
    assert len(rows) == 32 and ours.norm() > 0


def test_a_rollout_with_nothing_to_learn_changes_nothing(make_agent, make_env):
    agent = make_agent(make_env(reward=lambda p, r: [0.3] * len(r)), GRPO, kl_coef=0)
    before = agent.policy.parameters_to_vector()
    assert np.array_equal(agent.learn(1).policy.parameters_to_vector(), before)


def test_sizes_halve_until_they_fit(make_agent, monkeypatch):
    def failing_over(limit, function, size_of):
        def limited(*args, **kwargs):
            if size_of(*args) > limit:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return function(*args, **kwargs)

        return limited

    roomy = make_agent(algorithm=TextPPO).learn(1)
    expected = gradient(roomy)[0]
    terms = failing_over(3, learner.Learner._terms, lambda _, micro: len(micro.rows))
    monkeypatch.setattr(learner.Learner, "_terms", terms)
    torch.testing.assert_close(gradient(roomy)[0], expected)

    monkeypatch.setattr(sampler, "generate", failing_over(5, generate, lambda _, p, *a: len(p)))
    batch = make_agent(learning_rate=0).learn(1).batch
    assert len(batch.episodes) == 16 and batch.log_ratios.abs().max() < 1e-4


def test_fewer_rows_are_written_at_once_in_less_memory(model, monkeypatch, tokens_read):
    own = Sampler(frozen(model), Sampling())
    spare = 3 * own._bytes_per_row(len(GROUPS[-1]), 3)
    monkeypatch.setattr("collab_rlhf.devices.spare_memory", lambda _: spare)
    tokens_read.clear()
    completions = own.complete(dict(enumerate(GROUPS)), 3)
    assert tokens_read[1::3] == [2] * 6
    assert_plain(model, GROUPS, *zip(*completions, strict=True))
