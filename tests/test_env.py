import copy
import pickle
import subprocess
import sys

import datasets
import gymnasium as gym
import numpy as np
import pytest
import tiny
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.env_checker import check_env as check_for_sb3
from stable_baselines3.common.env_util import make_vec_env
from tiny import EOS, ID, play

from collab_rlhf import InputError
from collab_rlhf.models import loading
from collab_rlhf.rewards import Classifier, Committee


def test_passes_both_checkers(make_env):
    env = make_env(render_mode="ansi")
    check_env(env.unwrapped, skip_render_check=True)
    with pytest.warns(UserWarning, match="different from the unwrapped"):
        check_env(env)
    check_for_sb3(env)
    assert env.observation_space.dtype == np.int64


def test_importing_registers_without_torch():
    code = (
        "import sys, collab_rlhf, gymnasium; gymnasium.spec('CollabRLHF-v0'); print(*sys.modules)"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "torch" not in loaded.stdout.split()


def test_an_episode(make_env):
    env = make_env(max_prompt_tokens=3, max_new_tokens=2, render_mode="ansi")
    first, _ = env.reset(options={"prompt": "the film"})
    assert env.step(ID["good"])[1:4] == (0.0, False, False)
    last, reward, terminated, truncated, info = env.step(ID["good"])
    assert first.tolist() == [-1, ID["the"], ID["film"], -1, -1]
    assert last.tolist() == [-1, ID["the"], ID["film"], ID["good"], ID["good"]]
    assert (reward, terminated, truncated) == (2.0, True, False)
    assert info["scores"] == {"goodness": 2.0}
    assert env.render() == "the film good good"


def test_a_seed_fixes_the_prompts(make_env):
    def prompts(seed):
        env = make_env()
        return [env.reset(seed=seed)[1]["prompt"]] + [env.reset()[1]["prompt"] for _ in range(9)]

    assert prompts(1) == prompts(1) != prompts(2)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_gives_the_same_rewards(make_env, classifier, clone):
    env = make_env(reward=Committee([Classifier(classifier), tiny.goodness]))
    assert play(clone(env), "good bad <eos>")[0] == play(env, "good bad <eos>")[0]


def test_many_environments_load_a_model_once(env_arguments, tmp_path, monkeypatch):
    loads, load = [], loading.load_plain
    monkeypatch.setattr(
        loading, "load_plain", lambda n, *a, **k: loads.append(n) or load(n, *a, **k)
    )
    judge = tiny.save_classifier(tmp_path / "judge")
    envs = make_vec_env("CollabRLHF-v0", 3, env_kwargs=env_arguments | {"reward": judge})
    envs.reset()
    assert envs.step(np.full(3, EOS))[2].all()
    assert loads.count(judge) == 1


def test_a_reward_that_holds_weights_is_never_copied(make_env):
    class Heavy:
        def __call__(self, prompts, responses):
            return [7.0] * len(prompts)

        def __deepcopy__(self, memo):
            raise AssertionError("copied")

    assert play(gym.make(make_env(reward=Heavy()).spec), "<eos>")[0] == [7.0]


def test_only_a_generated_end_token_ends_a_chat(make_env, tmp_path):
    tokenizer = tiny.word_tokenizer(add_bos=True, chat_template=tiny.CHAT_TEMPLATE)
    ends = {"eos_token_id": [EOS, ID["<end>"]]}
    chat = tiny.save_language_model(tmp_path / "chat", "llama", tokenizer, generation=ends)
    env = make_env(model=chat, prompts=[[{"role": "user", "content": "the film"}]])
    for end in ("<eos>", "<end>"):
        observation, _ = env.reset()
        words = [tiny.VOCABULARY[token] for token in observation if token >= 0]
        assert words == ["<bos>", "the", "film", "<eos>", "it"]  # and one BOS
        assert not env.step(ID["good"])[2]
        assert env.step(ID[end])[1:3] == (1.0, True)


def test_long_prompts_are_cut_and_empty_ones_counted(make_env, caplog):
    env = make_env(prompts=["", "i saw the film", "  "], max_prompt_tokens=2)
    assert "skipped 2 empty prompts of 3" in caplog.text
    assert env.reset()[1] == {"prompt": "the film", "prompt_cut": True}


def test_a_response_cut_inside_a_character_decodes(make_env, tmp_path):
    tokenizer = tiny.byte_tokenizer()
    env = make_env(model=tiny.save_language_model(tmp_path, tokenizer=tokenizer), max_new_tokens=2)
    env.reset()
    infos = [env.step(token)[4] for token in tokenizer("a€").input_ids[:2]]
    assert infos[-1]["response"] == "a\ufffd"


def test_credit_from_prefixes_keeps_the_total(make_env):
    assert play(make_env(credit_every=2), "good bad bad good good good")[0] == [0, 1, 0, 1, 0, 2]


def test_prompts_come_from_a_dataset_and_keep_their_columns(make_env):
    rows = datasets.Dataset.from_dict({"Question": ["the film"], "bonus": [3.5]})
    env = make_env(prompts=rows, reward=lambda prompts, responses, bonus: bonus)
    env.reset()
    assert env.step(EOS)[1] == 3.5


def test_held_out_prompts_ignore_order_and_copies(make_env):
    splits = [make_env(prompts=p).unwrapped.prompts for p in (tiny.PROMPTS, tiny.PROMPTS[::-1] * 2)]
    texts = [[{p.content for p in part} for part in vars(split).values()] for split in splits]
    assert texts[0] == texts[1]
    assert [len(part) for part in texts[0]] == [48, 6, 6]
    assert len(set().union(*texts[0])) == 60


def test_own_prompts_inherit_nothing_from_a_task(make_env, task):
    own = make_env().unwrapped
    assert (own.text.min_new_tokens, own.text.max_prompt_tokens, own.task.score) == (0, 256, [])
    swapped = make_env(task=task, prompts=["a plot"], reward="single").unwrapped
    assert (swapped.text.min_new_tokens, swapped.prompts.train[0].content) == (4, "a plot")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": "committee"}, "reward of your own"),
        ({"reward": "comittee"}, "Did you mean 'committee'"),
        ({"prompts": "missing.jsonl"}, "no file missing.jsonl"),
        ({"task": "review"}, "Did you mean 'reviews'"),
        ({"model": "no such/model/here"}, "Cannot load the model"),
        ({"max_new_tokens": 0}, "max_new_tokens cannot be 0"),
        ({"max_new_tokens": 5000}, "reads 1024 tokens"),
        ({"device": "cuda:99"}, "CUDA devices"),
    ],
)
def test_bad_arguments_name_their_cause(make_env, changes, message):
    with pytest.raises(InputError, match=message):
        make_env(**changes)
