"""Between text and the policy's tokens."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from collab_rlhf import models
from collab_rlhf.backbone import Backbone
from collab_rlhf.envs.prompts import Prompt
from collab_rlhf.envs.spaces import TextSpec
from collab_rlhf.errors import InputError
from collab_rlhf.rewards.judge import Messages, Sample, as_text
from collab_rlhf.sampling import Generation, generate
from collab_rlhf.tokens import padded, unpadded

DECODING_CONTEXT = 4  # tokens; enough to hold a split character


@dataclass(frozen=True)
class Opening:
    """A prompt as the policy reads it."""

    prompt: Prompt
    ids: list[int]
    text: str  # what is left of it, if it was cut
    cut: bool


@dataclass(frozen=True)
class Codec:
    spec: TextSpec

    @functools.cached_property
    def tokenizer(self) -> Any:
        return models.load_tokenizer(self.spec.model)

    @functools.cached_property
    def continues(self) -> bool:
        return not models.load_config(self.spec.model).is_encoder_decoder

    def __reduce__(self) -> tuple:
        return Codec, (self.spec,)  # a copy finds the shared tokenizer for itself

    def open(self, prompt: Prompt) -> Opening:
        """Tokenise a prompt, and cut it to `max_prompt_tokens`. Added special tokens stay."""
        tokenizer, content, limit = self.tokenizer, prompt.content, self.spec.max_prompt_tokens
        if not isinstance(content, str) and tokenizer.chat_template:
            return self._open_chat(prompt, content)
        text = content if isinstance(content, str) else as_text(content) + "\n\n"
        encoded = tokenizer(text, return_special_tokens_mask=True, verbose=False)
        ids, added = encoded.input_ids, encoded.special_tokens_mask
        if all(added):
            raise InputError(f"The prompt {text!r:.80} has no tokens.")
        if len(ids) <= limit:
            return Opening(prompt, ids, as_text(content), cut=False)
        first, last = added.index(0), len(ids) - added[::-1].index(0)
        room = max(1, limit - sum(added))
        body = ids[first : first + room] if self.spec.keep == "start" else ids[last - room : last]
        ids = (ids[:first] + body + ids[last:])[-limit:]
        return Opening(prompt, ids, self.decode(body), cut=True)

    def _open_chat(self, prompt: Prompt, messages: Messages) -> Opening:
        """A chat always keeps its end, where the template asks for the reply."""
        tokenizer, limit = self.tokenizer, self.spec.max_prompt_tokens
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        start = ids[:1] if ids[0] == tokenizer.bos_token_id and limit > 1 else []
        kept = start + ids[len(start) :][len(start) - limit :]
        return Opening(prompt, kept, as_text(messages), cut=len(ids) > limit)

    def decode(self, ids: Sequence[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return self.tokenizer.decode(list(ids), **options)

    def sample(self, opening: Opening, response: Sequence[int], *, partial: bool = False) -> Sample:
        """What the judges are shown."""
        content = opening.prompt.content
        # Decoded alone, a continuation can lose the space that it starts with.
        joins = isinstance(content, str) and self.continues
        context = opening.ids[-DECODING_CONTEXT:] if joins else []
        ended = bool(response) and response[-1] in self.spec.end_tokens
        said = response[:-1] if ended else response
        before, joined = self.decode(context), self.decode([*context, *said])
        text = joined[len(before) :] if joined.startswith(before) else self.decode(said)
        return Sample(
            opening.text,
            text,
            None if isinstance(content, str) else content,
            opening.prompt.columns,
            partial,
            self.continues,
            finished=ended
            or (not partial and self.spec.min_new_tokens == self.spec.max_new_tokens),
            tokens=TokenTexts(self, context, list(response), text),
        )

    def respond(
        self, backbone: Backbone, openings: Sequence[Opening], generator: torch.Generator
    ) -> tuple[Generation, list[Sample]]:
        """A response to each, at temperature 1 from the whole vocabulary."""
        prompts = padded([opening.ids for opening in openings], left=True)
        written = generate(
            backbone, prompts, self.spec.max_new_tokens, self.spec.sampling(), generator
        )
        pairs = zip(openings, unpadded(written.responses), strict=True)
        return written, [self.sample(opening, response) for opening, response in pairs]


@dataclass
class TokenTexts(Sequence[str]):
    """A response's text, cut where its tokens end. It is worked out only if it is read."""

    codec: Codec
    context: list[int]
    ids: list[int]
    text: str

    @functools.cached_property
    def _texts(self) -> list[str]:
        ids, decode, ends = self.context + self.ids, self.codec.decode, [0]
        for at in range(len(self.context), len(ids) - 1):
            before = ids[max(0, at - DECODING_CONTEXT) : at]
            ends.append(ends[-1] + len(decode([*before, ids[at]])) - len(decode(before)))
        cuts = itertools.accumulate([*ends, len(self.text)], max)
        return [self.text[start:end] for start, end in itertools.pairwise(cuts)][: len(self)]

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: Any) -> Any:
        return self._texts[index]
