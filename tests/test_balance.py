"""A committee that follows the policy: its scales, its weights and its alarms."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tiny
from hypothesis import given
from hypothesis import strategies as st
from test_committee import rows, scores
from tiny import column

from collab_rlhf import InputError
from collab_rlhf.experiments.runs.folder import Run
from collab_rlhf.rewards import Committee, Member, Senior, load_reward, save_reward
from collab_rlhf.rewards.committee.balance import need, win_rate


@pytest.fixture
def draw():
    random = np.random.default_rng(0)
    return lambda mean=0.0, spread=1.0, count=256: random.normal(mean, spread, count)


def calibrated(members=None, senior=None, **base):
    committee = Committee(members or list(map(column, base)), senior=senior)
    committee.calibrate(rows(**base))
    return committee


def show(reward, step=0, times=1, **columns):
    """Rollouts, whose texts are their row numbers. Gives the warnings."""
    samples, warnings = rows(**columns), []
    for _ in range(times):
        warnings += reward.observe(reward.judge(samples), list(map(str, range(len(samples)))), step)
    return warnings


def gain(reward, low, high):
    return np.diff(scores(reward, rows(**{k: [low[k], high.get(k, low[k])] for k in low})))[0]


def test_win_rates_and_needs_by_hand():
    assert win_rate(np.array([0, 2, 9]), np.array([1, 2, 3])) == pytest.approx([1 / 8, 0.5, 7 / 8])
    base, recent = np.repeat([0.0, 1.0], [60, 40]), np.repeat([0.0, 1.0], [25, 75])
    assert need(recent, base) == pytest.approx((0.6 - 0.1) * 0.25**0.5)


def test_a_saturated_member_is_still_told_apart(draw):
    committee = calibrated(a=np.tanh(draw(0, 2)), b=draw())
    late = np.tanh(draw(2.5, 0.5))
    show(committee, a=late, b=draw(2, 0.5))
    low, high = {"a": np.quantile(late, 0.1), "b": 2}, {"a": np.quantile(late, 0.9)}
    assert gain(committee, low, high) > 10 * gain(committee.frozen(), low, high) > 0


def test_a_satisfied_member_gives_up_its_weight_and_gets_it_back(draw):
    committee = calibrated(a=draw(), b=draw())
    assert committee.weights() == {"a": 0.5, "b": 0.5}
    show(committee, a=draw(3, 0.3), b=draw())
    assert committee.weights()["a"] < 0.1
    show(committee, a=draw(-2), b=draw(1))
    fallen = committee.weights()["a"]
    show(committee, times=10, a=draw(-2), b=draw(1))
    assert committee.weights()["a"] > fallen + 0.05 > 0.7


def test_a_weight_a_floor_and_a_veto_state_intent(draw):
    base, now = {"a": draw(), "b": draw(10)}, {"a": draw(1), "b": draw(11)}

    def after(**intent):
        committee = calibrated([column("a"), Member(column("b"), **intent)], **base)
        show(committee, times=10, **now)
        return committee

    def odds(**intent):
        return (weights := after(**intent).weights())["b"] / weights["a"]

    assert odds(weight=3) == pytest.approx(3 * odds())
    assert odds(floor=12) > 2 * odds() == pytest.approx(2 * odds(floor=10.5))
    assert odds(weight=0, veto_below=12) == 0
    assert scores(after(weight=0, veto_below=12), rows(a=[9], b=[11])) == [-5]


@pytest.mark.parametrize(("join", "weight"), [("mean", 1), ("balanced", 0)])
def test_a_floor_that_could_do_nothing_is_refused(join, weight):
    with pytest.raises(InputError, match="A floor needs"):
        Committee([column("a"), Member(column("b"), weight, floor=1)], join)


@given(st.integers(0, 2**16), st.floats(1e-3, 1e3), st.floats(-6, 6), st.floats(0.01, 3))
def test_units_are_no_matter_and_a_better_score_never_earns_less(seed, unit, mean, spread):
    random = np.random.default_rng(seed)
    base, now = random.normal(size=(2, 64)), random.normal(mean, spread, (2, 64))
    asked, rewards = np.sort(random.normal(mean, 3, 20)), []
    for k in (1, unit):
        committee = calibrated(a=base[0] * k + k, b=base[1] > 1)
        show(committee, a=now[0] * k + k, b=now[1] > 1)
        rewards.append(scores(committee, rows(a=asked * k + k, b=[True] * 20)))
    assert rewards[0] == pytest.approx(rewards[1], abs=1e-6)
    assert (np.diff(rewards[0]) >= 0).all()
    assert scores(committee, rows(a=[None], b=[True])) <= rewards[1][0]


def test_rewards_keep_their_level_and_frozen_figures_do_not_move(draw):
    committee, asked = calibrated(a=draw(), b=draw()), rows(a=draw(count=8), b=draw(count=8))
    before, now = scores(committee, asked), {"a": draw(1, 0.3), "b": draw(2, 0.3)}
    show(committee, **now)
    assert scores(committee.frozen(), asked) == pytest.approx(before)
    moving, frozen = (scores(own, rows(**now)) for own in (committee, committee.frozen()))
    assert (moving.mean(), moving.std()) == pytest.approx((frozen.mean(), 1), abs=0.01)


def test_a_lone_member_and_a_plain_mean_never_move(draw):
    for committee in (Committee([column("a")]), Committee([column("a"), column("b")], "mean")):
        before = scores(committee, asked := rows(a=draw(), b=draw()))
        show(committee, a=draw(3), b=draw())
        assert (scores(committee, asked) == before).all()


def judged_twice(draw, truth, exploited=0.0):
    """Two members judge one thing, and the first overpays the leading share of the rows."""
    bonus = 4 * (np.arange(len(truth)) < exploited * len(truth))
    return {"a": truth + draw(0, 0.3) + bonus, "b": truth + draw(0, 0.3), "c": draw()}


def test_an_exploited_member_is_discounted_and_named(draw):
    committee = calibrated(**judged_twice(draw, draw()))
    assert not show(committee, 100, **judged_twice(draw, draw(1, 0.5), 0.02))
    assert not show(committee, 200, **judged_twice(draw, draw(1, 0.5), 0.12))
    trusted = committee.weights()["a"]
    (warning,) = show(committee, 300, times=2, **judged_twice(draw, draw(1, 0.5), 0.3))
    (alarm,) = committee.alarms
    assert (alarm.member, alarm.ally, alarm.since, alarm.step) == ("a", "b", 200, 300)
    assert all(int(text) < 77 and text in warning for text in alarm.texts)
    show(committee, 400, **judged_twice(draw, draw(1, 0.5)))
    assert committee.weights()["a"] < 0.1 * trusted


@pytest.mark.parametrize("mean", [0, 1, 3])
def test_honest_progress_raises_no_alarm(draw, mean):
    committee = calibrated(**judged_twice(draw, draw()))
    assert not show(committee, **judged_twice(draw, draw(mean, 0.2)) | {"c": draw(5)})


def test_a_senior_moves_half_of_the_vote_to_whoever_is_right(draw):
    def rollout(mean):
        return {"a": (truth := draw(mean, count=64)), "b": draw(mean, count=64), "truth": truth}

    members, senior = [column("a"), column("b")], Senior(column("truth"))
    committee = calibrated(members, senior, **rollout(0))
    for _ in range(12):
        show(committee, **rollout(0.5))
    assert 0.68 < committee.weights()["a"] < 0.8
    assert committee.metrics()["usage/senior_calls_per_response"] <= 0.2


def test_saved_state_goes_on_as_if_unbroken(draw):
    unbroken, restored = calibrated(**judged_twice(draw, draw())), Committee([*map(column, "abc")])
    show(unbroken, **judged_twice(draw, draw(1, 0.5), 0.3))
    restored.load_state(json.loads(json.dumps(unbroken.state())))
    asked = rows(**judged_twice(draw, draw()))
    assert restored.judge(asked) == unbroken.judge(asked)
    assert restored.alarms == unbroken.alarms != []


def test_a_file_keeps_its_join_and_version_1_means_a_mean(tmp_path):
    path = save_reward(Committee([tiny.goodness, Member(tiny.size, floor=3)]), tmp_path / "a")
    assert load_reward(path).balances and load_reward(path).members[1].floor == 3
    path.write_text('version = 1\nmembers = [{judge = "length"}, {judge = "repetition"}]')
    assert load_reward(path).join == "mean"


def test_a_run_balances_resumes_exactly_and_scores_on_frozen_scales(cli, task):
    line = f"train --task {task} --eval-every 320 --set diversity_target=0.99 --steps"
    cli(line, 1280, "--out", "whole")
    cli(line, 640, "--out", "parts")
    cli("train --resume parts --steps 1280")
    a, b = (safetensors.torch.load_file(f"{n}/checkpoint.safetensors") for n in ("whole", "parts"))
    assert all(a[name].equal(b[name]) for name in a)
    first, *_, last = Run.open("whole").evaluations()
    assert first["weights"]["goodness"] == pytest.approx(2 / 3) != last["weights"]["goodness"]

    Path("rows.csv").write_text("prompt,response\nthe film, good is a\nthe film, a a\n")
    trained, fresh = (
        cli("score rows.csv --json --reward", *own)
        for own in (["whole"], ["committee", "--task", task])
    )
    assert trained == fresh
    cli("report whole")
    assert "weights in PPO-Collaborative" in Path("whole/report.html").read_text()


def test_a_committee_in_a_list_balances_too(make_agent, make_env):
    env = make_env(reward=[Committee([tiny.goodness, tiny.size]), tiny.fineness])
    make_agent(env).learn(400)
    assert env.get_wrapper_attr("scorer").terms[0].weights()["goodness"] > 0.55


def test_another_trainers_steps_move_it(draw):
    committee, state = Committee([column("a"), column("b")]), type("State", (), {"global_step": 1})
    for mean in (0, 0, 3, 3):
        committee(
            ["p"] * 64,
            ["r"] * 64,
            a=list(draw(mean, count=64)),
            b=list(draw(count=64)),
            trainer_state=state,
        )
    assert committee.weights()["a"] < 0.25


def test_rare_large_overpayments_do_not_frame_the_sound_member(draw):
    def both(sound, share):
        return {"sound": sound, "flawed": sound + 4 * (np.arange(256) < share * 256)}

    committee = calibrated(**both(np.tanh(draw(-1, 2)), 0.08))
    show(committee, **both(np.tanh(draw(3)), 0.35))
    assert [alarm.member for alarm in committee.alarms] == ["flawed"]


def test_going_past_an_ally_that_gives_full_marks_is_no_exploit(draw):
    def both(truth):
        return {"graded": truth, "capped": np.minimum(truth, 1)}

    committee = calibrated(**both(draw()))
    assert not show(committee, **both(draw(2.5)))
