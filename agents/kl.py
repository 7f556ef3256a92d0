"""KL from the reference model: each way of estimating it, and the controller of its price."""

import math

import torch
from torch import Tensor

from collab_rlhf.agents.batch import Batch, MicroBatch
from collab_rlhf.agents.micro_batches import MicroBatcher, sampled_hidden
from collab_rlhf.models.backbone import Backbone
from collab_rlhf.models.head import Sampling, Support
from collab_rlhf.sampling.generation import real_positions


@torch.no_grad()
def reference_draws(
    reference: Backbone, batch: Batch, sampling: Sampling, size: int | None = None
) -> Tensor:
    """[episodes, actions, draws] log-probabilities, where the first draw is the action.

    They are over the whole vocabulary; under top-k, over the tokens that the policy could choose.
    """
    drawn = batch.support.ids if batch.support and sampling.top_k is None else None
    log_probs = batch.log_probs.new_zeros((*batch.mask.shape, 1) if drawn is None else drawn.shape)
    for micro in MicroBatcher(reference, size).split(batch):
        hidden = micro.hidden(reference)
        if drawn is None:
            log_probs[micro.rows, : micro.length, 0] = micro.log_probs(reference, hidden, sampling)
            continue
        rows, steps = real_positions(micro.actions)
        ids, found = micro.of(drawn)[rows, steps], []
        for whole in reference.head.distributions(hidden[rows, steps], steps, sampling):
            found.append(whole.gather(1, ids[: len(whole)]))
            ids = ids[len(whole) :]
        log_probs[micro.rows[rows], steps] = torch.cat(found)
    return log_probs


def k3(log_ratios: Tensor) -> Tensor:
    """An estimate of KL(p ‖ q) that is never negative, from log p − log q on tokens from p."""
    return torch.expm1(-log_ratios) + log_ratios


def dense_at_sampling(batch: Batch) -> Tensor:
    """At each position, from all the draws of a sampled softmax, for the weights that drew them."""
    assert batch.support is not None
    log_probs = -batch.support.offsets - math.log(batch.support.offsets.shape[-1])
    return (log_probs - batch.reference_draws).mean(-1) * batch.mask


def dense(micro: MicroBatch, backbone: Backbone, hidden: Tensor, sampling: Sampling) -> Tensor:
    """The same, by importance sampling, and differentiable in the weights as they are now."""
    assert micro.support is not None
    real = real_positions(micro.actions)
    support = Support(*(record[real] for record in micro.support))
    log_probs = backbone.head.support_log_probs(hidden[real], sampling, support)
    gaps = log_probs - micro.of(micro.batch.reference_draws)[real]
    kl = ((log_probs + support.offsets).exp() * gaps).sum(-1)
    return kl.new_zeros(micro.actions.shape).index_put(real, kl)


@torch.no_grad()
def exact(policy: Backbone, reference: Backbone, batch: Batch, sampling: Sampling) -> list[float]:
    """Over the whole vocabulary, summed over each episode's actions."""
    totals = batch.log_probs.new_zeros(len(batch.actions))
    states = sampled_hidden(batch, policy)
    for micro in MicroBatcher(reference).split(batch) if policy is not reference else ():
        real, hidden = real_positions(micro.actions), micro.of(states)
        ours = policy.head.distributions(hidden[real], real[1], sampling)
        theirs = reference.head.distributions(micro.hidden(reference)[real], real[1], sampling)
        pairs = zip(ours, theirs, strict=True)
        kls = [-q.sub_(p).nan_to_num_(0.0).mul_(p.exp_()).sum(1) for p, q in pairs]
        totals.index_add_(0, micro.rows[real[0]], torch.cat(kls))
    return totals.tolist()


def mass_outside_top_k(backbone: Backbone, batch: Batch, sampling: Sampling) -> float:
    """The probability that neither sampling nor the KL penalty sees, on a spread of positions."""
    rows, steps = (index[:: 1 + len(index) // 128] for index in real_positions(batch.actions))
    hidden = sampled_hidden(batch, backbone)[rows, steps]
    tails = [
        1 - log_probs.topk(min(sampling.top_k or 1, log_probs.shape[1])).values.exp().sum(1)
        for log_probs in backbone.head.distributions(hidden, steps, sampling)
    ]
    return float(torch.cat(tails).mean())


def control_error(kl: float, kl_target: float) -> float:
    """Too much KL counts for more than too little, since the target stands just under a limit."""
    error = kl / kl_target - 1
    return min(max(error, 2 * error, -0.25), 0.6)


def adapted_coef(kl_coef: float, error: float, last_error: float, first: float) -> float:
    """The adaptive KL controller: proportional-integral, on the coefficient's logarithm.

    KL answers several rollouts late, so the integral term alone would swing around the target.
    It stays near enough to the `first` coefficient to come back when it is needed.
    """
    kl_coef *= math.exp(2.5 * (error - last_error) + 0.1 * error)
    return min(max(kl_coef, first / 30), first * 1000)
