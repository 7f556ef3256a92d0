"""A causal or encoder-decoder language model behind one interface, from tokens to hidden states."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from collab_rlhf.devices import Compute
from collab_rlhf.models import loading, quantization
from collab_rlhf.models.head import Head, TrainedHead
from collab_rlhf.models.speedups.attention import Attend, use_own_attention
from collab_rlhf.models.speedups.fusions import (
    with_fused_norms,
    with_joined_layers,
    with_narrow_rotary,
)
from collab_rlhf.models.speedups.kinds import Speedup
from collab_rlhf.models.speedups.layers import (
    for_inference,
    placed,
    rebuilt,
    stack_of,
    with_fused_gelu,
)
from collab_rlhf.models.speedups.shortcuts import Shortcuts
from collab_rlhf.models.speedups.tree import MIN_PRODUCTS_LENGTH, KeysAndValues, PrefixTree, Stem
from collab_rlhf.tokens import PAD, longest

MAX_SHARE_FOR_A_TREE = 0.85  # of a short batch's tokens; with more, gathering them does not pay
SOFTCAP_NAMES = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


def find_blocks(model: Any) -> nn.ModuleList:
    """The stack of transformer blocks that writes the response."""
    decoder = model.get_decoder()
    return stack_of(model if decoder is model.get_output_embeddings() else decoder)


def every_block(model: Any) -> list[nn.Module]:
    """Those, after an encoder's."""
    encoder = stack_of(model.get_encoder()) if model.config.is_encoder_decoder else ()
    return [*encoder, *find_blocks(model)]


def start_token(model: Any) -> int:
    """What an encoder-decoder model's decoder reads first, as in Transformers' `generate`."""
    settings = model.generation_config
    return next(
        (t for t in (settings.decoder_start_token_id, settings.bos_token_id) if t is not None), 0
    )


