"""Policy-gradient losses by TRL's names: each is a surrogate, and a way to average over tokens."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from collab_rlhf import processes

LossType = Literal["bnpo", "dapo", "grpo", "dr_grpo", "luspo", "cispo", "sapo", "vespo"]

# For positive advantages and for negative ones, as in the papers.
SAPO_TEMPERATURES = 1.0, 1.05
VESPO_POWERS, VESPO_DECAYS = (2.0, 3.0), (3.0, 2.0)


@dataclass(frozen=True)
class PolicyLoss:
    """Tensors are [episodes, actions], and `log_ratios` are 0 at padding."""

    kind: LossType
    clip_low: float
    clip_high: float
    max_length: int  # of an episode, in the policy's tokens

    def surrogate(self, log_ratios: Tensor, advantages: Tensor) -> Tensor:
        ratios = log_ratios.exp()

        def by_sign(values: tuple[float, float]) -> Tensor:
            return torch.where(advantages > 0, *values)

        if self.kind == "cispo":
            return -ratios.detach().clamp(max=1 + self.clip_high) * advantages * log_ratios
        if self.kind == "sapo":
            temperatures = by_sign(SAPO_TEMPERATURES)
            return -4 / temperatures * torch.sigmoid(temperatures * (ratios - 1)) * advantages
        if self.kind == "vespo":
            log_weights = log_ratios.detach().sum(1, keepdim=True).clamp(-20, 20)
            kernel = (
                by_sign(VESPO_POWERS) * log_weights - by_sign(VESPO_DECAYS) * log_weights.expm1()
            )
            return -kernel.exp() * advantages * log_ratios
        clipped = ratios.clamp(1 - self.clip_low, 1 + self.clip_high)
        return -torch.minimum(ratios * advantages, clipped * advantages)

    def is_clipped(self, log_ratios: Tensor) -> Tensor:
        change = log_ratios.expm1()
        return (change < -self.clip_low) | (change > self.clip_high)

    def token_weights(self, mask: Tensor, rows: Tensor) -> Tensor:
        """For each episode of the rollout, the weight of one token in the minibatch `rows`."""
        lengths = mask.sum(1).float()
        sums = [lengths[rows].sum(), lengths.sum(), *lengths.new_tensor([len(rows), len(mask)])]
        tokens, all_tokens, count, all_count = processes.total(torch.stack(sums))
        match self.kind:
            case "bnpo":
                divisor = tokens
            case "grpo" | "sapo":
                divisor = count * lengths
            case "dr_grpo":
                divisor = count * self.max_length
            case "luspo":
                divisor = count
            case _:
                divisor = count * all_tokens / all_count
        return (1 / divisor).expand(len(mask))
