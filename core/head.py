"""The output head: from hidden states to next-token probabilities, a few positions at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from collab_rlhf.devices import Compute
from collab_rlhf.layers import FrozenLinear
from collab_rlhf.settings import Checked, Count, NonNegativeInt, Positive

# Logits held at once. The CPU's share stays within its cache.
CHUNK_LOGITS = {"cpu": 6_500_000, "cuda": 128_000_000}


@dataclass(frozen=True)
class Sampling(Checked):
    """What turns logits into the policy's distribution. A checkpoint's own settings never do."""

    temperature: Positive = 1.0
    top_k: Count | None = None
    min_new_tokens: NonNegativeInt = 0
    end_tokens: tuple[int, ...] = ()


class Support(NamedTuple):
    """The tokens, per position, that stand for the vocabulary: softmax(logits[ids] + offsets).

    Under top-k they are the k tokens, with no offsets. Otherwise they are draws from the policy,
    each offset by −log(its probability × their number): an importance-sampled softmax, exact for
    the weights that drew them.
    """

    ids: Tensor
    offsets: Tensor


class Head:
    """A frozen output layer, cut to the tokenizer's vocabulary."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, softcap: float | None, compute: Compute
    ) -> None:
        if softcap is None:
            # The softmax is the same, and GPT-2's logits move from −110 to near 0, where bf16
            # is ten times finer.
            weight = weight - weight.mean(0)
        self.weight = weight.to(compute.device, compute.dtype)
        self.linear = FrozenLinear(self.weight, bias, compute)
        self.softcap = softcap
        self.device = compute.device

    def chunks(self, count: int) -> Iterator[slice]:
        size = max(1, CHUNK_LOGITS[self.device.type] // len(self.weight))
        return (slice(start, start + size) for start in range(0, count, size))

    def _shaped(self, raw: Tensor, temperature: float) -> Tensor:
        logits = raw.float()
        if self.softcap is not None:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        return logits if temperature == 1 else logits / temperature

    def _slope(self, raw: Tensor, temperature: float) -> Tensor | float:
        """The derivative of `_shaped`."""
        if self.softcap is None:
            return 1 / temperature
        return torch.cosh(raw.float() / self.softcap) ** -2 / temperature

    def _logits(self, raw: Tensor, steps: Tensor, sampling: Sampling) -> Tensor:
        logits = self._shaped(raw, sampling.temperature)
        if sampling.min_new_tokens:
            too_early = torch.where(steps < sampling.min_new_tokens, -torch.inf, 0.0)
            for token in sampling.end_tokens:
                logits[:, token] += too_early
        return logits

    def logits(self, hidden: Tensor, steps: Tensor, sampling: Sampling) -> Tensor:
        """[positions, vocabulary] in fp32, before top-k. `steps` counts tokens already written."""
        if hidden.requires_grad:
            raw = hidden.to(self.weight.dtype) @ self.weight.T
            raw = raw if self.linear.bias is None else raw + self.linear.bias
        else:
            raw = self.linear(hidden)
        return self._logits(raw, steps, sampling)

    def logits_of(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """[positions, tokens] for a few tokens, multiplied in fp32."""
        raw = (hidden[:, None] * self.weight[tokens]).sum(-1)
        return self._shaped(raw if self.linear.bias is None else raw + self.linear.bias[tokens], 1)

    def log_probs(
        self,
        hidden: Tensor,
        tokens: Tensor,
        steps: Tensor,
        sampling: Sampling,
        support: Support | None = None,
    ) -> Tensor:
        """The log-probability of one token per position, differentiable in `hidden`.

        The gradient is worked out beside the value, so no logits are kept for the backward pass.
        """
        values = hidden.new_empty(len(hidden), dtype=torch.float32)
        gradient = torch.empty_like(hidden) if hidden.requires_grad else None
        with torch.no_grad():
            for part in self.chunks(len(hidden)):
                inputs, chosen = hidden[part].detach(), tokens[part, None]
                if support is None:
                    weight, raw = self.weight, self.linear(inputs)
                    log_probs = self._logits(raw, steps[part], sampling).log_softmax(-1)
                    values[part] = log_probs.gather(1, chosen)[:, 0]
                else:
                    ids = torch.cat([chosen, support.ids[part]], 1)
                    weight, raw, columns = self._rows(inputs, ids)
                    logits = self._shaped(raw.gather(1, columns), sampling.temperature)
                    weighted = logits[:, 1:] + support.offsets[part]
                    values[part] = logits[:, 0] - weighted.logsumexp(-1)
                if gradient is None:
                    continue
                if support is None:
                    probs = log_probs.exp_()
                else:
                    chosen, probs = columns[:, :1], torch.zeros_like(raw, dtype=torch.float32)
                    probs.scatter_add_(1, columns[:, 1:], weighted.softmax(-1))
                descent = probs.scatter_add_(1, chosen, probs.new_full(chosen.shape, -1.0))
                if self.softcap is not None or sampling.temperature != 1:
                    descent *= self._slope(raw, sampling.temperature)
                gradient[part] = -(descent.to(weight.dtype) @ weight)
        if gradient is None:
            return values
        return values + ((hidden - hidden.detach()) * gradient).sum(-1)

    def _rows(self, hidden: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The rows that `ids` use, their raw logits, and the column of each id among them."""
        rows, columns = ids.unique(return_inverse=True)
        weight = self.weight.index_select(0, rows)
        bias = None if self.linear.bias is None else self.linear.bias[rows]
        return weight, torch.nn.functional.linear(hidden.to(weight.dtype), weight, bias), columns
