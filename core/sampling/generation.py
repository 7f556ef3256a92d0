"""Batched generation, which keeps what training needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from collab_rlhf.models.backbone import Backbone
from collab_rlhf.models.head import Sampling, Support
from collab_rlhf.models.speedups.kinds import Speedup
from collab_rlhf.sampling.decoding import Decoding, start_decoding
from collab_rlhf.sampling.shared import Past, SharedDecoding, past_lengths
from collab_rlhf.tokens import PAD, longest

# A GPU is asked only this often whether every row has ended, since the answer stalls it.
SYNC_EVERY = 16
# Rows leave once this share of them has ended. That copies the cache, and a GPU needs a new graph.
DROP_SHARE, STATIC_DROP_SHARE = 0.2, 0.4
MIN_STATIC_ROWS = 16  # with fewer, a GPU's step is no shorter

DRAW_BLOCK = 64

Stops = Callable[[list[int]], bool]  # whether a response ends with these tokens


@dataclass
class Generation:
    """Responses with, for each token, [batch, length, ...] records of how it was chosen."""

    prompts: Tensor
    responses: Tensor
    log_probs: Tensor
    hidden: Tensor | None
    support: Support | None
    trunk: Tensor | None
    pasts: dict[int, Past]  # by row, if they were asked for


def _search(probs: Tensor, quantiles: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse distribution function, and how far into each pick its quantile fell."""
    cumulative = probs.cumsum(-1)
    total = cumulative[..., -1:]
    picks = torch.searchsorted(cumulative, points := quantiles * total, right=True)
    picks = picks.clamp_(max=probs.shape[-1] - 1)
    # Rounding can land on a token of no probability. The median token has some.
    median = torch.searchsorted(cumulative, total / 2)
    picks = torch.where(probs.gather(-1, picks) > 0, picks, median)
    within = 1 - (cumulative.gather(-1, picks) - points) / probs.gather(-1, picks)
    return picks, within.clamp_(0, 1)


def draw(probs: Tensor, quantiles: Tensor) -> Tensor:
    """A block of tokens, then a token in it: running sums are slow, so both are kept short."""
    if rest := -probs.shape[1] % DRAW_BLOCK:
        probs = torch.nn.functional.pad(probs, (0, rest))
    blocks = probs.view(len(probs), -1, DRAW_BLOCK)
    chosen, within = _search(blocks.sum(-1), quantiles)
    rows = torch.arange(len(probs), device=probs.device)[:, None]
    return chosen * DRAW_BLOCK + _search(blocks[rows, chosen], within[..., None])[0][..., 0]


def choose(
    logits: Tensor, top_k: int | None, softmax_samples: int, generator: torch.Generator | None
) -> tuple[Tensor, Tensor, Support | None]:
    """One token a row, its log-probability, and the support that the loss is to use."""
    support, draws = None, softmax_samples or 1
    if top_k is not None:
        logits, ids = logits.topk(min(top_k, logits.shape[1]), sorted=False)
        support, draws = Support(ids, torch.where(logits.isfinite(), 0.0, -torch.inf)), 1
    probs = logits.softmax(-1)
    quantiles = torch.rand((len(probs), draws), generator=generator, device=probs.device)
    if draws > 1:  # the first draw is the token; the rest spread evenly over the distribution
        quantiles[:, 1:] += torch.arange(draws - 1, device=probs.device)
        quantiles[:, 1:] /= draws - 1
    picks = draw(probs, quantiles)
    log_probs = probs.gather(1, picks).log()
    if support is not None:
        picks = support.ids.gather(1, picks)
    elif draws > 1:
        support = Support(picks, -(log_probs.exp() * draws).log())
    return picks[:, 0], log_probs[:, 0], support


class _Buffer:
    """Named [batch, length, ...] records, filled a step at a time for the rows still active."""

    def __init__(self, batch: int, length: int) -> None:
        self.shape = (batch, length)
        self.records: dict[str, Tensor] = {}

    def write(self, rows: Tensor | slice, step: int, **values: Tensor) -> None:
        for name, value in values.items():
            if name not in self.records:
                fill = PAD if name == "responses" else 0
                self.records[name] = value.new_full((*self.shape, *value.shape[1:]), fill)
            self.records[name][rows, step] = value