class HeadInput(nn.Module):
    """A whole causal model as a decoder: it gives what the output layer would have read."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.states: list[Tensor] = []
        tap = nn.Identity()
        tap.register_forward_hook(lambda _, inputs, __: self.states.append(inputs[0]))
        self.model = rebuilt(model, {model.get_output_embeddings(): tap}.get)

    def forward(self, **inputs: Any) -> tuple[Tensor]:
        self.model(**inputs)
        return (self.states.pop(),)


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

    head: Head
    blocks: list[nn.Module]
    # The shortcuts that are sound under so many trained blocks.
    shortcuts_for: Callable[[int], Speedup]

    def __init__(self, model: Any, decoder: nn.Module, vocabulary: int, filler: int) -> None:
        """Plain, and with no head yet. The token `filler` stands in for padding."""
        self.compute = Compute(model.device, torch.float32)
        self.config, self.speedups, self.shortcuts = model.config, Speedup(0), Shortcuts()
        self.encoder: Any = model.get_encoder() if model.config.is_encoder_decoder else None
        self.decoder = decoder
        self.start_token = start_token(model)
        self.rope_switch = loading.rope_switch(model.config)
        self.vocabulary, self.filler = vocabulary, filler
        text_config = self.config.get_text_config(decoder=True)
        self.softcap = next(filter(None, (getattr(text_config, n, 0) for n in SOFTCAP_NAMES)), None)
        self.logit_scale = 1.0
        self.width: int = model.get_output_embeddings().weight.shape[1]

    @torch.no_grad()
    def measure_logit_scale(self, model: Any, hidden: Tensor, logits: Tensor) -> None:
        """Families scale their logits in different places, so measure what this one does."""
        if self.softcap:
            logits = torch.atanh(logits / self.softcap) * self.softcap
        raw = (hidden @ model.get_output_embeddings().weight[: self.vocabulary].T).double()
        if (bias := _output_bias(model)) is not None:
            logits = logits - bias[: self.vocabulary]
        known = logits.isfinite()  # a cap can be reached
        scale = float((logits * raw)[known].sum() / raw[known].square().sum())
        self.logit_scale = 1.0 if abs(scale - 1) < 1e-5 else scale

    def using(self, speedups: Speedup) -> Self:
        """A view that reads its batches with these."""
        view = copy.copy(self)
        view.speedups = speedups | self.speedups & Speedup.PACKING
        return view

    def placed(self, model: Any, compute: Compute, *, packed: bool) -> Self:
        """A view of the plain backbone on a device, with a head."""
        view = copy.copy(self)
        view.compute, view.speedups = compute, Speedup.PACKING if packed else Speedup(0)
        view.head = Head(*self._head_weights(model), self.softcap, compute)
        use_own_attention(model, packed)
        quantization.multiply_in(model, compute.dtype)
        view.encoder, view.decoder = (
            part and placed(view.frozen(with_fused_gelu(part)), compute, narrow=packed)
            for part in (self.encoder, self.decoder)
        )
        if packed:
            view.decoder = with_narrow_rotary(with_fused_norms(view.decoder), compute)
        view.blocks = list(stack_of(view.decoder))
        return view

    def frozen(self, module: nn.Module) -> nn.Module:
        """A view of a part of this model, packed if the model can be."""
        if Speedup.PACKING not in self.speedups:
            return module
        if self.encoder is None:  # or its queries and keys would have different inputs
            module = with_joined_layers(module, self.compute)
        return for_inference(module, self.compute)

    def _head_weights(self, model: Any) -> tuple[Tensor, Tensor | None]:
        weight, bias = model.get_output_embeddings().weight[: self.vocabulary], _output_bias(model)
        weight = weight if self.logit_scale == 1 else weight.float() * self.logit_scale
        return weight, None if bias is None else bias[: self.vocabulary].float()

    def with_every_weight_of(self, model: Any, *, frozen: bool) -> Self:
        """A view with no trunk: on `model`'s own weights or, if `frozen`, on a packed copy."""
        view = copy.copy(self)
        view.shortcuts = Shortcuts()
        view.encoder, view.decoder = self.encoder and model.get_encoder(), model.get_decoder()
        if isinstance(self.decoder, HeadInput):
            view.decoder = HeadInput(model)
        weights = functools.partial(self._head_weights, model)
        if frozen:
            view.encoder = view.encoder and self.frozen(view.encoder)
            view.decoder = self.frozen(view.decoder)
            with torch.no_grad():
                view.head = Head(*weights(), self.softcap, self.compute)
        else:
            view.head = TrainedHead(weights, self.vocabulary, self.softcap, self.compute)
        return view

    def with_top(self, top: list[nn.Module], allowed: Speedup | None = None) -> Self:
        """A view whose last blocks are `top`. Those below are its trunk."""
        allowed = self.shortcuts_for(len(top)) if allowed is None else allowed
        view = copy.copy(self)
        depth = len(self.blocks) - len(top)
        view.shortcuts = shortcuts = Shortcuts()
        blocks = [*self.blocks[:depth], *top]
        if Speedup.SPARING in allowed:
            blocks = [shortcuts.sparing(block, last=block is top[-1]) for block in blocks]
        if Speedup.TRUNK in allowed and self.encoder is None:
            blocks[:depth] = map(shortcuts.trunk_block, blocks[:depth])
        view.decoder = rebuilt(self.decoder, dict(zip(self.blocks, blocks, strict=True)).get)
        return view

    def batches(self, prompts: Tensor, room: int) -> list[Tensor] | None:
        """The rows of each length, if they cannot all be read together for `room` tokens more."""
        switch, pads = self.rope_switch, Speedup.PADDING in self.speedups
        if pads and switch is None:
            return None
        lengths = (prompts != PAD).sum(1)
        if pads and switch and not int(lengths.min()) <= switch < int(lengths.max()) + room:
            return None
        return [(lengths == length).nonzero()[:, 0] for length in lengths.unique()]

    def filled(self, tokens: Tensor) -> Tensor:
        return tokens.masked_fill(tokens == PAD, self.filler)

    def padding_inputs(self, mask: Tensor, positions: Tensor) -> dict[str, Tensor]:
        """A model that is given no padding counts its positions itself."""
        pads = Speedup.PADDING in self.speedups
        return {"attention_mask": mask, "position_ids": positions} if pads else {}

    def encode(self, prompts: Tensor) -> tuple[Tensor, Tensor]:
        """The encoder's output and mask. Padding moves right, as absolute positions need."""
        order = (prompts == PAD).to(torch.uint8).argsort(dim=1, stable=True)
        prompts = prompts.gather(1, order)
        mask = prompts != PAD
        return self.encoder(input_ids=self.filled(prompts), attention_mask=mask)[0], mask

    def read(
        self, tokens: Tensor, positions: Tensor, attend: Attend
    ) -> tuple[Tensor, Tensor | None]:
        """The decoder's states with `attend` for its attention, and the trunk's output."""
        unused_mask = torch.empty((1, 1, 1, 1), device=tokens.device)  # or it would build one
        try:
            with self.compute.autocast():
                states = self.decoder(
                    input_ids=tokens,
                    position_ids=positions,
                    attention_mask=unused_mask,
                    use_cache=False,
                    attend=attend,
                )[0]
        finally:
            trunk = self.shortcuts.finish()
        return states, trunk

    def read_tree(
        self, tree: PrefixTree, tokens: Tensor, wanted: Tensor, trunk: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The same for a tree of `tokens`. Only the states at the `wanted` places are whole."""
        self.shortcuts.replay = None if trunk is None else tree.packed(trunk)
        self.shortcuts.read = torch.zeros_like(tree.rows, dtype=torch.bool)[None]
        self.shortcuts.read[0, wanted] = True
        attend = functools.partial(tree.attend, self.compute.dtype)
        states, trunk = self.read(tree.packed(tokens), tree.positions[None], attend)
        return states[0], trunk

    def read_stem(self, tokens: Tensor, trunk: Tensor | None, parent: Stem | None) -> Stem:
        """From one row of tokens, with no padding."""
        tree, layers = PrefixTree(tokens, parent), KeysAndValues()
        tree.layers = layers
        self.read_tree(tree, tokens, tree.places[:, -1], trunk)
        tree.layers = None  # a checkpointed block runs again
        return Stem(tokens.shape[1], layers)

    def hidden(
        self,
        prompts: Tensor,
        responses: Tensor,
        trunk: Tensor | None = None,
        stem: Stem | None = None,
    ) -> Tensor:
        """[batch, response length, width]: the state from which each response token is chosen.

        `trunk` is the trunk's output from generating these rows. Every prompt goes on past `stem`.
        """
        if Speedup.SHARING in self.speedups:
            tokens = torch.cat([prompts, responses[:, :-1]], 1)
            tree = PrefixTree(tokens, stem)
            padded_size = len(tokens) * (longest(prompts) + responses.shape[1] - 1)
            pays = tree.size <= MAX_SHARE_FOR_A_TREE * padded_size
            if stem or pays or tree.longest >= MIN_PRODUCTS_LENGTH:
                places = tree.places[:, prompts.shape[1] - 1 :]
                states = self.read_tree(tree, tokens, places, trunk)[0].float()
                # Indexing would add a shared state's gradients in an order that varies.
                return states.index_select(0, places.flatten()).unflatten(0, places.shape)
        if (batches := self.batches(prompts, responses.shape[1] - 1)) is None:
            return self._hidden(prompts, responses, trunk)
        parts = [self._hidden_of_equals(prompts[rows], responses[rows]) for rows in batches]
        return torch.cat(parts)[torch.cat(batches).argsort()]

    def _hidden_of_equals(self, prompts: Tensor, responses: Tensor) -> Tensor:
        """Tokens that were chosen before the rotary switch are read without those after it."""
        states = self._hidden(prompts, responses, None)
        early = (self.rope_switch or 0) - longest(prompts) + 1
        if not 0 < early < responses.shape[1]:
            return states
        return torch.cat([self._hidden(prompts, responses[:, :early], None), states[:, early:]], 1)

    def _hidden(self, prompts: Tensor, responses: Tensor, trunk: Tensor | None) -> Tensor:
        first, earlier = prompts.shape[1] - longest(prompts), responses[:, :-1]
        prompts = prompts[:, first:]
        with self.compute.autocast():
            if self.encoder is not None:
                return self._seq2seq_hidden(prompts, earlier, trunk)
            tokens = torch.cat([prompts, earlier], 1)
            mask = tokens != PAD
            self.shortcuts.wanted = responses.shape[1]
            if trunk is not None:
                self.shortcuts.replay = trunk[:, first : first + tokens.shape[1]]
            try:
                states = self.decoder(
                    input_ids=self.filled(tokens),
                    use_cache=False,
                    **self.padding_inputs(mask, positions_of(mask)),
                )[0]
            finally:
                self.shortcuts.finish()
        return states[:, prompts.shape[1] - 1 :].float()

    def _seq2seq_hidden(self, prompts: Tensor, earlier: Tensor, encoded: Tensor | None) -> Tensor:
        if encoded is None:
            encoded, mask = self.encode(prompts)
        else:
            encoded, mask = encoded[:, : prompts.shape[1]], (prompts != PAD).flip(1)
        start = earlier.new_full((len(earlier), 1), self.start_token)
        return self.decoder(
            input_ids=torch.cat([start, self.filled(earlier)], 1),
            encoder_hidden_states=encoded,
            encoder_attention_mask=mask,
            use_cache=False,
        )[0].float()
