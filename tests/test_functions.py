"""Users' reward functions: TRL's signatures, lists of them, and ones that misbehave."""

import asyncio
import functools
import itertools
import json
import time

import pytest
import tiny
import trl.rewards
from test_agents import logged

from collab_rlhf import InputError, JudgeError
from collab_rlhf.agents import GRPO
from collab_rlhf.rewards import Committee, Function, Length, Member, Sample

CHAT = [{"role": "user", "content": "2+2?"}]


@pytest.fixture
def env_with(make_env, chat_model):
    def make(reward, prompt="2+2?", **changes):
        rows = [{"prompt": prompt, "answer": "4", "solution": "$4$"}]
        return make_env(model=chat_model, prompts=rows, reward=reward, max_new_tokens=64, **changes)

    return make


@pytest.mark.parametrize(
    "function",
    [
        lambda completions, prompts, **kw: [
            float(c == "4" and p == "2+2?") for c, p in zip(completions, prompts, strict=True)
        ],
        lambda prompts, completions, **kw: [float(c == "4") for c in completions],
        lambda completions, answer: [
            float(c == a) for c, a in zip(completions, answer, strict=True)
        ],
        lambda completions, **kw: [
            float(c == a) for c, a in zip(completions, kw["answer"], strict=True)
        ],
        lambda completion_ids, **kw: [float(len(ids) == 2) for ids in completion_ids],
        lambda *, responses: [float(r == "4") for r in responses],
        lambda asked, said: [float(s == "4") for s in said],
    ],
)
def test_arguments_are_bound_by_name(env_with, function):
    env = env_with(function)
    assert [tiny.answer(env, text)[0] for text in ("4", "55")] == [1, 0]


def test_completions_are_messages_where_the_prompts_are_chats(env_with):
    seen = []

    def note(prompts, completions, **kwargs):
        seen.append((prompts, completions))
        return [0.0]

    tiny.answer(env_with(note, CHAT), "4")
    assert seen == [([CHAT], [[{"role": "assistant", "content": "4"}]])]


@pytest.mark.parametrize("prompt", ["2+2?", CHAT])
def test_trls_own_functions_run_unchanged(env_with, prompt):
    functions = [
        trl.rewards.think_format_reward,
        trl.rewards.accuracy_reward,
        trl.rewards.get_soft_overlong_punishment(max_completion_len=20, soft_punish_cache=10),
    ]
    env = env_with(functions, prompt)
    good = tiny.answer(env, r"<think>a</think>$\boxed{4}$")[1]["scores"]
    bad = tiny.answer(env, r"$\boxed{5}$ and that is all")[1]["scores"]
    assert (list(good.values()), list(bad.values())) == ([1, 1, -0.5], [0, 0, -1])


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda completions, label: [0], "nothing is named 'label'"),
        (lambda texts: [0], "no parameter takes the responses"),
        (lambda completion, answer: [0], "do not say which"),
    ],
)
def test_a_signature_that_cannot_be_bound_is_refused_in_make(env_with, function, cause):
    with pytest.raises(InputError, match=rf"{cause}.*f\(completions, \*\*kwargs\)"):
        env_with(function)


def count(completions, word, **kwargs):
    return [float(text.count(word)) for text in completions]


async def slow_length(completions, **kwargs):
    await asyncio.sleep(0)
    return [float(len(text)) for text in completions]


def test_a_list_is_a_plain_weighted_sum(env_with):
    partials = [functools.partial(count, word=word) for word in "ab"]
    env = env_with(
        [*partials, slow_length, lambda completions: [None]], reward_weights=[1, 10, -0.5, 7]
    )
    reward, info = tiny.answer(env, "aab")
    assert reward == 2 + 10 - 1.5
    assert info["scores"] == {"count": 2, "count_2": 1, "slow_length": 3, "lambda": None}
    with pytest.raises(InputError, match="2 rewards and 1 reward_weights"):
        env_with(partials, reward_weights=[1])


