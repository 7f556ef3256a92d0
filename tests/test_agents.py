import copy
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from collab_rlhf import CollabError, InputError, JudgeError
from collab_rlhf.agents import GRPO, RLOO, LMPolicy, TextPPO, recipe, with_kl
from collab_rlhf.experiments.runs import factory
from collab_rlhf.experiments.runs.options import RunSettings
from collab_rlhf.rewards import Classifier, Committee, Fluency
from collab_rlhf.tokens import unpadded


def goods(agent):
    """How often the last rollout's responses said "good"."""
    return float((agent.batch.actions == tiny.ID["good"]).sum(1).float().mean())


def logged(agent, steps=1):
    """The figures of the last update."""
    figures = {}
    agent.dump_logs = lambda _: figures.update(agent.logger.name_to_value)
    agent.learn(steps)
    del agent.dump_logs
    return figures


@pytest.mark.parametrize(
    ("algorithm", "family", "settings"),
    [
        (TextPPO, "gpt2", {}),
        (TextPPO, "gpt2", {"softmax_samples": 8, "policy_kwargs": {"train_blocks": "all"}}),
        (TextPPO, "llama", {"policy_kwargs": {"precision": "bf16"}}),
        (TextPPO, "t5", {}),
        (GRPO, "gpt2", {}),
        (RLOO, "gpt2", {}),
    ],
)
def test_a_tiny_model_learns(make_agent, make_env, model_of, algorithm, family, settings):
    agent = make_agent(make_env(model=model_of(family)), algorithm, **settings)
    assert goods(agent.learn(1)) < 1
    assert goods(agent.learn(2000)) > 3


@pytest.mark.parametrize("softmax_samples", [0, 8])
@pytest.mark.parametrize("policy", [{}, {"temperature": 0.5}, {"top_k": 2}])
def test_the_ratio_starts_at_one_and_kl_at_zero(
    make_agent, make_env, task, tmp_path, policy, softmax_samples
):
    dropout = {"resid_pdrop": 0.5, "attn_pdrop": 0.5, "embd_pdrop": 0.5}
    env = make_env(task=task, model=tiny.save_language_model(tmp_path / "m", **dropout))
    agent = make_agent(env, learning_rate=0, policy_kwargs=policy, softmax_samples=softmax_samples)
    agent.policy.set_training_mode(True)
    figures = logged(agent)
    assert figures["train/approx_kl"] < 1e-9
    assert agent.batch.log_ratios.abs().max() < 1e-4
    assert 0 < figures["train/gradient_norm"] < np.inf
    assert (agent.batch.actions[:, :4] > tiny.EOS).all()  # the minimum length


def test_top_k_gives_no_gain_from_negative_kl(make_agent):
    agent = make_agent(policy_kwargs={"top_k": 2}, n_episodes=64)
    assert 0.3 < logged(agent)["rollout/mass_outside_top_k"] < 1 - 2 / len(tiny.VOCABULARY)
    agent.learn(1500)
    assert agent.batch.log_ratios.sum(1).mean() > 0
    assert all(parameter.isfinite().all() for parameter in agent.policy.parameters())


def test_the_reward_lands_on_the_last_real_token(make_agent, make_env):
    env = make_env(reward=lambda prompts, responses: [1.0 + len(r.split()) for r in responses])
    batch = make_agent(env, n_episodes=128, kl_coef=0, gae_lambda=1).learn(1).batch
    responses = unpadded(batch.actions)
    assert {1, 2} <= {len(response) for response in responses}  # [EOS] and [a, EOS]
    for row, response in enumerate(responses):
        total = 1.0 + sum(token != tiny.EOS for token in response)
        rest = [0.0] * (6 - len(response))
        assert batch.rewards[row].tolist() == [0.0] * (len(response) - 1) + [total] + rest
        assert batch.targets["returns"][row].tolist() == [total] * len(response) + rest


