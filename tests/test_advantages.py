from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from collab_rlhf.agents import GRPO, RLOO, advantages
from collab_rlhf.agents.kl import adapted_coef, control_error
from collab_rlhf.agents.losses import PolicyLoss
from collab_rlhf.guards import distinct_2


def by_group(algorithm, rewards, size, lengths=None):
    """The advantages of episodes whose every turn is one token."""
    turns = torch.arange(rewards.shape[1]).expand_as(rewards)
    mask = turns < torch.tensor(lengths or [rewards.shape[1]])[:, None]
    batch = SimpleNamespace(rewards=rewards, turns=turns * mask, mask=mask, log_ratios=0)
    agent = SimpleNamespace(group_size=size, kl_coef=0, scale_rewards="group", novelty=0)
    return algorithm.targets(agent, batch)["advantages"]


def test_a_turns_reward_is_credited_to_no_later_turn():
    early = torch.tensor([[1.0, 0, 0], [0, 0, 0]])
    assert by_group(RLOO, early, 2).tolist() == [[1, 0, 0], [-1, 0, 0]]
    last = torch.tensor([[0, 1.0, 0], [0, 0, 3.0]])  # the first episode has two turns
    assert by_group(RLOO, last, 2, [2, 3]).tolist() == [[-2, -2, 0], [2, 2, 2]]
    assert by_group(GRPO, early, 2)[0].tolist() == pytest.approx([0.5**0.5, 0, 0], abs=1e-3)


def test_gae_against_numbers_worked_by_hand():
    rewards = torch.tensor([[0.0, 1.0], [2.0, 0.0]])  # responses [a, EOS] and [EOS]
    values = torch.tensor([[0.5, 0.25], [1.5, 99.0]])
    mask = torch.tensor([[True, True], [True, False]])
    last = 1 - 0.25
    expected = [[(0.9 * 0.25 - 0.5) + 0.9 * 0.5 * last, last], [0.5, 0.0]]
    torch.testing.assert_close(
        advantages.gae(rewards, values, mask, 0.9, 0.5), torch.tensor(expected)
    )


@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.integers(0, 99))
def test_at_lambda_one_returns_are_sums_of_real_rewards(lengths, seed):
    rewards, values = torch.randn(2, len(lengths), 6, generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(6) < torch.tensor(lengths)[:, None]
    returns = advantages.gae(rewards, values, mask, 1.0, 1.0) + values * mask
    expected = (rewards * mask).flip(1).cumsum(1).flip(1)
    torch.testing.assert_close(returns, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("value", [0.0, 0.1, 1234.567])
def test_equal_rewards_give_no_advantage(value):
    equal = torch.full((3, 7), value)
    assert advantages.whiten(equal, torch.ones_like(equal, dtype=torch.bool)).abs().max() < 0.01
    assert by_group(GRPO, equal.view(-1, 1), 7).abs().max() < 0.01
    assert by_group(RLOO, equal.view(-1, 1), 7).abs().max() < 0.01


def test_whitening_passes_over_padding():
    mask = torch.tensor([[True, True, False]])
    assert advantages.whiten(torch.tensor([[1.0, 5.0, 99.0]]), mask).tolist() == [[-1, 1, 0]]


def test_group_advantages():
    totals = torch.tensor([1.0, 2.0, 3.0, 10.0, 10.0, 40.0])
    assert by_group(RLOO, totals[:, None], 3)[:, 0].tolist() == [-1.5, 0, 1.5, -15, -15, 30]
    assert by_group(GRPO, totals[:, None], 3)[:3, 0].tolist() == pytest.approx([-1, 0, 1], abs=1e-3)


def test_the_surrogate_is_clipped_only_where_that_is_worse():
    ratios, signs = torch.tensor([2.0, 2.0, 0.5, 0.5]), torch.tensor([1.0, -1.0, 1.0, -1.0])
    losses = PolicyLoss("bnpo", 0.2, 0.2, 1).surrogate(ratios.log(), signs)
    assert losses.tolist() == pytest.approx([-1.2, 2.0, -0.5, 0.8])


def test_the_kl_coefficient_settles_a_slow_system_on_its_target():
    kl, kl_coef, last_error, history = 0.0, 0.01, 0.0, []
    for _ in range(80):
        kl += 0.15 * (0.3 / kl_coef**0.8 - kl)
        error = control_error(kl, 10)
        kl_coef, last_error = adapted_coef(kl_coef, error, last_error, 0.01), error
        history.append(kl)
    assert max(history) < 11.5
    assert history[-1] == pytest.approx(10, abs=0.2)


def test_distinct_2_is_taken_over_sets_of_128():
    assert distinct_2([[1, 2, 1, 2], [2, 1]]) == 0.5
    assert distinct_2([[i % 128, 0] for i in range(300)]) == 1.0
