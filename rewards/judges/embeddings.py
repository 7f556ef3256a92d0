"""Judges that read a frozen encoder's embeddings. Those on one encoder share its work."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import AutoModel

from collab_rlhf.errors import InputError
from collab_rlhf.models import loading
from collab_rlhf.rewards.judge import Sample
from collab_rlhf.rewards.judges.model_judge import Encoded, ModelJudge
from collab_rlhf.rewards.judges.words import without
from collab_rlhf.settings import Finite

REMEMBERED_TEXTS = 20_000


def mean_pooled(output: Any, mask: Tensor) -> Tensor:
    weights = mask[..., None].float()
    return (output[0].float() * weights).sum(1) / weights.sum(1)


@functools.cache
def _memory(*_encoder: object) -> dict[str, Tensor]:
    return {}


@dataclass(eq=False)
class Embedder(ModelJudge):
    model: loading.ModelName = "sentence-transformers/all-MiniLM-L6-v2"

    def embed(self, texts: Sequence[str]) -> Tensor:
        """Unit vectors. Recent texts, such as prompts, are not embedded again."""
        memory = _memory(loading.fingerprint(str(self.model)), self.compute, self.limit)
        if len(memory) > REMEMBERED_TEXTS:
            memory.clear()
        if new := [text for text in dict.fromkeys(texts) if text not in memory]:
            pooled = self.run(AutoModel, self.encode([text or " " for text in new]), mean_pooled)
            memory.update(zip(new, torch.nn.functional.normalize(pooled), strict=True))
        return torch.stack([memory[text] for text in texts])


@dataclass(eq=False)
class Relevance(Embedder):
    """The cosine between the embeddings of the prompt, or of its row's `column`, and the response.

    With `new_words`, the prompt's words are first taken out of the response, so an echo gets 0.
    """

    kind = "relevance"
    _: KW_ONLY
    column: str | None = None
    new_words: bool = False

    def check(self, columns: Mapping[str, Any]) -> None:
        if self.column:
            self.value(columns, self.column)

    def judge(self, samples: Sequence[Sample]) -> list[float]:
        subjects = [self.cell(s, self.column) if self.column else s.prompt for s in samples]
        said = [without(s.response, s.prompt) if self.new_words else s.response for s in samples]
        cosines = (self.embed(subjects) * self.embed(said)).sum(1).tolist()
        return [
            c if text or not self.new_words else 0.0 for c, text in zip(cosines, said, strict=True)
        ]


@dataclass(eq=False)
class Probe(Embedder):
    """A linear reward on an encoder's embedding, as `fit_reward` learns it."""

    kind = "probe"
    coefficients: list[Finite] = field(default_factory=list, repr=False)
    reads: Literal["text", "response"] = "response"

    def _texts(self, samples: Sequence[Sample]) -> list[str]:
        return [s.text if self.reads == "text" else s.response for s in samples]

    def inputs(self, samples: Sequence[Sample]) -> list[Encoded]:
        return self.encode(self._texts(samples))

    def features(self, samples: Sequence[Sample]) -> Tensor:
        return self.embed(self._texts(samples))

    def judge(self, samples: Sequence[Sample]) -> list[float]:
        features = self.features(samples)
        if len(self.coefficients) != features.shape[1]:
            raise InputError(
                f"The probe {self.name!r} has {len(self.coefficients)} coefficients, but its "
                f"encoder gives {features.shape[1]} numbers. Learn them with fit-reward."
            )
        return (features.double() * torch.tensor(self.coefficients)).sum(1).tolist()