@pytest.mark.parametrize("algorithm", [TextPPO, GRPO, RLOO])
def test_rewards_advantages_and_gradients_are_as_recorded(make_agent, make_env, algorithm):
    stored = Path(__file__).parent / "stored"
    recorded = json.loads((stored / "updates.json").read_text())[algorithm.__name__]
    reward = Committee([Fluency(stored / "model"), tiny.size])
    env = make_env(model=stored / "model", reward=reward, max_new_tokens=5)
    agent = make_agent(env, algorithm, n_episodes=8, batch_size=4, **recorded.pop("options"))
    batch = agent.learn(100).batch
    agent.learner().accumulate_gradient(batch, torch.arange(8))
    gradient = agent.policy.blocks[-1].mlp.c_proj.bias.grad[:8]
    found = batch.rewards.sum(1), batch.targets["advantages"][:, 0], gradient
    for ours, expected in zip(found, recorded.values(), strict=True):
        assert ours.tolist() == pytest.approx(expected, abs=2e-4)


def test_the_learner_can_do_without_the_samplers_activations(make_agent):
    agent = make_agent(learning_rate=0).learn(1)

    def update():
        agent.policy.zero_grad()
        agent.batch.targets = torch.no_grad()(agent.targets)(agent.batch)
        agent.learner().accumulate_gradient(agent.batch, torch.arange(16))
        return torch.cat([p.grad.flatten() for p in agent.policy.parameters()])

    with_them = update()
    agent.batch.hidden = agent.batch.trunk = None
    torch.testing.assert_close(update(), with_them, atol=1e-5, rtol=1e-3)


def test_steps_are_generated_tokens(make_agent):
    agent = make_agent(n_episodes=64).learn(1)
    assert agent.num_timesteps == agent.batch.mask.sum() < 64 * 6


@pytest.mark.parametrize("algorithm", [TextPPO, GRPO])
def test_micro_batches_give_the_same_gradient(make_agent, algorithm):
    agent = make_agent(algorithm=algorithm, n_episodes=32).learn(1)
    assert not agent.batch.mask.all()

    def gradient(size):
        agent.micro_batch_size = size
        agent.policy.zero_grad()
        agent.learner().accumulate_gradient(agent.batch, torch.arange(32))
        return torch.cat([p.grad.flatten() for p in agent.policy.blocks.parameters()])

    torch.testing.assert_close(gradient(1), gradient(4), atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("algorithm", [TextPPO, GRPO, RLOO])
def test_one_prompt_and_one_reward_train(make_agent, make_env, algorithm):
    env = make_env(prompts=["the film"], reward=Committee([lambda p, r: [3.0] * len(p)]))
    agent = make_agent(env, algorithm).learn(1)
    assert agent.batch.targets["advantages"].abs().max() < 0.05
    assert all(parameter.isfinite().all() for parameter in agent.learn(200).policy.parameters())


@pytest.mark.parametrize("credit_every", [0, 2])
def test_batched_and_stepwise_rewards_are_equal(
    make_agent, make_env, classifier, model, credit_every
):
    calls = []
    counted = Committee(
        [
            Classifier(classifier),
            Fluency(model),
            lambda p, r: calls.append(len(p)) or tiny.goodness(p, r),
        ]
    )
    env = make_env(reward=counted, credit_every=credit_every)
    batch = make_agent(env).learn(1).batch
    assert len(calls) == 2  # calibration, then the batch
    for prompt, response, rewards in zip(
        *map(unpadded, (batch.prompts, batch.actions)), batch.rewards, strict=True
    ):
        words = [" ".join(tiny.VOCABULARY[token] for token in ids) for ids in (response, prompt)]
        assert tiny.play(env, *words)[0] == pytest.approx(
            rewards[: len(response)].tolist(), abs=1e-4
        )


def test_a_users_wrappers_change_what_is_learnt(make_agent, make_env):
    env = make_env(reward=lambda p, r: [-score for score in tiny.goodness(p, r)])
    assert goods(make_agent(gym.wrappers.TransformReward(env, lambda r: -r)).learn(2000)) > 3


def test_vector_environments(make_agent, env_arguments):
    many = make_agent(make_vec_env("CollabRLHF-v0", 3, env_kwargs=env_arguments))
    assert goods(many.learn(2000)) > 3
    one = make_vec_env("CollabRLHF-v0", 1, env_kwargs=env_arguments)
    clipped = make_agent(VecNormalize(one, norm_obs=False, clip_reward=0.25), n_episodes=64)
    assert clipped.learn(1).batch.rewards.max() == 0.25


def test_training_leaves_shared_models_as_they_were(make_agent, make_env, model):
    judge, env = Fluency(model), make_env(reward=Committee([Fluency(model), tiny.goodness]))
    observation = torch.as_tensor(env.reset(seed=0)[0])[None]

    def state(agent):
        with torch.no_grad():
            return judge(["the film"], [" was good"]), agent.policy.get_distribution(
                observation
            ).distribution.logits.tolist()

    before = state(make_agent(env))
    trained = make_agent(env, policy_kwargs={"train_blocks": "all"}).learn(300)
    assert state(trained)[1] != before[1]
    assert state(make_agent(env)) == before


def test_a_starting_adapter_is_part_of_the_reference(make_agent, make_env, model, tmp_path):
    lora = peft.LoraConfig(init_lora_weights=False, fan_in_fan_out=True)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), lora)
    adapted.save_pretrained(tmp_path / "adapter")
    agent = make_agent(make_env(model=tmp_path / "adapter"), learning_rate=0).learn(1)
    assert agent.batch.log_ratios.abs().max() < 1e-4
    tokens = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(
        agent.policy.plain_model()(tokens).logits, adapted.eval()(tokens).logits
    )


