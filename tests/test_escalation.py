import numpy as np
import pytest
from test_committee import RAW, rows, scores
from tiny import column

from collab_rlhf import InputError
from collab_rlhf.rewards import Committee, Member, Senior


def world(count=1280, seed=0, sound="a"):
    """One cheap member is near the truth. The other is too, but is wild on a tenth of the rows."""
    random = np.random.default_rng(seed)
    truth = random.normal(size=count)
    near, wild = truth + 0.2 * random.normal(size=(2, count))
    wild += 4 * random.normal(size=count) * (random.random(count) < 0.1)
    return rows(truth=truth, **{sound: near, "ab".replace(sound, ""): wild}), truth


def committee(**options):
    members = [Member(column(name), **RAW) for name in "ab"]
    return Committee(members, senior=Senior(column("truth"), **RAW | options), **RAW)


def in_batches(reward, samples, size=64):
    return [v for i in range(0, len(samples), size) for v in reward.judge(samples[i : i + size])]


def test_disputed_responses_get_the_seniors_verdict_within_the_budget():
    samples, truth = world()

    def error(**options):
        verdicts = in_batches(committee(refit_every=0, **options), samples)
        escalated = np.array(["truth" in verdict.parts for verdict in verdicts])
        given = np.array([verdict.score for verdict in verdicts])
        assert (escalated.cumsum() <= options["budget"] * np.arange(1, 1281)).all()
        assert given[escalated] == pytest.approx(truth[escalated])
        return ((given - truth) ** 2).mean()

    none, disputed, at_random = (
        error(budget=0),
        error(budget=0.2),
        error(budget=0.2, select="random"),
    )
    assert error(budget=1) == pytest.approx(0)
    assert disputed < 0.2 * none < 0.6 * none < at_random


def test_a_batchs_size_changes_no_verdict():
    samples, _ = world(256)
    one, many = ([v.score for v in in_batches(committee(), samples, size)] for size in (1, 64))
    assert one == pytest.approx(many)


def test_refitting_follows_whoever_is_right_and_keeps_the_scale():
    typical, _ = world(256, seed=1)
    reward = Committee([column("a"), column("b")], senior=Senior(column("truth")))
    reward.calibrate(typical)
    for sound in "ab":
        in_batches(reward, world(2000, sound=sound)[0])
        assert reward.weights()[sound] > 0.85
        frozen = reward.copy()
        frozen.senior.budget, frozen.senior.refit_every = 0, 0
        assert (scores(frozen, typical).mean(), scores(frozen, typical).std()) == pytest.approx(
            (0, 1), abs=0.03
        )
    assert reward.metrics()["usage/senior_calls_per_response"] <= 0.2


def test_saved_state_goes_on_as_if_unbroken():
    samples, _ = world(512)
    unbroken, restored = committee(), committee()
    in_batches(unbroken, samples[:256])
    restored.load_state(unbroken.copy().state())
    assert in_batches(restored, samples[256:]) == in_batches(unbroken, samples[256:])


def test_breaking_the_senior_does_not_pay():
    assert scores(committee(budget=1), rows(a=[2], b=[3], truth=[None])) == [-5]


def test_a_senior_advises_only_named_members():
    members = [Member(column(name), **RAW) for name in "abc"]
    reward = Committee(members, senior=Senior(column("truth"), advises=["a", "b"], budget=1, **RAW))
    assert scores(reward, rows(a=[1], b=[-1], c=[3], truth=[1.5])) == pytest.approx([2])
    with pytest.raises(InputError, match="Unknown member 'd'"):
        Committee(members, senior=Senior(column("truth"), advises=["a", "d"]))
