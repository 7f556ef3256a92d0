import functools
import importlib
import json
import sys
import textwrap

import gymnasium as gym
import pytest
import tiny
import torch
from hypothesis import settings

from collab_rlhf.agents import GRPO, TextPPO, micro_batches
from collab_rlhf.experiments.cli import main
from collab_rlhf.models.speedups import tree
from collab_rlhf.sampling import generation, shared

PLAIN_CRITIC = {"gae_lambda": 0.95, "judge_prefixes": 0, "novelty": 0.0, "dense_kl": False}

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="there is no CUDA device"))


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("COLLAB_RLHF_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    return functools.cache(
        lambda name: tiny.save_language_model(tmp_path_factory.mktemp(name), name)
    )


@pytest.fixture(scope="session")
def model(model_of):
    return model_of("gpt2")


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """Its tokens are bytes, so a test can read back exactly what it was shown."""
    tokenizer = tiny.byte_tokenizer(add_bos=True)
    tokenizer.chat_template = tiny.ROLES_TEMPLATE
    tokenizer.add_special_tokens({"additional_special_tokens": ["<end>", "<think>", "</think>"]})
    return tiny.save_language_model(tmp_path_factory.mktemp("chat"), "llama", tokenizer)


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes the user's own modules, which no other test sees."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = []

    def write(name, code):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(code))
        importlib.invalidate_caches()
        sys.modules.pop(name, None)
        names.append(name)

    yield write
    for name in names:
        sys.modules.pop(name, None)


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    return tiny.save_classifier(tmp_path_factory.mktemp("classifier"))


@pytest.fixture
def env_arguments(model):
    return {"model": model, "prompts": tiny.PROMPTS, "reward": tiny.goodness, "max_new_tokens": 6}


@pytest.fixture
def make_env(env_arguments):
    return lambda **changes: gym.make(
        "CollabRLHF-v0", **env_arguments | {"device": "cpu"} | changes
    )


@pytest.fixture
def make_agent(make_env):
    def make(env=None, algorithm=TextPPO, **changes):
        settings = {
            "n_episodes": 16,
            "batch_size": 8,
            "learning_rate": 3e-3,
            "seed": 0,
            "device": "cpu",
        }
        env = env or make_env()
        if not getattr(getattr(env.unwrapped, "task", None), "path", None):
            # Tiny models need the top 2 blocks to have a trunk, and 2 epochs to be clipped.
            policy = changes.get("policy_kwargs") or {}
            if not policy.keys() & {"train_blocks", "lora_rank", "load_in_4bit"}:
                changes["policy_kwargs"] = {"train_blocks": 2} | policy
            settings |= {"n_epochs": 2, "kl_coef": 0.03}
            settings |= PLAIN_CRITIC if issubclass(algorithm, TextPPO) else {}
            settings |= {"scale_rewards": "group"} if issubclass(algorithm, GRPO) else {}
        return algorithm("LMPolicy", env, **settings | changes)

    return make


@pytest.fixture
def task(tmp_path, model):
    """A whole task on a tiny model: both rewards and the score like the word "good"."""
    rows = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in tiny.PROMPTS)
    (tmp_path / "prompts.jsonl").write_text(rows)
    (tmp_path / "task.toml").write_text(f"""
        model = {json.dumps(model)}
        prompts = "prompts.jsonl"
        min_new_tokens = 4
        max_new_tokens = 4
        agent = {{n_episodes = 16, batch_size = 8, learning_rate = 3e-3}}
        rewards.single.members = [{{judge = "function", function = "tiny:goodness"}}]
        rewards.committee.members = [
            {{judge = "function", function = "tiny:goodness", weight = 2}},
            {{judge = "repetition", measure = "distinct_words"}},
        ]
        score = [{{judge = "regex", pattern = "good", midpoint = 0.5, width = 0.01}}]
    """)
    return str(tmp_path / "task.toml")


@pytest.fixture
def cli(capsys):
    def run(line, *more, status=0):
        capsys.readouterr()
        assert main([*line.split(), *map(str, more)]) == status
        printed = capsys.readouterr()
        run.notes = printed.err
        return printed.err if status else printed.out

    return run


@pytest.fixture
def small_scale(monkeypatch):
    """A dozen tokens then take the paths that a thousand do."""
    monkeypatch.setattr(tree, "BLOCK", 3)
    monkeypatch.setattr(tree, "MIN_PRODUCTS_LENGTH", 1)
    monkeypatch.setattr(shared, "MIN_SPARED", 1)
    monkeypatch.setattr(shared, "READ_AT_ONCE", 2)
    monkeypatch.setattr(generation, "SYNC_EVERY", 4)
    monkeypatch.setattr(generation, "MIN_STATIC_ROWS", 2)
    for device in ("cpu", "cuda"):
        monkeypatch.setitem(shared.GROWTH, device, 6)
        monkeypatch.setitem(micro_batches.MIN_SPARED, device, 1)
