"""Credit for single tokens: spans, prefixes, and the penalty for not finishing."""

import gymnasium as gym
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from collab_rlhf import InputError
from collab_rlhf.agents import advantages, diversity, kl
from collab_rlhf.agents.batch import MicroBatch
from collab_rlhf.episode import Prompt
from collab_rlhf.rewards import Classifier, Committee, Constraint, Fluency, Repetition, Sample
from collab_rlhf.rewards.prefixes import asked_prefixes


def per_token(prompts, responses, tokens):
    return [[float(token.strip() == "good") for token in row] for row in tokens]


def test_the_judges_expect_nothing_of_a_reward_that_a_wrapper_changed(make_agent, make_env):
    env = gym.wrappers.TransformReward(make_env(reward=per_token), lambda reward: -3 * reward)
    batch = make_agent(env).learn(1).batch
    assert batch.rewards.min() < 0 and not batch.targets["expected"].any()


def test_a_per_token_reward_is_credited_to_its_token(make_agent, make_env):
    env = make_env(reward=per_token, min_new_tokens=6)
    batch = make_agent(env, n_episodes=64, gae_lambda=0, kl_coef=0).learn(1).batch
    good = (batch.actions == tiny.ID["good"]).float()
    assert batch.rewards.sum(1).tolist() == good.sum(1).tolist()
    spelt = (batch.actions >= tiny.ID[tiny.WORDS[0]]).all(1)  # no special token
    gains = batch.targets["expected"].diff()[spelt]
    torch.testing.assert_close(gains, (good - good.mean())[spelt, :-1], atol=1e-4, rtol=0)
    own = batch.targets["advantages"]
    assert own[good == 1].min() > own[good == 0].max() + 1


def test_a_list_of_the_wrong_length_abstains(make_env):
    def judge(prompts, responses, tokens):
        return [[1.0] * (len(row) - ("bad" in row[0])) for row in tokens]

    env = make_env(reward=judge, max_new_tokens=2)
    assert tiny.play(env, "good film")[0] == [0, 2]
    assert "1 rewards for 2 tokens" in tiny.play(env, "bad film")[1]["verdict"].reason


@given(st.lists(st.sampled_from([*tiny.WORDS[:4], "A", "film,", "\n"]), min_size=1, max_size=12))
def test_spans_sum_to_the_score(model, words):
    sample = Sample("the film", " " + " ".join(words))
    for judge in (Repetition(), Repetition("distinct_words"), Fluency(model)):
        (verdict,) = judge.judge([sample])
        if sample.response.strip():
            ends, values = zip(*verdict.spans, strict=True)
            assert sum(values) == pytest.approx(verdict.score)
            assert list(ends) == sorted(ends)
            assert sample.response[ends[-1] :].strip() in ("", ",")


@given(st.text(st.sampled_from("a é😀\n"), min_size=1, max_size=12), st.integers(1, 48))
def test_a_responses_tokens_spell_it(byte_env, text, length):
    codec = byte_env.codec
    ids = codec.tokenizer(text).input_ids[:length]
    (episode,) = byte_env.start(Prompt("é"))
    episode.write(ids)
    sample = codec.sample(episode)
    assert "".join(sample.tokens) == sample.response and len(list(sample.tokens)) == len(ids)


@pytest.fixture(scope="module")
def byte_env(tmp_path_factory):
    model = tiny.save_language_model(
        tmp_path_factory.mktemp("bytes"), tokenizer=tiny.byte_tokenizer()
    )
    return gym.make("CollabRLHF-v0", model=model, prompts=["a"], reward=tiny.goodness).unwrapped


def test_the_critic_asks_only_local_models_about_prefixes(make_agent, make_env, classifier):
    asked = []
    spy = Committee([Classifier(classifier), lambda p, r: asked.append(len(r)) or [0.0] * len(r)])
    env = make_env(reward=spy, min_new_tokens=6)
    batch = make_agent(env, judge_prefixes=2).learn(1).batch
    assert asked == [256, 16]  # calibration and the batch
    assert not batch.rewards[:, :-1].any()
    prefixes = [env.unwrapped.codec.sample(batch.episodes[0], count) for count in (2, 2, 4, 4)]
    wanted = [verdict.score for verdict in env.get_wrapper_attr("scorer").judge(prefixes)]
    assert batch.targets["expected"][0, 2:].tolist() == pytest.approx(wanted, abs=1e-4)