def test_sb3s_tools_work(make_agent, make_env, tmp_path):
    agent = make_agent(learning_rate=lambda left: 5e-3 * left, clip_range=lambda _: 0.3)
    evaluating = EvalCallback(Monitor(make_env()), eval_freq=500, log_path=tmp_path, verbose=0)
    agent.learn(1500, [CheckpointCallback(700, str(tmp_path)), evaluating], progress_bar=True)
    assert evaluating.evaluations_timesteps == [500, 1000, 1500]
    assert agent.policy.optimizer.param_groups[0]["lr"] < 5e-4
    assert TextPPO.load(tmp_path / "rl_model_700_steps", device="cpu").num_timesteps == 700

    agent.save(tmp_path / "agent")
    loaded = TextPPO.load(tmp_path / "agent", make_env(), device="cpu")
    assert {name.split(".")[0] for name in loaded.policy.state_dict()} == {"blocks", "value_net"}
    assert evaluate_policy(loaded, loaded.get_env(), 8)[0] > 3
    agent.policy.save(tmp_path / "policy")
    observation = make_env().reset()[0]
    for other in (loaded, LMPolicy.load(tmp_path / "policy", "cpu"), copy.deepcopy(agent.policy)):
        assert other.predict(observation, deterministic=True)[0] == tiny.ID["good"]
    assert loaded.learn(1, reset_num_timesteps=False).num_timesteps > agent.num_timesteps


def test_the_rate_decays_by_steps_alone(make_agent, make_env, task):
    agent = make_agent(make_env(task=task, max_new_tokens=4), learning_rate=1e-3, decay_steps=128)
    assert logged(agent, 128)["train/learning_rate"] == pytest.approx(6e-4)
    assert logged(agent, 320)["train/learning_rate"] == pytest.approx(2e-4)


def test_a_callback_can_stop_training(make_agent):
    assert (
        make_agent().learn(999, lambda local, _: local["self"].num_timesteps < 7).num_timesteps == 7
    )


def test_a_seed_fixes_the_run_whether_or_not_it_is_evaluated(make_agent, make_env, task):
    def weights(**settings):
        agent = make_agent(make_env(task=task), **settings).learn(200)
        return agent.policy.parameters_to_vector().tolist()

    assert weights() == weights(eval_every=50) != weights(seed=1)


def test_tensorboard_gets_every_tag_up_to_the_last_step(make_agent, make_env, task, tmp_path):
    env = make_env(task=task, reward="committee")
    agent = make_agent(env, tensorboard_log=tmp_path / "logs").learn(600)
    events = EventAccumulator(str(tmp_path / "logs/TextPPO_1")).Reload()
    tags = "eval/kl eval/distinct_2 reward/goodness reward/disagreement"
    tags += " weight/repetition train/loss reward_abstained/goodness"
    assert {events.Scalars(tag)[-1].step for tag in tags.split()} == {agent.num_timesteps}
    first, last = events.Scalars("eval/score")
    assert (first.step, events.Scalars("eval/kl")[0].value) == (0, pytest.approx(0, abs=1e-5))
    assert last.value > first.value + 0.3
    assert {"text/samples/text_summary", "text/disputed/text_summary"} <= set(
        events.Tags()["tensors"]
    )


