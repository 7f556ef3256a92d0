"""The output head: from hidden states to next-token probabilities, a few positions at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from collab_rlhf.devices import Compute
from collab_rlhf.models.speedups.layers import FrozenLinear
from collab_rlhf.settings import Checked, Count, NonNegativeInt, Positive

# Logits multiplied at once, and how many of them go through a softmax at once. On a CPU the
# second stays within its cache, which halves the head's time.
CHUNK_LOGITS = {"cpu": (13_000_000, 820_000), "cuda": (128_000_000, 128_000_000)}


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
        self.weight = _ready(weight, softcap, compute)
        self.linear = FrozenLinear(self.weight, bias, compute)
        self.softcap = softcap
        self.device, self.vocabulary = compute.device, len(weight)

    def _rows(self, level: int) -> int:
        return max(1, CHUNK_LOGITS[self.device.type][level] // self.vocabulary)

    def _chunks(self, count: int, level: int = 0) -> Iterator[slice]:
        size = self._rows(level)
        return (slice(start, start + size) for start in range(0, count, size))

    def _shaped(self, raw: Tensor, temperature: float) -> Tensor:
        logits = raw.float()
        if self.softcap is not None:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        return logits if temperature == 1 else logits / temperature

    def _chain(self, slope: Tensor, raw: Tensor, temperature: float) -> Tensor:
        """A derivative by the logits, carried back through `_shaped`."""
        if self.softcap is not None:
            slope = slope / torch.cosh(raw.float() / self.softcap) ** 2
        return slope if temperature == 1 else slope / temperature

    def _logits(self, raw: Tensor, steps: Tensor, sampling: Sampling) -> Tensor:
        logits = self._shaped(raw, sampling.temperature)
        if sampling.min_new_tokens:
            too_early = torch.where(steps < sampling.min_new_tokens, -torch.inf, 0.0)
            for token in sampling.end_tokens:
                logits[:, token] += too_early
        return logits

    def logits(self, hidden: Tensor, steps: Tensor, sampling: Sampling) -> Tensor:
        """[positions, vocabulary] in fp32, before top-k. `steps` counts tokens already written."""
        return self._logits(self._raw(hidden), steps, sampling)

    def _raw(self, hidden: Tensor) -> Tensor:
        if not hidden.requires_grad:
            return self.linear(hidden)
        return torch.nn.functional.linear(
            hidden.to(self.weight.dtype), self.weight, self.linear.bias
        )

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
            for part in self._chunks(len(hidden)):
                chunk = (hidden[part].detach(), tokens[part, None], sampling, gradient is not None)
                if support is None:
                    values[part], descent = self._whole_softmax(*chunk, steps[part])
                else:
                    own = Support(support.ids[part], support.offsets[part])
                    values[part], descent = self._partial_softmax(*chunk, own)
                if gradient is not None and descent is not None:
                    gradient[part] = -descent
        if gradient is None:
            return values
        return values + ((hidden - hidden.detach()) * gradient).sum(-1)

    def _whole_softmax(
        self, hidden: Tensor, chosen: Tensor, sampling: Sampling, derive: bool, steps: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Log-probabilities and, to `derive`, the gradient of their negatives."""
        raw, values = self.linear(hidden), []
        for rows in self._chunks(len(raw), level=1):
            log_probs = self._logits(raw[rows], steps[rows], sampling).log_softmax(-1)
            values.append(log_probs.gather(1, chosen[rows])[:, 0])
            if derive:
                slope = _less_one_hot(log_probs.exp_(), chosen[rows])
                raw[rows] = self._chain(slope, raw[rows], sampling.temperature)
        return torch.cat(values), raw @ self.weight if derive else None

    def _partial_softmax(
        self, hidden: Tensor, chosen: Tensor, sampling: Sampling, derive: bool, support: Support
    ) -> tuple[Tensor, Tensor | None]:
        """The same, multiplying only the rows of the head that the support names."""
        used, columns = torch.cat([chosen, support.ids], 1).unique(return_inverse=True)
        weight, bias = self._rows_named(used)
        raw = torch.nn.functional.linear(hidden.to(weight.dtype), weight, bias)
        logits = self._shaped(raw.gather(1, columns), sampling.temperature)
        weighted = logits[:, 1:] + support.offsets
        values = logits[:, 0] - weighted.logsumexp(-1)
        if not derive:
            return values, None
        probs = torch.zeros_like(raw, dtype=torch.float32)
        probs.scatter_add_(1, columns[:, 1:], weighted.softmax(-1))
        slope = self._chain(_less_one_hot(probs, columns[:, :1]), raw, sampling.temperature)
        return values, slope.to(weight.dtype) @ weight

    def _rows_named(self, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        bias = self.linear.bias
        return self.weight.index_select(0, tokens), None if bias is None else bias[tokens]

    def support_log_probs(self, hidden: Tensor, sampling: Sampling, support: Support) -> Tensor:
        """[positions, support]: the log-probability of each of its tokens, differentiable."""

        def among(states: Tensor, part: slice) -> Tensor:
            used, columns = support.ids[part].unique(return_inverse=True)
            weight, bias = self._rows_named(used)
            raw = torch.nn.functional.linear(states.to(weight.dtype), weight, bias)
            logits = self._shaped(raw.gather(1, columns), sampling.temperature)
            return logits - (logits + support.offsets[part]).logsumexp(1, keepdim=True)

        parts = self._chunks(len(hidden))
        return torch.cat([checkpoint(among, hidden[p], p, use_reentrant=False) for p in parts])

    def distributions(self, hidden: Tensor, steps: Tensor, sampling: Sampling) -> Iterator[Tensor]:
        """Log-probabilities over the whole vocabulary, a few positions at a time."""
        for part in self._chunks(len(hidden)):
            raws, own_steps = (
                x.split(self._rows(1)) for x in (self._raw(hidden[part]), steps[part])
            )
            for raw, at in zip(raws, own_steps, strict=True):
                yield self._logits(raw.to(torch.float32, copy=True), at, sampling).log_softmax(-1)


class TrainedHead(Head):
    """An output layer that learns. Its logits are computed again in the backward pass."""

    def __init__(
        self,
        weights: Callable[[], tuple[Tensor, Tensor | None]],
        vocabulary: int,
        softcap: float | None,
        compute: Compute,
    ) -> None:
        self.weights, self.softcap, self.compute = weights, softcap, compute
        self.device, self.vocabulary = compute.device, vocabulary

    def _layer(self) -> Callable[[Tensor], Tensor]:
        (weight, bias), dtype = self.weights(), self.compute.dtype
        weight = _ready(weight, self.softcap, self.compute)
        bias = None if bias is None else bias.to(dtype)
        return lambda hidden: torch.nn.functional.linear(hidden.to(dtype), weight, bias)

    def _raw(self, hidden: Tensor) -> Tensor:
        return self._layer()(hidden)

    def _rows_named(self, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        weight, bias = self.weights()
        rows = _ready(weight[tokens], self.softcap, self.compute)
        return rows, None if bias is None else bias[tokens].to(rows.dtype)

    def log_probs(
        self,
        hidden: Tensor,
        tokens: Tensor,
        steps: Tensor,
        sampling: Sampling,
        support: Support | None = None,
    ) -> Tensor:
        layer = self._layer()

        def taken(states: Tensor, part: slice) -> Tensor:
            logits = self._logits(layer(states), steps[part], sampling)
            among = logits
            if support is not None:
                among = logits.gather(1, support.ids[part]) + support.offsets[part]
            return logits.gather(1, tokens[part, None])[:, 0] - among.logsumexp(1)

        parts = self._chunks(len(hidden))
        return torch.cat([checkpoint(taken, hidden[p], p, use_reentrant=False) for p in parts])


def _ready(weight: Tensor, softcap: float | None, compute: Compute) -> Tensor:
    if softcap is None:
        # The softmax is the same, and GPT-2's logits move from −110 to near 0, where bf16 is ten
        # times finer.
        weight = weight - weight.mean(0, dtype=torch.float32)
    return weight.to(compute.device, compute.dtype)


def _less_one_hot(probs: Tensor, chosen: Tensor) -> Tensor:
    return probs.scatter_add_(1, chosen, probs.new_full(chosen.shape, -1.0))
