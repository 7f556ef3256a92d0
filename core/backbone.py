"""A causal or encoder-decoder language model behind one interface, from tokens to hidden states."""

import copy
import functools
from typing import Any, Self

import torch
from torch import Tensor, nn

from collab_rlhf import models
from collab_rlhf.devices import Compute
from collab_rlhf.errors import InputError
from collab_rlhf.head import Head, TrainedHead
from collab_rlhf.layers import for_inference, rebuilt, stack_of
from collab_rlhf.shortcuts import Shortcuts
from collab_rlhf.tokens import PAD, longest


def find_blocks(model: Any) -> nn.ModuleList:
    """The stack of transformer blocks that writes the response."""
    return stack_of(model.get_decoder())


def _output_bias(model: Any) -> Tensor | None:
    bias = getattr(model, "final_logits_bias", model.get_output_embeddings().bias)
    return None if bias is None else bias.flatten()


def positions_of(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)


class Backbone:
    """A language model, less its head's output. Views of one share every frozen weight.

    The trunk is the frozen part whose output a rollout keeps, to reuse for the reference model
    and in every epoch: a causal model's lower blocks, or an encoder.
    """

    def __init__(self, model: Any, vocabulary: int, compute: Compute) -> None:
        self.compute = compute
        self.config = model.config
        self.shortcuts = Shortcuts()
        is_seq2seq = model.config.is_encoder_decoder
        self.encoder: Any = model.get_encoder() if is_seq2seq else None
        self.decoder = model.get_decoder()
        self.start_token: int = model.generation_config.decoder_start_token_id or 0
        self.vocabulary = vocabulary
        self.softcap = getattr(self.config.get_text_config(), "final_logit_softcapping", None)
        self.logit_scale = self._measure_logit_scale(model)
        self.head = Head(*self._head_weights(model), self.softcap, compute)

        self.encoder, self.decoder = (
            part and models.unmapped(for_inference(part, compute)).to(compute.device)
            for part in (self.encoder, self.decoder)
        )
        self.blocks = list(find_blocks(self.decoder))

    @torch.no_grad()
    def _measure_logit_scale(self, model: Any) -> float:
        """Families scale or cap their logits in different places, so measure what this one does."""
        tokens = torch.arange(1, 4)[None]
        if self.encoder is None:
            expected = model(input_ids=tokens).logits[0]
            hidden = self.decoder(input_ids=tokens)[0][0]
        else:
            expected = model(input_ids=tokens, decoder_input_ids=tokens).logits[0]
            encoded = self.encoder(input_ids=tokens)[0]
            hidden = self.decoder(input_ids=tokens, encoder_hidden_states=encoded)[0][0]
        if self.softcap:
            expected = torch.atanh(expected / self.softcap) * self.softcap
        layer = model.get_output_embeddings()
        if (bias := _output_bias(model)) is not None:
            expected = expected - bias
        unusable = InputError(f"{type(model).__name__} is not a supported text generator.")
        if hidden.shape[-1] != layer.weight.shape[1]:
            raise unusable
        raw = hidden @ layer.weight.T
        scale = float((expected.double() * raw).sum() / raw.double().square().sum())
        if (expected - scale * raw).norm() > 1e-3 * expected.norm():
            raise unusable
        if self.vocabulary > (rows := len(layer.weight)):
            raise InputError(
                f"The tokenizer has {self.vocabulary} tokens, but the model only {rows}."
            )
        return 1.0 if abs(scale - 1) < 1e-5 else scale

    def _head_weights(self, model: Any) -> tuple[Tensor, Tensor | None]:
        weight, bias = model.get_output_embeddings().weight[: self.vocabulary], _output_bias(model)
        weight = weight if self.logit_scale == 1 else weight * self.logit_scale
        return weight, None if bias is None else bias[: self.vocabulary]

    def with_every_weight_of(self, model: Any, *, frozen: bool) -> Self:
        """A view with no trunk: on `model`'s own weights or, if `frozen`, on a packed copy."""
        view = copy.copy(self)
        view.shortcuts = Shortcuts()
        view.encoder, view.decoder = self.encoder and model.get_encoder(), model.get_decoder()
        weights = functools.partial(self._head_weights, model)
        if frozen:
            view.encoder = view.encoder and for_inference(view.encoder, self.compute)
            view.decoder = for_inference(view.decoder, self.compute)
            with torch.no_grad():
                view.head = Head(*weights(), self.softcap, self.compute)
        else:
            view.head = TrainedHead(weights, self.softcap, self.compute)
        return view

    def with_top(self, top: list[nn.Module]) -> Self:
        """A view whose last blocks are `top`. Those below are its trunk."""
        view = copy.copy(self)
        depth = len(self.blocks) - len(top)
        view.shortcuts = shortcuts = Shortcuts()
        blocks = [*self.blocks[:depth], *top]
        blocks = [shortcuts.sparing(block, last=block is top[-1]) for block in blocks]
        if self.encoder is None and depth and self._blocks_give_tensors:
            blocks[:depth] = map(shortcuts.trunk_block, blocks[:depth])
        view.decoder = rebuilt(self.decoder, dict(zip(self.blocks, blocks, strict=True)).get)
        return view

    @functools.cached_property
    def _blocks_give_tensors(self) -> bool:
        """A few older families return tuples, which a trunk cannot replay."""
        probe, first = Shortcuts(), self.blocks[0]
        tokens = torch.ones((1, 1), dtype=torch.long, device=self.compute.device)
        with torch.no_grad(), self.compute.autocast():
            tapped = rebuilt(self.decoder, {first: probe.trunk_block(first)}.get)
            tapped(input_ids=tokens, use_cache=False)
        return isinstance(probe.finish(), Tensor)

    def encode(self, prompts: Tensor) -> tuple[Tensor, Tensor]:
        """The encoder's output and mask. Padding moves right, as absolute positions need."""
        order = (prompts == PAD).to(torch.uint8).argsort(dim=1, stable=True)
        prompts = prompts.gather(1, order)
        mask = prompts != PAD
        return self.encoder(input_ids=prompts.clamp(min=0), attention_mask=mask)[0], mask

    def hidden(self, prompts: Tensor, responses: Tensor, trunk: Tensor | None = None) -> Tensor:
        """[batch, response length, width]: the state from which each response token is chosen.

        `trunk` is the trunk's output from generating these rows.
        """
        first, written = prompts.shape[1] - longest(prompts), responses[:, :-1]
        prompts = prompts[:, first:]
        with self.compute.autocast():
            if self.encoder is not None:
                return self._seq2seq_hidden(prompts, written, trunk)
            tokens = torch.cat([prompts, written], 1)
            mask = tokens != PAD
            self.shortcuts.wanted = responses.shape[1]
            if trunk is not None:
                self.shortcuts.replay = trunk[:, first : first + tokens.shape[1]]
            try:
                states = self.decoder(
                    input_ids=tokens.clamp(min=0),
                    attention_mask=mask,
                    position_ids=positions_of(mask),
                    use_cache=False,
                )[0]
            finally:
                self.shortcuts.finish()
        return states[:, prompts.shape[1] - 1 :].float()

    def _seq2seq_hidden(self, prompts: Tensor, written: Tensor, encoded: Tensor | None) -> Tensor:
        if encoded is None:
            encoded, mask = self.encode(prompts)
        else:
            encoded, mask = encoded[:, : prompts.shape[1]], (prompts != PAD).flip(1)
        start = written.new_full((len(written), 1), self.start_token)
        return self.decoder(
            input_ids=torch.cat([start, written.clamp(min=0)], 1),
            encoder_hidden_states=encoded,
            encoder_attention_mask=mask,
            use_cache=False,
        )[0].float()


@models.once_per_model
def load_backbone(name: str, compute: Compute) -> Backbone:
    """The shared, frozen model: every policy's reference, and its trunk."""
    model = models.load_language_model(name).requires_grad_(False)
    return Backbone(model, len(models.load_tokenizer(name)), compute)
