"""What advantages are made of, on [episodes, actions] tensors. Statistics span every process."""

import torch
from torch import Tensor

from collab_rlhf import processes


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimates. Nothing is bootstrapped past a response's last token."""
    values = values * mask
    following = torch.nn.functional.pad(values[:, 1:], (0, 1))
    advantages = (rewards + gamma * following - values) * mask
    for step in reversed(range(rewards.shape[1] - 1)):
        advantages[:, step] += gamma * lam * advantages[:, step + 1]
    return advantages


def mean(values: Tensor) -> Tensor:
    total, count = processes.total(torch.stack([values.sum(), values.new_tensor(values.numel())]))
    return total / count


def spread(values: Tensor) -> Tensor:
    """The deviation, with a floor above the rounding errors of equal values."""
    center = mean(values)
    return mean((values - center) ** 2).sqrt().clamp(min=1e-4 * center.abs() + 1e-4)


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Mean 0 and deviation 1 over real tokens. Equal values give 0."""
    return (values - mean(values[mask])) / spread(values[mask]) * mask


def less_step_means(values: Tensor, mask: Tensor, max_length: int) -> Tensor:
    """Each token against the others at its step, where there are others."""
    length = values.shape[1]
    sums = torch.stack([(values * mask).sum(0), mask.sum(0)])
    sums = processes.total(torch.nn.functional.pad(sums, (0, max_length - length)))
    totals, counts = sums[:, :length]
    return (values - torch.where(counts > 1, totals / counts, 0.0)) * mask


def returns_by_turn(rewards: Tensor, turns: Tensor, mask: Tensor) -> Tensor:
    """[turns, episodes]: the rewards from each turn on, or from its last if it has fewer.

    So a reward is credited to its own turn and to earlier ones, and one at the end to every turn.
    """
    last = (turns * mask).amax(1, keepdim=True)
    firsts = (last.clamp(max=turn) for turn in range(int(last.max()) + 1))
    return torch.stack([(rewards * (turns >= first)).sum(1) for first in firsts])


def less_group_mean(groups: Tensor) -> Tensor:
    """Along the last axis. Equal returns give exactly 0, so the update can leave them out."""
    gaps = groups - groups[..., :1]
    return gaps - gaps.mean(-1, keepdim=True)


def per_token(by_turn: Tensor, turns: Tensor, mask: Tensor) -> Tensor:
    return by_turn.T.gather(1, turns) * mask
