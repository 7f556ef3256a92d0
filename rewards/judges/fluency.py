"""Fluency under a language model."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from collab_rlhf.models import loading
from collab_rlhf.models.head import Sampling
from collab_rlhf.models.templates import plain_tokens
from collab_rlhf.rewards.judge import Sample, Verdict
from collab_rlhf.rewards.judges.model_judge import ModelJudge
from collab_rlhf.sampling.generation import token_log_probs
from collab_rlhf.tokens import PAD, padded

EMPTY_RESPONSE = -20.0  # far below any text, so that saying nothing never pays


@dataclass(eq=False)
class Fluency(ModelJudge):
    """The mean log-probability of the response's tokens, given the prompt."""

    kind = "fluency"
    model: loading.ModelName = "distilbert/distilgpt2"

    def judge(self, samples: Sequence[Sample]) -> list[Verdict]:
        backbone = self.backbone
        limit, device = self.limit, backbone.compute.device
        texts = [sample.response for sample in samples]
        tokens = plain_tokens(self.tokenizer, texts, return_offsets_mapping=True)
        responses = [ids[: limit - 1] for ids in tokens.input_ids]
        width = max(1, *map(len, responses))
        start = list(loading.end_tokens(str(self.model))[:1]) or [0]  # stands for an empty prompt
        leads = self.encode([sample.lead for sample in samples])
        prompts = [
            (lead["input_ids"] or start)[len(response) - limit :]
            for lead, response in zip(leads, responses, strict=True)
        ]

        def log_probs_of(batch: list[int]) -> Tensor:
            if backbone.encoder is None:  # cut every row at the same place, which needs no padding
                cut = min(len(prompts[i]) for i in batch)
                heads = [prompts[i][:cut] for i in batch]
                tails = padded([prompts[i][cut:] + (responses[i] or start) for i in batch])
                targets = tails.clone()
                for row, index in zip(targets, batch, strict=True):
                    row[: len(prompts[index]) - cut] = PAD
            else:
                heads = [prompts[i] for i in batch]
                tails = targets = padded([responses[i] or start for i in batch])
            hidden = backbone.hidden(padded(heads, left=True).to(device), tails.to(device))
            targets = targets.to(device)
            log_probs = token_log_probs(backbone, hidden, targets, Sampling())
            real = targets != PAD
            leftmost = torch.arange(width, device=device) < real.sum(1, keepdim=True)
            return log_probs.new_zeros(leftmost.shape).masked_scatter(leftmost, log_probs[real])

        lengths = [len(p) + len(r) for p, r in zip(prompts, responses, strict=True)]
        rows = self.in_batches(lengths, log_probs_of).tolist()
        offsets = tokens.get("offset_mapping") or [[]] * len(rows)  # not every tokenizer has them
        return [
            _verdict(row[: len(ids)], own)
            for row, ids, own in zip(rows, responses, offsets, strict=True)
        ]


def _verdict(log_probs: list[float], offsets: list[tuple[int, int]]) -> Verdict:
    shares = [value / len(log_probs) for value in log_probs]
    spans = [(end, share) for (_, end), share in zip(offsets, shares, strict=False)]
    return Verdict(sum(shares) if shares else EMPTY_RESPONSE, spans=spans)
