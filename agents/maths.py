"""Advantages and losses, on [responses, length] tensors."""

import math

import torch
from torch import Tensor


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimates. Nothing is bootstrapped past a response's last token."""
    values = values * mask
    following = torch.nn.functional.pad(values[:, 1:], (0, 1))
    advantages = (rewards + gamma * following - values) * mask
    for step in reversed(range(rewards.shape[1] - 1)):
        advantages[:, step] += gamma * lam * advantages[:, step + 1]
    return advantages


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Mean 0 and deviation 1 over real tokens. Equal values give 0, not their rounding errors."""
    real = values[mask]
    floor = 1e-4 * real.abs().max() + 1e-4
    return (values - real.mean()) / real.std(correction=0).clamp(min=floor) * mask


def group_normalised(totals: Tensor, group_size: int) -> Tensor:
    """GRPO's advantage: each response against the mean and deviation of its group."""
    groups = totals.view(-1, group_size)
    deviations = groups.std(1, keepdim=True)
    return ((groups - groups.mean(1, keepdim=True)) / (deviations + 1e-4)).flatten()


def leave_one_out(totals: Tensor, group_size: int) -> Tensor:
    """RLOO's advantage: each response against the mean of the others in its group."""
    groups = totals.view(-1, group_size)
    return (groups - (groups.sum(1, keepdim=True) - groups) / (group_size - 1)).flatten()


def clipped_loss(log_ratios: Tensor, advantages: Tensor, clip_range: float) -> Tensor:
    """PPO's surrogate, per token."""
    ratios = log_ratios.exp()
    clipped = ratios.clamp(1 - clip_range, 1 + clip_range)
    return -torch.minimum(ratios * advantages, clipped * advantages)


def k3(log_ratios: Tensor) -> Tensor:
    """An estimate of KL(p ‖ q) that is never negative, from log p − log q on tokens from p."""
    return torch.expm1(-log_ratios) + log_ratios


def kl_error(kl: float, kl_target: float) -> float:
    return min(max(kl / kl_target - 1, -0.25), 0.6)


def steered(kl_coef: float, error: float, last_error: float) -> float:
    """The coefficient for the next rollout, by proportional-integral control of its logarithm.

    KL answers several rollouts late, so the integral term alone would swing around the target.
    """
    return kl_coef * math.exp(2.5 * (error - last_error) + 0.1 * error)
