"""The defaults that a job gets from its model, its prompts and its reward."""

import gymnasium as gym
import pytest
import tiny
import torch

from collab_rlhf.agents import GRPO, MetricsCallback, TextPPO, recipe
from collab_rlhf.agents.monitoring import budget
from collab_rlhf.envs import load_task
from collab_rlhf.envs.tasks import built_in_tasks
from collab_rlhf.errors import InputError
from collab_rlhf.experiments.runs import factory
from collab_rlhf.experiments.runs.folder import Run
from collab_rlhf.rewards import Classifier, Committee, Reference

ANSWERED = [{"prompt": prompt, "answer": "good"} for prompt in tiny.PROMPTS]


def correct(completions, answer, **_):
    return [float(a in text) for text, a in zip(completions, answer, strict=True)]


def test_only_the_baseline_of_reviews_has_settings_of_its_own():
    tasks = {name: load_task(name) for name in built_in_tasks()}
    tuned = {(n, r): task.tuned_for(r) for n, task in tasks.items() for r in task.rewards}
    assert [key for key, task in tuned.items() if task.agent or task.policy] == [
        ("reviews", "single")
    ]


def test_kl_has_no_target_only_where_an_answer_is_checked_and_no_model_judges(make_env, classifier):
    def kl(reward, **more):
        agent = GRPO("LMPolicy", make_env(prompts=ANSWERED, reward=reward, **more))
        return agent.kl_coef, agent.kl_target

    free = GRPO.exploring_kl_coef, None
    held = recipe.LEARNT["kl_coef"], recipe.LEARNT["kl_target"]
    assert kl(Reference()) == kl([correct, tiny.goodness]) == kl(tiny.goodness, turn_env=tiny.Echo)
    assert kl(Reference()) == free
    assert kl(tiny.goodness) == kl([correct, Classifier(classifier)]) == held


def test_a_default_gives_way_to_what_the_user_says(make_env):
    learnt, checked = make_env(), make_env(prompts=ANSWERED, reward=correct)
    assert GRPO("LMPolicy", learnt, kl_coef=0.1).kl_target is None
    assert GRPO("LMPolicy", learnt, learning_rate=1e-4).decay_episodes == 0
    assert TextPPO("LMPolicy", checked).kl_coef == 0
    assert TextPPO("LMPolicy", checked, kl_target=5).kl_coef > 0
    assert GRPO("LMPolicy", checked, group_size=6).n_episodes == 66


def test_the_rate_falls_to_a_fifth_over_so_many_episodes(make_agent):
    agent, rates = make_agent(decay_episodes=32), []
    for _ in range(4):
        agent.learn(1, reset_num_timesteps=False)
        rates.append(agent.policy.optimizer.param_groups[0]["lr"] / 3e-3)
    assert rates == pytest.approx([1, 0.6, 0.2, 0.2])


def test_a_large_model_gets_lora_and_a_small_one_its_top_third(tmp_path, monkeypatch):
    model = tiny.save_language_model(tmp_path / "deep", "llama", num_hidden_layers=15)
    assert recipe.policy_settings(model, {}) == {"train_blocks": 5}
    assert recipe.policy_settings(model, {"load_in_4bit": True})["lora_rank"] == 16
    monkeypatch.setattr(recipe, "MAX_WEIGHTS", 1000)
    assert recipe.policy_settings(model, {}) == {"lora_rank": 16}
    assert recipe.policy_settings(model, {"train_blocks": 2}) == {"train_blocks": 2}
    assert recipe.policy_settings(model, {"lora_rank": 0})["train_blocks"] == 5


def test_limits_suit_the_model_and_the_prompts(tmp_path):
    def limits(template, prompts=("Hi",), **more):
        tokenizer = tiny.byte_tokenizer()
        tokenizer.chat_template = template
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        model = tiny.save_language_model(folder, "llama", tokenizer, max_position_embeddings=16384)
        text = gym.make(
            "CollabRLHF-v0", model=model, prompts=list(prompts), reward=tiny.goodness, **more
        ).unwrapped.text
        return text.max_prompt_tokens, text.max_new_tokens

    assert limits(None) == (256, 64)
    assert limits(tiny.ROLES_TEMPLATE, ["Hi", "x" * 600]) == (768, 256)
    assert limits(tiny.ROLES_TEMPLATE, chat=False) == (256, 64)
    assert limits(tiny.ROLES_TEMPLATE + "<think>", ["x" * 9000]) == (4096, 2048)