def test_only_a_response_that_is_cut_off_pays_the_penalty(make_env):
    env = make_env(max_new_tokens=3, unfinished_penalty=0.75)
    assert tiny.play(env, "good good <eos>")[0] == [0, 0, 2]
    rewards, info = tiny.play(env, "good good a")
    assert (rewards, info["finished"]) == ([0, 0, 1.25], False)
    fixed = make_env(max_new_tokens=2, min_new_tokens=2, unfinished_penalty=0.75)
    assert tiny.play(fixed, "good a")[0] == [0, 1]


def test_step_means_and_repeated_bigrams_by_hand():
    responses = torch.tensor([[1, 2, 3], [1, 2, -1], [4, -1, -1]])
    values = torch.tensor([[1.0, 2, 5], [2, 4, 9], [6, 9, 9]])
    centred = advantages.less_step_means(values, responses >= 0, 8)
    assert centred.tolist() == [[-2, -1, 5], [-1, 1, 0], [3, 0, 0]]
    counts = diversity.bigram_log_counts(responses).exp()
    np.testing.assert_allclose(counts, [[1, 2, 1], [1, 2, 1], [1, 1, 1]])


@pytest.mark.parametrize("blocks", [2, "everything"])
def test_the_dense_kl_and_its_gradient_are_the_whole_vocabularys(make_agent, blocks):
    options = {"train_blocks": blocks, "temperature": 0.8}
    agent = make_agent(softmax_samples=2048, dense_kl=True, policy_kwargs=options).learn(300)
    agent.collect(agent._init_callback(None))
    batch, views, sampling = agent.batch, agent.policy.views, agent.policy.sampling
    micro = MicroBatch(batch, torch.arange(len(batch.actions)))
    hidden, real = micro.hidden(views.trained), (micro.actions >= 0).nonzero(as_tuple=True)
    ours, theirs = (
        view.head.logits(states[real], real[1], sampling).log_softmax(-1)
        for view, states in zip(views, (hidden, micro.hidden(views.reference)), strict=True)
    )
    exact = (ours.exp() * (ours - theirs)).sum(-1)
    dense = kl.dense(micro, views.trained, hidden, sampling)[real]
    assert exact.mean() > 0.1
    torch.testing.assert_close(dense, exact, atol=0.02, rtol=0)
    sampled = micro.of(kl.dense_at_sampling(batch))[real]
    torch.testing.assert_close(sampled, dense, atol=1e-4, rtol=0)
    slopes = (torch.autograd.grad(k.sum(), hidden, retain_graph=True)[0] for k in (dense, exact))
    torch.testing.assert_close(*slopes, atol=0.02, rtol=0)


def test_a_dense_penalty_holds_the_policy_back(make_agent):
    def reached(kl_coef):
        agent = make_agent(softmax_samples=16, dense_kl=True, kl_coef=kl_coef).learn(600)
        return kl.dense_at_sampling(agent.batch).sum(1).mean()

    assert reached(2.0) < reached(0.0) / 3


def test_novelty_keeps_responses_apart(make_agent, make_env):
    def diversity(novelty):
        agent = make_agent(make_env(min_new_tokens=6), novelty=novelty).learn(1500)
        return len(agent.batch.actions.unique(dim=0))

    assert diversity(0.3) > diversity(0.0) + 4


@pytest.mark.parametrize(
    ("constraint", "value", "obeys", "breaks"),
    [
        ("max_words", 2, "Hot rock.", "Very hot rock."),
        ("includes", "Heat", "Much heat!", "Much heating."),
        ("avoids", "the", "Other things.", "The thing."),
        ("starts_with", "Well", '"Well, yes."', "Wells are deep."),
        ("ends_with", "!", "Yes! \n", "Yes! No."),
        ("lower_case", "", "hot rock", "Hot rock"),
        ("no_commas", None, "Hot rock.", "Hot, rock."),
    ],
)
def test_constraints(constraint, value, obeys, breaks):
    columns = {"Constraint": [constraint] * 3, "value": [value] * 3}
    assert Constraint()(["p"] * 3, [obeys, breaks, " "], **columns) == [1, 0, 0]


def test_an_unknown_constraint_lists_the_known():
    with pytest.raises(InputError, match="no_commas"):
        Constraint()(["p"], ["r"], constraint=["rhymes"], value=[""])


@pytest.mark.parametrize("every", [1, 6])
def test_judging_prefixes_costs_a_fixed_multiple_of_a_response(every):
    assert list(asked_prefixes(33, every)) == list(range(every, 33, every))
    for length in (480, 4800):
        prefixes = list(asked_prefixes(length, every))
        assert sum(prefixes) < (2 + 34 / every) * length and prefixes[-1] > 0.8 * length
