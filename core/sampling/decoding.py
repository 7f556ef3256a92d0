"""Running a backbone one token at a time, on Transformers' caches or with none."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import CacheLayerMixin

from collab_rlhf.models.backbone import Backbone, positions_of
from collab_rlhf.models.speedups.kinds import Speedup
from collab_rlhf.sampling.caches import new_cache
from collab_rlhf.sampling.graphs import Replayed
from collab_rlhf.sampling.shared import Past, SharedDecoding
from collab_rlhf.tokens import PAD, longest

MAX_SHARE_TO_SKIP_PADDING = 0.8  # of real tokens; with more, gathering them does not pay
# Those whose steps are known never to branch on a value, which a graph would freeze.
GRAPHED_FAMILIES = ("gpt2", "gpt_neox", "llama", "qwen2", "qwen3", "t5")


class Decoding:
    """A batch of responses being written. `hidden` is the state that chooses each next token.

    With `static`, a step has fixed shapes and never waits for the host, which a GPU wants.
    Without it, attention reads only the filled cache and rows can leave, which suits a CPU.
    """

    hidden: Tensor
    trunk: Tensor | None  # the trunk's output for the tokens just read
    can_drop_rows = False

    def __init__(
        self,
        backbone: Backbone,
        context: Tensor,
        room: int,
        *,
        static: bool = False,
        graphs: bool = False,
    ) -> None:
        """Read `context`, left-padded, with room for `room` more tokens."""
        self._step = Replayed(self._read_one, graphs)
        self.backbone, self.static = backbone, static
        self.can_drop_rows = not static and Speedup.REORDERING in backbone.speedups
        self.cross_inputs: dict[str, Tensor] = {}
        encoded = None
        if backbone.encoder is not None:
            with torch.no_grad(), backbone.compute.autocast():
                encoded, mask = backbone.encode(context)
            self.cross_inputs = {"encoder_hidden_states": encoded, "encoder_attention_mask": mask}
            context = context.new_full((len(context), 1), backbone.start_token)

        real, self.length = context != PAD, context.shape[1]
        self.mask = torch.nn.functional.pad(real, (0, room), value=True)
        self.cache: Any = new_cache(backbone.config, self.length + room, static=static)
        layers = self.cache.layers
        # With no attention, a step has no use for the mask of earlier tokens.
        self.attends = not layers or any(isinstance(layer, CacheLayerMixin) for layer in layers)
        if encoded is not None:
            self.cache = EncoderDecoderCache(self.cache, DynamicCache())
        positions = positions_of(real)
        if not static and real.float().mean() < MAX_SHARE_TO_SKIP_PADDING:
            backbone.shortcuts.real = real
        # Recurrent layers match the mask with the tokens from its end, so it stops where they do.
        self._read(backbone.filled(context), positions, self.mask[:, : self.length])
        self.position = positions[:, -1:].clone()
        if encoded is not None:
            self.trunk = encoded

    @torch.no_grad()
    def _read(self, tokens: Tensor, positions: Tensor, mask: Tensor) -> None:
        inputs = self.cross_inputs or self.backbone.padding_inputs(mask, positions)
        self.backbone.shortcuts.wanted = 1
        try:
            with self.backbone.compute.autocast():
                states = self.backbone.decoder(
                    input_ids=tokens, cache=self.cache, use_cache=True, **inputs
                )[0]
        finally:
            self.trunk = self.backbone.shortcuts.finish()
        self.hidden = states[:, -1].float()

    def step(self, tokens: Tensor) -> None:
        self._step(tokens)

    def _read_one(self, tokens: Tensor) -> None:
        self.length += 1
        self.position += 1
        mask = self.mask if self.static else self.mask[:, : self.length]
        self._read(tokens[:, None], self.position, mask if self.attends else mask[:, -1:])

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows alone. A row may be named more than once."""
        self.cache.reorder_cache(rows)
        self.mask, self.position = self.mask[rows], self.position[rows]
        self.cross_inputs = {name: value[rows] for name, value in self.cross_inputs.items()}
        self.hidden = self.hidden[rows]
        self.trunk = None if self.trunk is None else self.trunk[rows]


def suits_a_graph(config: Any) -> bool:
    """A sliding window counts its tokens on the host, and a rotary scale that grows reads them."""
    if config.model_type not in GRAPHED_FAMILIES:
        return False
    rotary = getattr(config, "rope_parameters", {}).get("rope_type")
    slides = any(new_cache(config, 1, static=True).is_sliding)
    return not slides and rotary not in ("dynamic", "longrope")


class UncachedDecoding(Decoding):
    """Reads every token again at each step."""

    trunk = None

    def __init__(self, backbone: Backbone, prompts: Tensor) -> None:
        self.backbone, self.prompts, self.completions = backbone, prompts, prompts[:, :0]
        self._read_all()

    @torch.no_grad()
    def _read_all(self) -> None:
        responses = torch.nn.functional.pad(self.completions, (0, 1))
        self.hidden = self.backbone.hidden(self.prompts, responses)[:, -1]

    def step(self, tokens: Tensor) -> None:
        self.completions = torch.cat([self.completions, tokens[:, None]], 1)
        self._read_all()


class SplitDecoding(Decoding):
    """A cache for each batch of equal prompts, which is filled again at the rotary switch."""

    trunk = None

    def __init__(
        self, backbone: Backbone, prompts: Tensor, room: int, batches: list[Tensor]
    ) -> None:
        self.backbone, self.room, self.batches = backbone, room, batches
        self.contexts = [prompts[rows, -longest(prompts[rows]) :] for rows in batches]
        self.parts = [Decoding(backbone, context, room) for context in self.contexts]
        self._gather()

    def _gather(self) -> None:
        states = torch.cat([part.hidden for part in self.parts])
        self.hidden = states[torch.cat(self.batches).argsort()]

    def step(self, tokens: Tensor) -> None:
        for index, rows in enumerate(self.batches):
            self.contexts[index] = context = torch.cat(
                [self.contexts[index], tokens[rows, None]], 1
            )
            if context.shape[1] - 1 == self.backbone.rope_switch:
                self.parts[index] = Decoding(self.backbone, context, self.room)
            else:
                self.parts[index].step(tokens[rows])
        self._gather()


def start_decoding(
    backbone: Backbone,
    prompts: Tensor,
    room: int,
    *,
    static: bool = False,
    graphs: bool = False,
    pasts: Sequence[Past] = (),
) -> Decoding | SharedDecoding:
    """The fastest way that is asked for, and that is sound for this model."""
    sound = backbone.speedups
    graphs = graphs and Speedup.GRAPHS in sound
    if Speedup.SHARING in sound:
        return SharedDecoding(backbone, prompts, room, graphs=graphs, pasts=pasts)
    if Speedup.CACHE not in sound:
        return UncachedDecoding(backbone, prompts)
    if (batches := backbone.batches(prompts, room)) is not None:
        return SplitDecoding(backbone, prompts, room, batches)
    static = graphs or (static and Speedup.STATIC_CACHE in sound)
    return Decoding(backbone, prompts, room, static=static, graphs=graphs)
