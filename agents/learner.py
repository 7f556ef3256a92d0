"""The update that every fast agent shares: clipped policy-gradient steps on a batch."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from collab_rlhf import processes
from collab_rlhf.agents import kl
from collab_rlhf.agents.batch import Batch, MicroBatch
from collab_rlhf.agents.losses import PolicyLoss
from collab_rlhf.agents.micro_batches import MAX_TOKENS, MicroBatcher
from collab_rlhf.agents.policy import NOT_FINITE, LMPolicy
from collab_rlhf.devices import halving, how_many_fit
from collab_rlhf.errors import CollabError
from collab_rlhf.tokens import PAD

Metrics = dict[str, Tensor]

ACTIVATIONS_PER_WIDTH = 40  # numbers that a block keeps for the backward pass, roughly
DIAGNOSTICS = ("approx_kl", "clip_fraction")  # means over the actions that were computed


@dataclass
class Learner:
    policy: LMPolicy
    extra_losses: Callable[[MicroBatch, Tensor, Tensor], Metrics]  # the algorithm's own
    has_extra_loss: bool
    loss: PolicyLoss
    max_grad_norm: float
    micro_batch_size: int | None
    max_tokens: int | None = None  # in a pass, once more have run out of memory

    def step(self, batch: Batch, rows: Tensor) -> Metrics:
        """One optimiser step, on a minibatch."""
        metrics, optimizer = self.accumulate_gradient(batch, rows), self.policy.optimizer
        norm = torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
        norm = norm.full_tensor() if self.policy.shards else norm  # type: ignore[attr-defined]
        if is_finite := (norm + metrics["loss"]).isfinite():
            optimizer.step()
        optimizer.zero_grad()
        if not is_finite:
            raise CollabError(NOT_FINITE)
        return metrics | {"gradient_norm": norm}

    def accumulate_gradient(self, batch: Batch, rows: Tensor) -> Metrics:
        """Of the loss on the minibatch's actions in every process."""
        policy, weights = self.policy, self.loss.token_weights(batch.mask, rows)
        if not self.has_extra_loss:  # a row with no advantage then has no gradient
            rows = rows[batch.targets["advantages"][rows].any(1)]
        computed = processes.total(batch.mask[rows].sum()).clamp(min=1)

        def attempt(max_tokens: int) -> Metrics:
            self.max_tokens, shares = max_tokens, []
            policy.optimizer.zero_grad()
            for micro, counts in self._passes(batch, rows):
                shares.append(self._backward(micro, weights[micro.rows, None], counts))
            return {name: torch.stack([s[name] for s in shares]).sum() for name in shares[0]}

        fitting = self.max_tokens or self._tokens_that_fit()
        # Sharded processes run in step, so one of them cannot try again alone.
        sums = attempt(fitting) if policy.shards else halving(fitting, attempt)
        for parameter in policy.parameters():
            if parameter.grad is not None and policy.shards:
                parameter.grad *= processes.count()  # FSDP takes a mean over the processes
            elif parameter.grad is not None:
                parameter.grad = processes.total(parameter.grad)
        means = processes.total(sums)
        return means | {name: means[name] / computed for name in DIAGNOSTICS}

    def _tokens_that_fit(self) -> int:
        policy, backbone = self.policy, self.policy.views.trained
        block = ACTIVATIONS_PER_WIDTH * backbone.width * backbone.compute.dtype.itemsize
        kept = 4 * backbone.width if policy.settings.gradient_checkpointing else block
        # Gradients and Adam's two moments may be yet to come.
        held = 4 * sum(weight.numel() for weight in policy.parameters())
        reserved = 3 * held // (processes.count() if policy.shards else 1)
        fitting = how_many_fit(policy.device, block + kept * len(policy.part.blocks), reserved)
        return min(fitting, MAX_TOKENS[policy.device.type])

    def _passes(self, batch: Batch, rows: Tensor) -> Iterator[tuple[MicroBatch, bool]]:
        """Each micro-batch, and whether it counts. One that does not gives a gradient of 0 where
        there would be none, and keeps sharded processes in step.
        """
        sharded, backbone = bool(self.policy.shards), self.policy.views.trained
        batcher = MicroBatcher(backbone, self.micro_batch_size, self.max_tokens, not sharded)
        micros: Iterable[MicroBatch] = batcher.split(batch, rows)
        idle = int(not len(rows))
        if sharded:
            micros = list(micros)
            idle = max(1, *processes.gathered([len(micros)])) - len(micros)
        yield from ((micro, True) for micro in micros)
        yield from [(MicroBatch(batch, batch.mask.sum(1).argmin()[None]), False)] * idle

    def _backward(self, micro: MicroBatch, weights: Tensor, counts: bool) -> Metrics:
        """Add the micro-batch's gradient, with these weights for each row's actions."""
        shards = self.policy.shards
        terms = shards.root(self._terms, micro) if shards else self._terms(micro)
        real = (micro.actions != PAD) * counts
        shares = {
            name: (term * (real if name in DIAGNOSTICS else real * weights)).sum().float()
            for name, term in terms.items()
        }
        shares["loss"].backward()
        return {name: share.detach() for name, share in shares.items()}

    def _terms(self, micro: MicroBatch) -> Metrics:
        """Per token: the `loss`, and what is logged."""
        batch, backbone = micro.batch, self.policy.views.trained
        hidden = micro.hidden(backbone)
        log_probs = micro.log_probs(backbone, hidden, self.policy.sampling)
        log_ratios = (log_probs - micro.of(batch.log_probs)) * (micro.actions != PAD)
        surrogate = self.loss.surrogate(log_ratios, micro.of(batch.targets["advantages"]))
        terms = self.extra_losses(micro, hidden, log_probs)
        return terms | {
            "loss": surrogate + terms.get("loss", 0),
            "policy_gradient_loss": surrogate,
            "approx_kl": kl.k3(-log_ratios),
            "clip_fraction": self.loss.is_clipped(log_ratios),
        }
