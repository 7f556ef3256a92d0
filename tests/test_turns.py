"""Episodes of many turns with a `turn_env`, from the observation to the gradient."""

import json
import random
from pathlib import Path

import families
import gymnasium as gym
import numpy as np
import pytest
import safetensors.torch
import stable_baselines3 as sb3
import tiny
import torch
import transformers as hf
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common import env_checker
from stable_baselines3.common.env_util import make_vec_env
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from collab_rlhf import CollabError, InputError
from collab_rlhf.agents import GRPO, PPO_SETTINGS, RLOO, BestOfN, LMPolicy, TextPPO, with_kl
from collab_rlhf.envs.scores import performance
from collab_rlhf.episode import Prompt
from collab_rlhf.rewards import Committee, Length
from collab_rlhf.sampling.decoding import Decoding
from collab_rlhf.sampling.sampler import Sampler


@pytest.fixture(scope="session")
def word_chat(tmp_path_factory):
    tokenizer = tiny.word_tokenizer(
        chat_template=tiny.CHAT_TEMPLATE.removesuffix(
            "{% if add_generation_prompt %} it{% endif %}"
        )
    )
    return tiny.save_language_model(tmp_path_factory.mktemp("words"), "llama", tokenizer)


@pytest.fixture
def game(word_chat):
    def make(**changes):
        job = {
            "model": word_chat,
            "turn_env": tiny.Echo,
            "max_new_tokens": 2,
            "max_prompt_tokens": 16,
        }
        return gym.make("CollabRLHF-v0", device="cpu", **job | changes)

    return make


class Counting:
    def reset(self, *, seed, options=None):
        self.said = []
        return "Go", {"topic": "numbers"}

    def step(self, text):
        self.said.append(text)
        return f"Got <end>{len(self.said)}", len(self.said), text == "q", False, {}


def say(env, *turns):
    """Each turn's last step."""
    tokenizer = env.unwrapped.codec.tokenizer
    ids = (tokenizer(turn, add_special_tokens=False).input_ids for turn in turns)
    return [[env.step(token) for token in turn][-1] for turn in ids]


def read(env, observation):
    return env.unwrapped.codec.tokenizer.decode(observation[observation >= 0])


@pytest.fixture
def counting(game, chat_model):
    def make(**changes):
        job = {
            "model": chat_model,
            "turn_env": Counting,
            "max_new_tokens": 4,
            "max_prompt_tokens": 64,
        }
        (env := game(**job | changes)).reset()
        return env

    return make


def test_both_checkers_pass(game):
    check_env(game().unwrapped, skip_render_check=True)
    env_checker.check_env(game())


def test_a_reply_appears_and_a_turns_reward_is_on_that_turn(counting):
    env = counting(stop="!", reward=lambda completions, topic: [10.0 * (topic == ["numbers"])])
    steps = say(env, "a<eos>", "b!", "cdef", "q<eos>")
    assert [step[1:4] for step in steps] == [(n, n == 14, False) for n in (1, 2, 3, 14)]
    assert read(env, steps[2][0]) == (
        "<bos>[user]Go<end>[assistant]a<eos><end>[user]Got <end>1<end>[assistant]b!<end>"
        "[user]Got <end>2<end>[assistant]cdef<end>[user]Got <end>3<end>[assistant]"
    )
    assert (steps[2][0] == tiny.ID["<end>"]).sum() == 7  # those in the replies are text
    assert (
        steps[-1][4]["tokens"] == env.unwrapped.codec.tokenizer("a<eos>b!cdefq<eos>").input_ids[1:]
    )


def test_judges_and_functions_get_the_whole_conversation(counting):
    seen = {}

    def note(prompts, responses, messages):
        seen.update(all=messages[0], last=responses[0])
        return [0.0]

    def as_in_trl(prompts, completions):
        seen.update(prompts=prompts[0], completions=completions[0])
        return [0.0]

    *_, last = say(counting(reward=[note, as_in_trl]), "a<eos>", "q<eos>")
    said = [("user", "Go"), ("assistant", "a"), ("user", "Got <end>1"), ("assistant", "q")]
    chat = [{"role": role, "content": content} for role, content in said]
    assert seen == {"prompts": chat[:1], "completions": chat[1:], "all": chat, "last": "q"}
    assert last[4]["messages"] == chat


def test_the_limits_end_an_episode_and_are_counted(counting):
    *_, (_, reward, terminated, truncated, info) = say(counting(max_turns=2), "a<eos>", "b<eos>")
    assert (reward, terminated, truncated, info["counts"]["out_of_turns"]) == (2, True, False, 1)
    assert not info["finished"]


