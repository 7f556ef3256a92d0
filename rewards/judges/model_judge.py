"""What the judges that run a local model share: tokenising users' text, and batching."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from collab_rlhf.devices import Compute, Precision
from collab_rlhf.models import loading
from collab_rlhf.models.backbone import Backbone
from collab_rlhf.models.speedups.kinds import Speedup
from collab_rlhf.models.templates import plain_ids
from collab_rlhf.models.verification import load_backbone
from collab_rlhf.rewards.judge import Judge
from collab_rlhf.settings import Count
from collab_rlhf.tokens import PAD, padded, similar_lengths

Encoded = dict[str, list[int]]


def stacked(rows: Sequence[Encoded], pad_token: int, device: torch.device) -> dict[str, Tensor]:
    """A model's inputs, padded on the right."""
    inputs = {key: padded([row[key] for row in rows]) for key in rows[0] if key != "attention_mask"}
    mask = inputs["input_ids"] != PAD
    inputs = {key: value.clamp(min=0) for key, value in inputs.items()}
    inputs["input_ids"].masked_fill_(~mask, pad_token)
    return {key: value.to(device) for key, value in {**inputs, "attention_mask": mask}.items()}


@dataclass(eq=False)
class ModelJudge(Judge):
    """Holds only its model's name, so copying a judge never copies weights."""

    reads_prefixes = True
    model: loading.ModelName
    _: KW_ONLY
    max_tokens: Count | None = None  # read at most this many; by default the model's context
    device: str = "auto"
    precision: Precision = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.model = loading.canonical(self.model)
        loading.load_tokenizer(self.model)  # a wrong name fails now, not in training
        self._revision = loading.revision(self.model)
        self.compute  # noqa: B018 - and so does a missing device

    @property
    def compute(self) -> Compute:
        loading.require_revision(str(self.model), self._revision)
        return loading.compute_for(str(self.model), self.device, self.precision)

    @property
    def backbone(self) -> Backbone:
        """It shares no work between texts, whose rounding would then depend on their neighbours."""
        shared = load_backbone(str(self.model), self.compute)
        return shared.using(shared.speedups & ~Speedup.SHARING)

    @property
    def tokenizer(self) -> Any:
        return loading.load_tokenizer(str(self.model))

    @property
    def limit(self) -> int:
        context = loading.context_length(str(self.model))
        return min(context, self.max_tokens or context)

    def encode(self, texts: Sequence[str], seconds: Sequence[str] | None = None) -> list[Encoded]:
        """Texts or pairs of texts. Where one is too long, its start gives way."""
        tokenizer, limit = self.tokenizer, self.limit
        options = {"max_length": limit, "split_special_tokens": True}
        if seconds is None:
            batch = tokenizer(list(texts), truncation=True, **options)
            return [{key: batch[key][i] for key in batch} for i in range(len(texts))]
        room = limit - tokenizer.num_special_tokens_to_add(pair=True)
        # The first of a pair gives way alone, unless the second would not fit by itself.
        cuts = ["only_first" if len(ids) < room else True for ids in plain_ids(tokenizer, seconds)]
        return [
            {key: value[0] for key, value in tokenizer([a], [b], truncation=cut, **options).items()}
            for a, b, cut in zip(texts, seconds, cuts, strict=True)
        ]

    @torch.no_grad()
    def in_batches(self, lengths: Sequence[int], run: Callable[[list[int]], Tensor]) -> Tensor:
        """`run` on batches of indices, with its results back in order.

        A CPU is given rows of one length. It wastes nothing on padding, and a text's score
        does not depend on its neighbours.
        """
        max_tokens, slack = (2048, 0.0) if self.compute.on_cpu else (16384, 1.0)
        batches = list(similar_lengths(lengths, max_tokens, slack))
        results = torch.cat([run(batch).float() for batch in batches]).cpu()
        return results[torch.tensor([index for batch in batches for index in batch]).argsort()]

    def run(
        self,
        model_class: Any,
        rows: Sequence[Encoded],
        read: Callable[[Any, Tensor], Tensor],
        **options: Any,
    ) -> Tensor:
        """`read(output, attention mask)` for each row, from the shared frozen model."""
        compute = self.compute
        network = loading.load_frozen(str(self.model), model_class, compute)
        pad_token = network.config.pad_token_id

        def run_batch(batch: list[int]) -> Tensor:
            inputs = stacked([rows[index] for index in batch], pad_token, compute.device)
            with compute.autocast():
                output = network(**inputs, **options)
            return read(output, inputs["attention_mask"])

        return self.in_batches([len(row["input_ids"]) for row in rows], run_batch)
