"""Fluency under a language model."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from collab_rlhf import models
from collab_rlhf.backbone import load_backbone
from collab_rlhf.head import Sampling
from collab_rlhf.rewards.judge import Sample
from collab_rlhf.rewards.model_judge import ModelJudge, plain_ids
from collab_rlhf.sampling import token_log_probs
from collab_rlhf.tokens import PAD, padded

EMPTY_RESPONSE = -20.0  # far below any text, so that saying nothing never pays


@dataclass(eq=False)
class Fluency(ModelJudge):
    """The mean log-probability of the response's tokens, given the prompt."""

    kind = "fluency"
    model: models.ModelName = "distilbert/distilgpt2"

    def judge(self, samples: Sequence[Sample]) -> list[float]:
        backbone = load_backbone(str(self.model), self.compute)
        limit, device = self.limit, backbone.compute.device
        responses = plain_ids(self.tokenizer, [sample.response for sample in samples])
        responses = [ids[: limit - 1] for ids in responses]
        start = list(models.end_tokens(str(self.model))[:1]) or [0]  # stands for an empty prompt
        leads = self.encode([sample.lead for sample in samples])
        prompts = [
            (lead["input_ids"] or start)[len(response) - limit :]
            for lead, response in zip(leads, responses, strict=True)
        ]

        def mean_log_probs(batch: list[int]) -> Tensor:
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
            return log_probs.double().sum(1) / (targets != PAD).sum(1)

        lengths = [len(p) + len(r) for p, r in zip(prompts, responses, strict=True)]
        means = self.in_batches(lengths, mean_log_probs).tolist()
        return [mean if ids else EMPTY_RESPONSE for mean, ids in zip(means, responses, strict=True)]