def test_a_kl_target_holds_kl_down(make_agent):
    free, held = (make_agent(kl_coef=0.1, kl_target=target).learn(3000) for target in (None, 2.0))
    assert held.batch.log_ratios.sum(1).mean() < 0.6 * free.batch.log_ratios.sum(1).mean()


def test_a_failing_judge_stops_the_run_with_a_save(make_agent, make_env, tmp_path):
    answers = iter([[1.0] * 16])
    env = make_env(reward=lambda prompts, responses: next(answers, None) or 1 / 0)
    with pytest.raises(JudgeError, match=r"'lambda' failed on 50 .*ZeroDivisionError"):
        make_agent(env, tensorboard_log=tmp_path, eval_every=0).learn(10_000)
    assert TextPPO.load(tmp_path / "TextPPO_1/stopped").n_rollouts == 4


def test_a_loss_that_is_not_finite_never_reaches_the_weights(make_agent, make_env):
    agent = make_agent(make_env(reward=lambda p, r: [1e30 * len(text) for text in r]))
    before = agent.policy.parameters_to_vector()
    with pytest.raises(CollabError, match="not finite"):
        agent.learn(1)
    assert (agent.policy.parameters_to_vector() == before).all()


def test_mistakes_are_refused_before_training(make_agent, make_env, tmp_path):
    other = tiny.save_language_model(tmp_path, tokenizer=tiny.byte_tokenizer())
    for settings, message in [
        ({"n_epoch": 2}, "Did you mean 'n_epochs'"),
        ({"kl_coef": -1}, "kl_coef cannot be -1"),
        ({"device": "cuda:99"}, "CUDA devices"),
        ({"policy_kwargs": {"model": other}}, "vocabulary"),
        ({"env": with_kl(make_env())}, "own KL penalty"),
        ({"env": gym.make("CartPole-v1")}, "CollabRLHF-v0"),
    ]:
        with pytest.raises(InputError, match=message):
            make_agent(**settings)


def test_a_task_has_defaults_for_one_agent_and_for_one_reward(task):
    tuned = "ppo = {gae_lambda = 0.5, novelty = 0.1}, grpo = {kl_coef = 0.2}, n_episodes"
    text = Path(task).read_text().replace("n_episodes", tuned)
    text += "rewards.single.agent = {batch_size = 4, ppo = {gae_lambda = 0.7}}\n"
    Path(task).write_text(text + "rewards.single.policy = {train_blocks = 1}\n")
    usual, single = (
        gym.make("CollabRLHF-v0", task=task, reward=r) for r in ("committee", "single")
    )

    def settings(agent):
        return agent.batch_size, agent.gae_lambda, agent.novelty, agent.policy.settings.train_blocks

    assert settings(TextPPO("LMPolicy", usual)) == (8, 0.5, 0.1, 3)
    assert settings(TextPPO("LMPolicy", single)) == (4, 0.7, 0, 1)
    assert settings(TextPPO("LMPolicy", single, gae_lambda=0.9))[1] == 0.9
    assert [agent("LMPolicy", usual).kl_coef for agent in (GRPO, RLOO)] == [
        0.2,
        recipe.LEARNT["kl_coef"],
    ]


def test_a_task_has_a_policy_for_one_agent(make_env, task):
    Path(task).write_text(
        Path(task).read_text() + "policy = {train_blocks = 3, ppo.train_blocks = 1}"
    )
    agents = [agent("LMPolicy", make_env(task=task)) for agent in (TextPPO, GRPO)]
    agents.append(factory.make_agent(RunSettings(task=task, agent="sb3-ppo")))
    assert [len(agent.policy.part.blocks) for agent in agents] == [1, 3, 3]