def test_a_cut_off_answer_costs_a_deviation_only_under_a_scaled_reward(make_env, chat_model):
    def penalty(**arguments):
        return make_env(**arguments).unwrapped.task.unfinished_penalty

    scaled = Committee([tiny.goodness])
    assert penalty(model=chat_model, reward=scaled) == 1
    assert penalty(model=chat_model) == penalty(reward=scaled) == 0
    assert penalty(model=chat_model, reward=scaled, unfinished_penalty=0) == 0


def test_an_agent_loads_into_other_limits(make_agent, make_env):
    make_agent().learn(1).save("agent")
    agent = TextPPO.load("agent", make_env(max_new_tokens=9, min_new_tokens=0), device="cpu")
    assert agent.learn(1).batch.actions.shape[1] == 9


def test_with_no_length_training_takes_so_many_episodes(make_agent, monkeypatch):
    monkeypatch.setattr("collab_rlhf.agents.base.EPISODES", 40)
    assert make_agent().learn().n_rollouts == 3


@pytest.mark.parametrize(("steps", "rollouts"), [(None, 5), (100, 2), (10**6, 5)])
def test_minutes_end_training_within_them(make_agent, make_env, monkeypatch, steps, rollouts):
    agent = make_agent(make_env(min_new_tokens=6))
    # A rollout takes ten seconds, and so does its update.
    clock = type(
        "Clock", (), {"monotonic": lambda: 10 * (agent.num_timesteps // 96 + agent.n_rollouts)}
    )
    monkeypatch.setattr(budget, "time", clock)
    assert agent.learn(steps, minutes=1.8).n_rollouts == rollouts
    with pytest.raises(InputError, match="minutes must be above 0"):
        agent.learn(minutes=0)


def test_until_a_first_success_rounding_does_not_move_the_policy(make_agent, make_env):
    env = make_env(reward=lambda prompts, responses: [0.0] * len(prompts))
    agent = make_agent(env, GRPO, policy_kwargs={"precision": "bf16"})
    before = [weight.clone() for weight in agent.policy.parameters()]
    assert all(map(torch.equal, before, agent.learn(300).policy.parameters()))


def test_a_users_own_units_set_the_size_of_each_groups_advantages(make_env):
    def staked(responses, answer):
        return [a * (len(text) % 2) for text, a in zip(responses, answer, strict=True)]

    rows = [{"prompt": p, "answer": 100.0 if i % 2 else 1.0} for i, p in enumerate(tiny.PROMPTS)]
    batch = GRPO("LMPolicy", make_env(prompts=rows, reward=staked), seed=0).learn(1).batch
    returns = batch.rewards.sum(1).view(-1, 4)
    leads = (returns - returns.mean(1, keepdim=True)).flatten()
    torch.testing.assert_close(batch.targets["advantages"][:, 0], leads / leads.std(correction=0))
    assert (
        GRPO("LMPolicy", make_env(prompts=rows, reward=Committee([staked]))).scale_rewards
        == "group"
    )


def test_a_run_from_before_a_setting_resumes_without_it(cli, model):
    job = "--turn-env tiny:Echo --max-new-tokens 2 --max-turns 2"
    cli(f"train --agent grpo {job} --steps 1 --eval-every 0 --out run --model", model)
    run = Run.open("run")
    assert run.record["agent"].pop("scale_rewards") == "batch"
    assert factory.make_agent(run.settings, run).scale_rewards == "group"


def test_the_first_evaluation_takes_none_of_the_minutes(make_agent, monkeypatch):
    agent, metrics = make_agent(), MetricsCallback()

    def now():
        return 1000 * bool(metrics.evaluations) + 10 * (agent.n_rollouts + bool(metrics.members))

    monkeypatch.setattr(budget, "time", type("Clock", (), {"monotonic": now}))
    assert agent.learn(callback=metrics, minutes=1).n_rollouts == 5
