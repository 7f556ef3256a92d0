"""Holding responses apart by control, and seeing when they are alike."""

import numpy as np
import pytest
import tiny

from collab_rlhf.agents import GRPO, RLOO, TextPPO, diversity
from collab_rlhf.agents.monitoring.phrases import commonest_phrase, echo
from collab_rlhf.guards import Guards, distinct_2
from collab_rlhf.rewards import Committee, Sample


def responses(distinct, length=9):
    """128 whose distinct-2 is `distinct`."""
    kinds = round(128 * distinct)
    return [list(range(i % kinds * length, (i % kinds + 1) * length)) for i in range(128)]


def prices(series, guards=None, length=9):
    control, found = diversity.Control(), []
    for distinct in series:
        price, control = control.step(responses(distinct, length), 0.5, guards)
        found.append(price)
    return found


def test_the_price_rises_while_diversity_is_short_and_then_goes():
    free, low, still_low, *_, recovered = prices([1, 0.45, 0.45, 0.45, 0.9])
    assert free == recovered == 0 < low < still_low
    assert prices([1] + [0.1] * 50)[-1] == diversity.MAX_PRICE


def test_a_guard_is_held_and_a_long_response_pays_no_more_in_all():
    assert prices([1, 0.7])[1] == 0 < prices([1, 0.7], Guards(min_distinct_2=0.7))[1]
    assert prices([1, 0.4], length=64)[1] == pytest.approx(prices([1, 0.4], length=32)[1] / 2)


def test_who_gets_a_target(make_env, task):
    panel = make_env(reward=Committee([tiny.goodness, tiny.fineness]))
    guarded = make_env(task=task, reward="single")
    assert GRPO("LMPolicy", panel).diversity_target == 0.65
    assert TextPPO("LMPolicy", guarded).diversity_target == 0.65
    assert TextPPO("LMPolicy", panel, novelty=0.01).diversity_target is None
    assert TextPPO("LMPolicy", make_env(reward=Committee([tiny.goodness]))).diversity_target is None


@pytest.mark.parametrize("algorithm", [TextPPO, GRPO, RLOO])
def test_control_keeps_responses_apart(make_agent, make_env, monkeypatch, algorithm):
    monkeypatch.setattr(diversity, "MAX_PRICE", 1.0)
    monkeypatch.setattr(diversity, "GAIN", 2.0)

    def ends_at(**settings):
        agent = make_agent(make_env(min_new_tokens=6), algorithm, n_episodes=64, **settings)
        return distinct_2([e.actions for e in agent.learn(6000).batch.episodes])

    assert ends_at(diversity_target=0.9) > 1.5 * ends_at()


def test_phrases_by_hand():
    said = [
        "It's really amazing. It's really amazing!",
        "Well, it's REALLY amazing",
        "No",
        "a b c d",
    ]
    samples = [Sample("A b c", text) for text in said]
    assert commonest_phrase(samples) == ("it's really amazing", 0.5)
    assert echo(samples) == np.mean([0, 0, 0, 1 / 2])