def test_each_of_a_list_is_logged_and_in_the_progress_line(make_agent, make_env, cli, task):
    tags = logged(make_agent(make_env(reward=[tiny.goodness, tiny.fineness]), GRPO))
    assert tags["reward/goodness"] > 0 and tags["reward/fineness"] > 0
    cli("train --steps 64 --reward single tiny:fineness --reward-weights 1 0.2 --task", task)
    assert (
        "step 64  held out: score" in cli.notes
        and "  goodness 0." in cli.notes
        and "fineness 0." in cli.notes
    )


def test_a_function_gets_copies(env_with):
    def vandal(prompts, responses, messages, answer):
        messages[0].append({"role": "assistant", "content": responses[0]})
        messages[0][0]["content"] = answer[0] = "gone"
        return [1.0]

    env = env_with(vandal, CHAT)
    before = tiny.shown(env)
    tiny.answer(env, "4")
    assert tiny.shown(env) == before


def test_what_a_function_prints_is_not_in_the_results(cli, module):
    module(
        "loud",
        """
        print("importing")
        def talk(completions, **kwargs):
            print("judging")
            return [2.0] * len(completions)
    """,
    )
    tiny.write_rows("rows.jsonl", [{"prompt": "a", "response": "b"}])
    assert json.loads(cli("score rows.jsonl --reward loud:talk --json"))["reward"] == 2
    assert "importing" in cli.notes and "judging" in cli.notes


def test_a_function_that_hangs_is_stopped(make_agent, make_env):
    hanging = Function(lambda completions: time.sleep(600), timeout=0.05)
    with pytest.raises(JudgeError, match=r"timeout of 0\.05 seconds"):
        make_agent(make_env(reward=hanging)).learn(1)


@pytest.mark.parametrize("result", [{"score": 1.0}, [{"score": 1.0}], 1.0, "1"])
def test_a_result_of_the_wrong_shape_is_an_error(env_with, result):
    with pytest.raises(JudgeError, match="one number for each response"):
        tiny.answer(env_with(lambda completions: result), "4")


def test_only_padding_and_end_tokens_are_hidden(env_with):
    assert (
        tiny.answer(env_with(slow_length), "<think>a</think>4")[1]["response"]
        == "<think>a</think>4"
    )


@pytest.mark.parametrize("successes", [0, 1, 2, 8])
def test_a_rare_member_is_paid_by_its_weight(successes):
    def rows(*cells):
        return [Sample("p", "r", columns={"correct": a, "tagged": b}) for a, b in cells]

    committee = Committee([tiny.column("correct"), Member(tiny.column("tagged"), weight=0.2)])
    committee.calibrate(rows(*[(1.0, 0.0)] * successes, *[(0.0, 0.0)] * (256 - successes)))
    neither, correct, tagged = committee.judge(rows((0.0, 0.0), (1.0, 0.0), (0.0, 1.0)))
    assert (correct.score - neither.score) / (tagged.score - neither.score) == pytest.approx(5)
    assert correct.parts["correct"].scaled == pytest.approx(2, abs=0.07)


def test_a_better_response_earns_more_however_good():
    committee = Committee([Member(tiny.number, center=0, scale=1)], center=0, scale=1)
    rewards = committee(["p"] * 5, ["4", "5", "6", "20", "400"])
    assert rewards[0] == 4 and all(a < b for a, b in itertools.pairwise(rewards))


def test_a_committee_works_from_a_first_batch_of_8():
    rewards = Committee([tiny.number, Length()])(["p"] * 8, list("01234567"))
    assert rewards == sorted(set(rewards)) and sum(rewards) == pytest.approx(0)


def test_a_lone_reward_model_scores_two_rows(cli, classifier):
    tiny.write_rows(
        "rows.jsonl", [{"prompt": "the film", "response": r} for r in (" good", " bad")]
    )
    first, second = map(
        json.loads, cli("score rows.jsonl --json --reward", classifier).splitlines()
    )
    assert first["reward"] == first["members"]["model"]["score"] != second["reward"]
