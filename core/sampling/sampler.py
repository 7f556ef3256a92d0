"""The sampler: tokens in; tokens and log-probabilities out. It knows no reward or environment."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from collab_rlhf.devices import halving, how_many_fit
from collab_rlhf.models.backbone import Backbone
from collab_rlhf.models.head import Sampling
from collab_rlhf.models.speedups.kinds import Speedup
from collab_rlhf.sampling.generation import Stops, generate
from collab_rlhf.sampling.shared import Past, past_lengths
from collab_rlhf.tokens import padded, unpadded


class Completion(NamedTuple):
    tokens: list[int]
    log_probs: list[float]


@dataclass
class Sampler:
    """Each sequence has a key. One that is given again must have grown from what was sampled."""

    backbone: Backbone
    sampling: Sampling
    generator: torch.Generator | None = None
    softmax_samples: int = 0
    cuda_graphs: bool = False
    static: bool | None = None  # by default, on a GPU
    keep_hidden: bool = True
    max_rows: int | None = None  # written at once; by default, as many as fit
    # By key, then by name, a tensor for each turn: a support's `ids` and `offsets`, and the
    # activations `hidden` and `trunk`, which a learner can do without.
    records: dict[Hashable, dict[str, list[Tensor]]] = field(default_factory=dict, repr=False)
    _pasts: dict[Hashable, Past] = field(default_factory=dict, repr=False)

    def complete(
        self,
        sequences: Mapping[Hashable, list[int]],
        max_new_tokens: int,
        stops: Stops | None = None,
        *,
        more_turns: bool = False,
    ) -> list[Completion]:
        """With `more_turns`, the cache is kept, and the next call reads only what is new."""
        each = self._bytes_per_row(max(map(len, sequences.values())), max_new_tokens)
        fitting = how_many_fit(self.backbone.compute.device, each)
        keys, completions = list(sequences), list[Completion]()

        def finish(rows: int) -> None:
            self.max_rows = rows if rows < len(keys) else self.max_rows
            if rows < len(keys):  # the caches of all the rows could not be kept either
                self._pasts = {}
            while wave := {key: sequences[key] for key in keys[len(completions) :][:rows]}:
                keeps = more_turns and rows == len(keys)
                completions.extend(self._complete(wave, max_new_tokens, stops, keeps))

        halving(min(len(keys), fitting, self.max_rows or fitting), finish)
        return completions

    def _bytes_per_row(self, read: int, written: int) -> int:
        """Roughly: its cache, the activations of its prompt, the states kept, and its logits."""
        config = self.backbone.config.get_text_config(decoder=True)
        width, heads = self.backbone.width, getattr(config, "num_attention_heads", 1)
        key_width = width * (getattr(config, "num_key_value_heads", None) or heads) // heads
        itemsize = self.backbone.compute.dtype.itemsize
        cache = 2 * len(self.backbone.blocks) * key_width * (read + written)
        states = width * (16 * read + 4 * written)
        return (cache + states) * itemsize + 16 * self.backbone.vocabulary

    def _complete(
        self,
        sequences: Mapping[Hashable, list[int]],
        max_new_tokens: int,
        stops: Stops | None,
        more_turns: bool,
    ) -> list[Completion]:
        resumed = all(key in self._pasts for key in sequences)
        pasts = [self._pasts[key] for key in sequences] if resumed else []
        known = past_lengths(pasts, len(sequences))
        unread = [ids[count:] for ids, count in zip(sequences.values(), known, strict=True)]
        self._pasts = {}
        generation = generate(
            self.backbone,
            padded(unread, left=True),
            max_new_tokens,
            self.sampling,
            self.generator,
            softmax_samples=self.softmax_samples,
            static=self.static,
            cuda_graphs=self.cuda_graphs,
            stops=stops,
            pasts=pasts,
            keep_hidden=self.keep_hidden,
            keep_pasts=more_turns and Speedup.SHARING in self.backbone.speedups,
        )
        per_token = {} if generation.hidden is None else {"hidden": generation.hidden}
        per_token |= generation.support._asdict() if generation.support else {}
        completions, width = [], generation.prompts.shape[1]
        rows = zip(
            sequences, unpadded(generation.responses), generation.log_probs.tolist(), strict=True
        )
        for row, (key, tokens, log_probs) in enumerate(rows):
            completions.append(Completion(tokens, log_probs[: len(tokens)]))
            own = self.records.setdefault(key, defaultdict(list))
            for name, record in per_token.items():
                own[name].append(record[row, : len(tokens)])
            if generation.trunk is not None:
                read = slice(width - len(unread[row]), width + len(tokens) - 1)
                read = slice(len(unread[row])) if self.backbone.encoder else read
                own["trunk"] = [*(own["trunk"] if resumed else ()), generation.trunk[row, read]]
            if row in generation.pasts:
                self._pasts[key] = generation.pasts[row]
        return completions

    def forget_pasts(self) -> None:
        self._pasts = {}
