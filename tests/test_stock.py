"""SB3's own algorithms, on the same policy."""

import numpy as np
import pytest
import stable_baselines3 as sb3
import tiny
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from collab_rlhf.agents import (
    A2C_SETTINGS,
    PPO_SETTINGS,
    LMPolicy,
    MetricsCallback,
    stepwise,
    with_kl,
)

SMALL = {"n_steps": 24, "learning_rate": 3e-3, "seed": 0, "device": "cpu"}


def ppo(env, **changes):
    return sb3.PPO(LMPolicy, env, **PPO_SETTINGS | SMALL | {"batch_size": 24} | changes)


@pytest.fixture
def envs(env_arguments):
    return make_vec_env("CollabRLHF-v0", 4, env_kwargs=env_arguments)


def test_ppo_and_a2c_learn(envs):
    for agent in (ppo(with_kl(envs)), sb3.A2C(LMPolicy, with_kl(envs), **A2C_SETTINGS | SMALL)):
        assert evaluate_policy(agent, envs, 20, deterministic=False)[0] < 1
        assert evaluate_policy(agent.learn(2500), envs, 20, deterministic=False)[0] > 3


@pytest.mark.parametrize("family", ["gpt2", "t5"])
@pytest.mark.parametrize("policy", [{}, {"temperature": 0.5}, {"top_k": 2}])
def test_the_ratio_is_one_and_kl_zero_despite_dropout(make_env, tmp_path, family, policy):
    dropout = {"dropout_rate": 0.5} if family == "t5" else {"resid_pdrop": 0.5, "attn_pdrop": 0.5}
    env = make_env(model=tiny.save_language_model(tmp_path, family, **dropout))
    kls = []
    agent = ppo(with_kl(env), learning_rate=0.0, policy_kwargs=policy)
    agent.learn(24, lambda local, _: kls.append(local["infos"][0]["kl"]) or True)
    assert agent.logger.name_to_value["train/approx_kl"] < 1e-6
    assert np.abs(kls).max() < 1e-4


@pytest.mark.parametrize("layout", ["one", "inside", "outside", "loaded"])
def test_with_kl_charges_the_log_ratio(make_env, env_arguments, envs, tmp_path, layout):
    arguments = {"env_kwargs": env_arguments, "wrapper_class": lambda env: with_kl(env, 0.5)}
    wrapped = {
        "inside": make_vec_env("CollabRLHF-v0", 2, **arguments),
        "outside": with_kl(envs, 0.5),
    }
    agent = ppo(wrapped.get(layout) or with_kl(make_env(), 0.5)).learn(96)
    if layout == "loaded":
        agent.save(tmp_path / "agent")
        agent = sb3.PPO.load(tmp_path / "agent", with_kl(make_env(), 0.5), device="cpu")
    untrained, gaps = ppo(make_env()).policy, []

    def check(local, _):
        base = untrained.evaluate_actions(local["obs_tensor"], torch.as_tensor(local["actions"]))[1]
        gaps.extend(ratios := (local["log_probs"] - base).tolist())
        bare = [info["verdict"].score if "verdict" in info else 0 for info in local["infos"]]
        assert local["rewards"] == pytest.approx(np.array(bare) - 0.5 * np.array(ratios), abs=1e-4)
        return True

    agent.learn(1, check)
    assert np.abs(gaps).mean() > 0.05


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_a_longer_neighbour_changes_nothing(make_env, model_of, family):
    env = make_env(model=model_of(family))
    policy = ppo(env).learn(240).policy
    rows = []
    for prompt in ("film", "i saw the film and it was very very good"):
        rows += [env.reset(options={"prompt": prompt})[0], env.step(5)[0], env.step(6)[0]]
    batch, actions = torch.as_tensor(np.array(rows)), torch.arange(6)
    together = torch.column_stack(policy.evaluate_actions(batch, actions))
    with torch.no_grad():
        alone = [
            torch.column_stack(policy.evaluate_actions(batch[[i]], actions[[i]])) for i in range(6)
        ]
    assert together[:, 0].abs().min() > 0
    torch.testing.assert_close(torch.cat(alone), together, atol=1e-4, rtol=0)


def test_a_response_reads_its_prompt_once(make_env, task, monkeypatch):
    starts, start = [], stepwise.start_decoding
    monkeypatch.setattr(
        stepwise, "start_decoding", lambda *a, **k: starts.append(1) or start(*a, **k)
    )
    env = make_env(task=task, max_new_tokens=4)
    evaluate_policy(ppo(env), env, 3, warn=False)
    assert len(starts) == 3


def test_a_stock_agent_logs_the_same_tags(make_env, task):
    metrics = MetricsCallback(eval_every=48)
    ppo(with_kl(make_env(task=task))).learn(96, metrics)
    assert list(metrics.evaluations) == [0, 48, 96]
    assert metrics.evaluations[96].kl > 0