def test_a_stop_string_ends_a_lone_turn(make_agent, make_env):
    batch = make_agent(make_env(stop=["good", "very not"]), n_episodes=128).learn(1).batch
    stopped = [e for e in batch.episodes if tiny.ID["good"] in e.actions]
    assert stopped and all(
        e.finished and e.actions.index(tiny.ID["good"]) + 1 == len(e.actions) for e in stopped
    )


def test_a_group_meets_one_problem_and_the_global_generator_is_left_alone(make_agent, game):
    class Seeding:
        def reset(self, seed=None):
            random.seed(seed)
            return "the", {}

        def step(self, text):
            return "a", random.random() + np.random.random(), False, False, {}

    agent = make_agent(game(turn_env=Seeding, max_turns=3), GRPO)
    before = random.getstate()
    totals = agent.learn(1).batch.rewards.sum(1).view(4, 4)
    assert totals.std(1).max() < 1e-6 < totals.std(0).min() and random.getstate() == before


def test_a_prompt_files_row_goes_to_the_turn_env(game):
    class Asking(tiny.Echo):
        def reset(self, *, seed, options):
            return [{"role": "user", "content": f"{options['prompt']} {options['word']}"}], {}

    env = game(turn_env=Asking, prompts=[{"prompt": "the", "word": "plot"}])
    assert env.reset()[1]["prompt"] == "the plot"


def plain_log_probs(model, episode):
    ids = torch.tensor(episode.prompt.ids + episode.tokens)
    log_probs = model(ids[None]).logits[0].log_softmax(-1)
    return log_probs[torch.tensor(episode.positions) + len(episode.prompt.ids) - 1, episode.actions]


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "qwen3", "bloom", "mixtral", "gemma2", "lfm2"])
def test_every_turns_log_probs_are_the_plain_models(make_agent, game, tmp_path, family, static):
    name, model = families.save(tmp_path, family)
    env = game(model=name, max_new_tokens=20, stop="good")
    policy = make_agent(env).policy
    sampler = Sampler(
        policy.snapshot(), policy.sampling, torch.Generator().manual_seed(0), static=static
    )
    for episode in env.unwrapped.play([Prompt("", seed=seed) for seed in range(6)], sampler):
        assert len(episode.turn_starts) == 3 and len(episode.tokens) > len(episode.actions)
        assert episode.log_probs == pytest.approx(
            plain_log_probs(model, episode).tolist(), abs=2e-3
        )


@pytest.mark.parametrize(
    "policy", [{}, {"lora_rank": 2}, {"train_blocks": "everything"}, {"top_k": 5}]
)
@pytest.mark.parametrize("algorithm", [TextPPO, GRPO])
def test_the_learners_log_probs_are_the_samplers(make_agent, game, algorithm, policy):
    agent = make_agent(game(max_new_tokens=9, stop="good"), algorithm, policy_kwargs=policy).learn(
        600
    )
    agent.collect(agent._init_callback(None))
    assert agent.batch.log_ratios.abs().max() > 0.01
    assert agent.learner().accumulate_gradient(agent.batch, torch.arange(16))["approx_kl"] < 1e-9
    assert agent.batch.mask.sum() == sum(len(e.actions) for e in agent.batch.episodes)


def test_no_gradient_comes_from_a_token_that_the_policy_did_not_write(make_agent, game):
    agent = make_agent(game(), RLOO, learning_rate=0).learn(1)
    batch, model = agent.batch, agent.policy.plain_model()
    agent.learner().accumulate_gradient(batch, torch.arange(16))
    rows = zip(batch.episodes, batch.targets["advantages"], strict=True)
    loss = -sum((plain_log_probs(model, e) * own[: len(e.actions)]).sum() for e, own in rows)
    (loss / agent.num_timesteps).backward()
    theirs = model.model.layers[-2:].parameters()
    for ours, plain in zip(agent.policy.blocks.parameters(), theirs, strict=True):
        torch.testing.assert_close(ours.grad, plain.grad, atol=1e-5, rtol=1e-3)


def test_ten_turns_read_each_token_once(make_agent, game, monkeypatch):
    class Endless(tiny.Echo):
        def step(self, text):
            return self._ask(), 0.0, False, False, {}

    agent, counts = make_agent(game(turn_env=Endless)).learn(1), []

    def counted(self, tokens, positions, mask, read=Decoding._read):
        counts.append(int(mask[:, -tokens.shape[1] :].sum()))
        read(self, tokens, positions, mask)

    monkeypatch.setattr(Decoding, "_read", counted)
    episodes = agent.learn(1).batch.episodes
    assert {len(episode.turn_starts) for episode in episodes} == {10}
    assert sum(counts) <= 1.1 * sum(len(e.prompt.ids) + len(e.tokens) for e in episodes)