@torch.no_grad()
def generate(
    backbone: Backbone,
    prompts: Tensor,
    max_new_tokens: int,
    sampling: Sampling,
    generator: torch.Generator | None = None,
    *,
    softmax_samples: int = 0,
    static: bool | None = None,
    cuda_graphs: bool = False,
    stops: Stops | None = None,
    pasts: Sequence[Past] = (),
    keep_pasts: bool = False,
    keep_hidden: bool = True,
) -> Generation:
    """Sample a response to each left-padded prompt, which follows its row's past.

    It ends with an end token, where `stops` says, or at the limit.
    """
    device = backbone.compute.device
    static = not backbone.compute.on_cpu if static is None else static
    prompts = prompts[:, -longest(prompts) :].to(device)
    decoding = _start(backbone, prompts, max_new_tokens - 1, static, cuda_graphs, pasts)
    trunk = decoding.trunk

    buffer = _Buffer(len(prompts), max_new_tokens)
    rows: Tensor | slice = slice(None)
    ended = torch.zeros(len(prompts), dtype=torch.bool, device=device)
    end_tokens = torch.tensor(sampling.end_tokens, dtype=torch.long, device=device)
    steps = torch.arange(max_new_tokens, device=device)
    indices, asked = torch.arange(len(prompts), device=device), 0
    known = past_lengths(pasts, len(prompts))
    new_pasts: dict[int, Past] = {}

    def note_pasts(leaving: Tensor) -> None:
        for place in leaving.nonzero()[:, 0].tolist() if keep_pasts else ():
            assert isinstance(decoding, SharedDecoding)
            row = int(indices[rows][place])
            read = (prompts[row] != PAD).sum() + (buffer.records["responses"][row] != PAD).sum() - 1
            new_pasts[row] = decoding.past(place, known[row] + int(read))

    for step in range(max_new_tokens):
        logits = backbone.head.logits(decoding.hidden, steps[step : step + 1], sampling)
        tokens, log_probs, support = choose(logits, sampling.top_k, softmax_samples, generator)
        buffer.write(rows, step, responses=tokens.masked_fill(ended, PAD), log_probs=log_probs)
        buffer.write(rows, step, **support._asdict() if support else {})
        if keep_hidden:
            buffer.write(rows, step, hidden=decoding.hidden)
        ended = ended | (tokens[:, None] == end_tokens).any(1)
        may_ask = step >= sampling.min_new_tokens and (not static or (step + 1) % SYNC_EVERY == 0)
        is_last = step + 1 == max_new_tokens
        if stops and (may_ask or is_last):
            ended |= _cut_at_stops(buffer.records["responses"], range(asked, step + 1), stops)[rows]
            asked = step + 1
        if is_last or (may_ask and ended.all()):
            break
        if may_ask and decoding.can_drop_rows and _should_drop(ended, static):
            note_pasts(ended)
            going = (~ended).nonzero()[:, 0]
            decoding.keep(going)
            rows, tokens, ended = indices[rows][going], tokens[going], ended[going]
        decoding.step(tokens)
        if decoding.trunk is not None:
            buffer.write(rows, step, trunk=decoding.trunk[:, 0])
    note_pasts(torch.ones_like(ended))

    length = longest(buffer.records["responses"])
    kept = {name: record[:, :length] for name, record in buffer.records.items()}
    if trunk is not None and "trunk" in kept:
        trunk = torch.cat([trunk, kept["trunk"]], 1)
    support = Support(kept["ids"], kept["offsets"]) if "ids" in kept else None
    return Generation(
        prompts, kept["responses"], kept["log_probs"], kept.get("hidden"), support, trunk, new_pasts
    )


def _should_drop(ended: Tensor, static: bool) -> bool:
    share = int(ended.sum()) / len(ended)
    if static:
        return share >= STATIC_DROP_SHARE and len(ended) > MIN_STATIC_ROWS
    return share >= DROP_SHARE


def _cut_at_stops(responses: Tensor, steps: range, stops: Stops) -> Tensor:
    """Pad each response from where it stopped, if it did at one of `steps`. Gives which did."""
    stopped = torch.zeros(len(responses), dtype=torch.bool)
    for row, tokens in enumerate(responses[:, : steps.stop].tolist()):
        ends = (step + 1 for step in steps if tokens[step] != PAD and stops(tokens[: step + 1]))
        if end := next(ends, 0):
            responses[row, end:], stopped[row] = PAD, True
    return stopped.to(responses.device)


def _start(
    backbone: Backbone,
    prompts: Tensor,
    room: int,
    static: bool,
    graphs: bool,
    pasts: Sequence[Past],
) -> Decoding | SharedDecoding:
    sound = backbone.speedups
    if not static and Speedup.SHARING not in sound and Speedup.REORDERING in sound:
        distinct, rows = prompts.unique(dim=0, return_inverse=True)
        if len(distinct) <= 0.8 * len(prompts) and backbone.batches(prompts, room) is None:
            decoding = Decoding(backbone, distinct, room)  # a group reads its prompt once
            decoding.keep(rows)
            return decoding
    return start_decoding(backbone, prompts, room, static=static, graphs=graphs, pasts=pasts)


def real_positions(responses: Tensor) -> tuple[Tensor, Tensor]:
    """The row and the step of every token that is not padding, for indexing."""
    rows, steps = (responses != PAD).nonzero(as_tuple=True)
    return rows, steps


def token_log_probs(
    backbone: Backbone,
    hidden: Tensor,
    responses: Tensor,
    sampling: Sampling,
    support: Support | None = None,
) -> Tensor:
    """[batch, length] log-probabilities of `responses`, with 0 at padding."""
    real = real_positions(responses)
    support = support and Support(support.ids[real], support.offsets[real])
    values = backbone.head.log_probs(hidden[real], responses[real], real[1], sampling, support)
    return values.new_zeros(responses.shape).index_put(real, values)