@pytest.mark.parametrize("algorithm", [TextPPO, GRPO, RLOO])
def test_a_fast_agent_learns_to_answer_each_turn(make_agent, game, algorithm):
    options = {
        "n_episodes": 32,
        "kl_coef": 0.1,
        "learning_rate": 1e-3,
        "policy_kwargs": {"train_blocks": "all"},
    }
    agent = make_agent(game(max_new_tokens=1), algorithm, **options)
    assert agent.learn(1).batch.rewards.sum(1).mean() < 0.6
    assert agent.learn(5000).batch.rewards.sum(1).mean() > 2.2  # one word throughout earns 1.5


def test_stock_ppo_learns_through_turns(word_chat):
    job = {"model": word_chat, "turn_env": tiny.Echo, "max_new_tokens": 1, "max_prompt_tokens": 16}
    envs = with_kl(make_vec_env("CollabRLHF-v0", 8, env_kwargs=job))
    settings = PPO_SETTINGS | {"n_steps": 12, "batch_size": 48, "learning_rate": 3e-3, "seed": 0}
    agent = sb3.PPO(LMPolicy, envs, device="cpu", **settings).learn(2500)
    assert np.mean([info["r"] for info in agent.ep_info_buffer]) > 1.2


def test_a_committee_and_best_of_n_take_turns(make_agent, game):
    env = game(reward=Committee([tiny.goodness, Length()]))
    assert make_agent(env, judge_prefixes=1).learn(1).batch.targets["expected"].isfinite().all()
    best = make_agent(game(), BestOfN, group_size=16)
    episodes, _ = best.respond(
        [Prompt("", seed=seed) for seed in range(8)], torch.Generator().manual_seed(0)
    )
    assert np.mean([episode.turn_reward for episode in episodes]) > 0.7


def test_a_run_shows_and_keeps_whole_conversations(cli, word_chat):
    job = (
        f"--model {word_chat} --turn-env tiny:Echo --max-new-tokens 2 --n-episodes 16 --agent grpo"
    )
    cli(f"train {job} --steps 600 --out whole")
    assert "turn_env 0." in cli.notes
    cli(f"train {job} --steps 300 --out halves")
    cli("train --resume halves --steps 600")
    weights = (
        safetensors.torch.load_file(f"{run}/checkpoint.safetensors") for run in ("whole", "halves")
    )
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    figures = json.loads(cli("evaluate whole --json"))
    assert figures["turns"] == 3 and figures["turn_env"] > 0 < figures["kl"]
    assert cli("generate whole").count("Assistant:") == 6
    events = EventAccumulator("whole").Reload()
    assert b"User" in events.Tensors("text/samples/text_summary")[-1].tensor_proto.string_val[0]
    assert events.Scalars("rollout/turns")[-1].value == 3


def test_an_agent_exports_itself(make_agent, game):
    agent = make_agent(game(), GRPO).learn(300)
    agent.export("model")
    agent.collect(agent._init_callback(None))
    episode, model = agent.batch.episodes[0], hf.AutoModelForCausalLM.from_pretrained("model")
    assert plain_log_probs(model, episode).tolist() == pytest.approx(episode.log_probs, abs=1e-4)
    assert Path("model/tokenizer.json").exists()
    with pytest.raises(InputError, match="never overwritten"):
        agent.export("model")


def test_mistakes_name_their_cause(game, make_env, model_of):
    def broken(**methods):
        return type("Broken", (tiny.Echo,), methods)

    with pytest.raises(InputError, match=r"returns \(text or messages, info\)"):
        game(turn_env=broken(reset=lambda self, **_: "the"))
    with pytest.raises(InputError, match="a finite reward"):
        tiny.play(game(turn_env=broken(step=lambda self, text: ("a", 0, False, {}))), "a a")
    with pytest.raises(CollabError, match=r"step failed\. ZeroDivisionError"):
        tiny.play(game(turn_env=broken(step=lambda self, text: 1 / 0)), "a a")
    with pytest.raises(InputError, match="only one turn"):
        game(model=model_of("t5"))
    with pytest.raises(InputError, match="something that replies"):
        make_env(max_turns=3)


def test_guessing_is_won_by_halving_and_not_by_fixed_guesses(chat_model):
    env = gym.make("CollabRLHF-v0", task="guessing", model=chat_model)
    factors = env.unwrapped.task.factors()

    def played(seed, choose):
        (episode,) = env.unwrapped.start(Prompt("", seed=seed))
        while not episode.done:
            episode.write(env.unwrapped.codec.tokenizer(f"{choose(episode)}<eos>").input_ids[1:])
            env.unwrapped.advance([episode])
        return env.unwrapped.codec.sample(episode)

    def score(choose):
        return performance(factors, [played(seed, choose) for seed in range(90)])["score"].mean()

    assert score(lambda e: (e.turn_env.env.low + e.turn_env.env.high) // 2) == pytest.approx(1)
    assert score(lambda e: len(e.turn_starts)) == pytest.approx(4 / 9, abs=0.1)
    assert score(lambda e: "x") < 1e-9
