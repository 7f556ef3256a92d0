"""Loading a backbone with only those speed-ups that agree with Transformers' own forward pass."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from collab_rlhf.devices import Compute
from collab_rlhf.errors import InputError, first_line, is_out_of_memory
from collab_rlhf.models import loading
from collab_rlhf.models.backbone import Backbone, HeadInput, every_block, start_token
from collab_rlhf.models.head import Sampling
from collab_rlhf.models.speedups.attention import use_own_attention
from collab_rlhf.models.speedups.kinds import Speedup
from collab_rlhf.sampling.caches import holds_every_token
from collab_rlhf.sampling.decoding import start_decoding, suits_a_graph
from collab_rlhf.tokens import padded

STEPS = 4
PROMPT_LENGTHS = (2, 5, 11)
MAX_PROBED_WINDOW = 128  # a longer sliding window would take too long to cross
# Relative errors. Logic is checked in fp32, where rounding cannot hide a small fault.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}
TF32_TOLERANCE = 1e-2  # a GPU may round the products of fp32
MAX_WIDENED_AT_ONCE = 500_000_000  # weights

log = logging.getLogger(__name__)


@dataclass
class Expected:
    """What the plain model makes of some ragged prompts, read one at a time with no cache."""

    prompts: Tensor
    responses: Tensor
    hidden: Tensor
    logits: Tensor

    @classmethod
    @torch.no_grad()
    def of(cls, model: Any, name: str) -> "Expected":
        tokenizer, generator = loading.load_tokenizer(name), torch.Generator().manual_seed(0)
        if len(tokenizer) > (rows := len(model.get_output_embeddings().weight)):
            raise InputError(f"The tokenizer has {len(tokenizer)} tokens, but the model {rows}.")
        order = torch.randperm(len(tokenizer), generator=generator)
        words = order[~torch.isin(order, torch.tensor(tokenizer.all_special_ids, dtype=torch.long))]

        def drawn(*shape: int) -> Tensor:
            return words[torch.randint(len(words), shape, generator=generator)].to(model.device)

        prompts = [drawn(length) for length in _prompt_lengths(model.config, name)]
        responses, states, logits = drawn(len(prompts), STEPS), [], []
        tap = model.get_output_embeddings().register_forward_pre_hook(
            lambda _, inputs: states.append(inputs[0][0, -STEPS:])
        )
        for prompt, response in zip(prompts, responses, strict=True):
            inputs = {"input_ids": torch.cat([prompt, response[:-1]])[None]}
            if model.config.is_encoder_decoder:
                decoded = torch.cat([response.new_tensor([start_token(model)]), response[:-1]])
                inputs = {"input_ids": prompt[None], "decoder_input_ids": decoded[None]}
            logits.append(model(**inputs, use_cache=False).logits[0, -STEPS:, : len(tokenizer)])
        tap.remove()
        batch = padded([prompt.tolist() for prompt in prompts], left=True)
        return cls(batch.to(model.device), responses, torch.stack(states), torch.stack(logits))

    def met_by(self, backbone: Backbone, read: "Reading", *, by_logits: bool = True) -> bool:
        """False too where the reading fails."""
        device, expected = backbone.compute.device, self.logits if by_logits else self.hidden
        try:
            with torch.no_grad():
                found = read(backbone, self.prompts.to(device), self.responses.to(device))
                if by_logits:
                    found = backbone.head.logits(found.flatten(0, 1), found, Sampling())
                ours, theirs = found.to(expected.device).reshape(expected.shape), expected
        except Exception as error:
            if is_out_of_memory(error):
                raise
            log.debug("A speed-up failed. %s", first_line(error))
            return False
        if by_logits:  # a softmax is the same for any mean
            ours, theirs = (logits - logits.mean(-1, keepdim=True) for logits in (ours, theirs))
        else:  # T5 scales its states before its head
            ours, theirs = (states / states.norm() for states in (ours, theirs))
        errors = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-9)
        # In bf16, rounding alone can send one token to another expert.
        error_size = errors.max() if backbone.compute.dtype == torch.float32 else errors.mean()
        floor = 0 if backbone.compute.on_cpu else TF32_TOLERANCE
        return bool(error_size <= max(TOLERANCE[backbone.compute.dtype], floor))


def _prompt_lengths(config: Any, name: str) -> list[int]:
    window = getattr(config.get_text_config(decoder=True), "sliding_window", None) or 0
    *short, long = PROMPT_LENGTHS
    long = max(long, window - 1) if window <= MAX_PROBED_WINDOW else long
    context = loading.context_length(name)
    room = min(context, loading.rope_switch(config) or context) - STEPS
    return [max(1, min(length, room)) for length in (*short, long)]


Reading = Callable[[Backbone, Tensor, Tensor], Tensor]  # hidden states, as `Backbone.hidden`'s


def _stepwise(*, static: bool = False, graphs: bool = False, reorder: bool = False) -> Reading:
    def read(backbone: Backbone, prompts: Tensor, responses: Tensor) -> Tensor:
        decoding = start_decoding(backbone, prompts, STEPS - 1, static=static, graphs=graphs)
        states, count = [decoding.hidden.clone()], len(prompts)
        for step, tokens in enumerate(responses.T[:-1]):
            if reorder and step == 1:  # rows are copied for a group, and later some leave
                decoding.keep(torch.arange(count, device=tokens.device).repeat(2).flip(0))
                decoding.keep(torch.arange(count, device=tokens.device).flip(0))
            decoding.step(tokens)
            states.append(decoding.hidden.clone())
        return torch.stack(states, 1)

    return read


def _with_trunk(backbone: Backbone, prompts: Tensor, responses: Tensor) -> Tensor:
    """Generation's own states, and those of a pass that starts from the trunk that it kept."""
    decoding = start_decoding(backbone, prompts, STEPS - 1, static=not backbone.compute.on_cpu)
    states, trunks = [decoding.hidden], [decoding.trunk]
    for tokens in responses.T[:-1]:
        decoding.step(tokens)
        states.append(decoding.hidden)
        trunks.append(decoding.trunk)
    kept = [trunk for trunk in trunks if trunk is not None]
    again = backbone.hidden(prompts, responses, torch.cat(kept, 1) if kept else None)
    return torch.stack(states, 1) / 2 + again / 2


def _shared(backbone: Backbone, prompts: Tensor, responses: Tensor) -> Tensor:
    """A tree of the rows, each twice, and decoding that begins with such a tree."""
    twice = backbone.hidden(prompts.repeat(2, 1), responses.repeat(2, 1))[: len(prompts)]
    return twice / 2 + _stepwise()(backbone, prompts, responses) / 2


# In order: each is tried on top of those before it that agreed.
READINGS: dict[Speedup, Reading] = {
    Speedup.PADDING: Backbone.hidden,
    Speedup.SHARING: _shared,
    Speedup.CACHE: _stepwise(),
    Speedup.REORDERING: _stepwise(reorder=True),
    Speedup.STATIC_CACHE: _stepwise(static=True),
    Speedup.GRAPHS: _stepwise(static=True, graphs=True),
}
NEEDS = {
    Speedup.REORDERING: Speedup.CACHE | Speedup.PADDING,
    Speedup.STATIC_CACHE: Speedup.CACHE | Speedup.PADDING,
    Speedup.SHARING: Speedup.PADDING,
    Speedup.GRAPHS: Speedup.STATIC_CACHE,
}


BRINGS = {Speedup.SHARING: Speedup.CACHE | Speedup.REORDERING | Speedup.STATIC_CACHE}


def _narrowed(
    backbone: Backbone, wanted: Speedup, expected: Expected, *, by_logits: bool
) -> Speedup | None:
    """Those of `wanted` that agree. None if the model disagrees with itself, with none of them."""
    kept = Speedup(0)
    for speedup, read in READINGS.items():
        if speedup in wanted & ~kept and NEEDS.get(speedup, Speedup(0)) in kept:
            agrees = expected.met_by(backbone.using(kept | speedup), read, by_logits=by_logits)
            kept |= speedup | BRINGS.get(speedup, speedup) if agrees else Speedup(0)
    if Speedup.CACHE | Speedup.PADDING in kept:
        return kept
    fallbacks = (Backbone.hidden, _stepwise())
    sound = all(expected.met_by(backbone.using(kept), f, by_logits=by_logits) for f in fallbacks)
    return kept if sound else None


def _possible(backbone: Backbone) -> Speedup:
    """A window or a rotary switch may lie beyond the lengths that are probed."""
    causal = backbone.encoder is None and not backbone.rope_switch
    shares = causal and holds_every_token(backbone.config)
    return ~Speedup.GRAPHS if shares else ~(Speedup.GRAPHS | Speedup.SHARING)


def _plain(model: Any, expected: Expected) -> tuple[Backbone, Speedup] | None:
    """In fp32, sharing the model's weights."""
    decoders = [model.get_decoder]
    if not model.config.is_encoder_decoder:  # some put more layers between decoder and head
        decoders.append(lambda: HeadInput(model))
    for decoder in decoders:
        # Padding is an ordinary word, since a pad token's embedding of zeros would hide a leak.
        filler = int(expected.responses[0, 0])
        backbone = Backbone(model, decoder(), expected.logits.shape[-1], filler)
        for own_attention in (True, False):
            use_own_attention(model, own_attention)
            kept = _narrowed(backbone, _possible(backbone), expected, by_logits=False)
            if kept is not None and Speedup.PADDING in kept:
                break
        if kept is not None:
            hidden = backbone.hidden(expected.prompts[-1:], expected.responses[-1:])
            backbone.measure_logit_scale(model, hidden[0], expected.logits[-1])
            return backbone, kept
    return None


def _placed(
    model: Any, plain: Backbone, sound: Speedup, expected: Expected, compute: Compute
) -> Backbone | None:
    """On the device, in the fastest form that keeps the cache and the padding."""
    graphs = not compute.on_cpu and suits_a_graph(model.config)
    shares = Speedup.SHARING in sound
    unused = Speedup.STATIC_CACHE & sound if compute.on_cpu and not shares else Speedup(0)
    wanted = (sound | Speedup.GRAPHS if graphs else sound) & ~unused
    exact = Compute(compute.device, torch.float32)
    forms = list(dict.fromkeys([(compute, True), (compute, False), (exact, False)]))
    for form in forms:
        backbone = plain.placed(model, form[0], packed=form[1])
        kept = _narrowed(backbone, wanted, expected, by_logits=True)
        vital = sound & (Speedup.PADDING | Speedup.CACHE)
        if kept is not None and (vital in kept or form == forms[-1]):
            return backbone.using(kept | unused)
    return None


def _report(name: str, dropped: Speedup) -> None:
    if dropped:
        log.warning(
            "%s runs more slowly, without these speed-ups, which failed or disagreed with "
            "Transformers' own forward pass: %s.",
            name,
            dropped.described(),
        )


@contextlib.contextmanager
def _widened(model: Any) -> Iterator[None]:
    """Run it in fp32, whatever its dtype: a large one with one block at a time widened."""
    stored = {w: w.data for w in model.parameters() if w.dtype in (torch.bfloat16, torch.float16)}

    def cast(weights: Iterable[Any], *_: Any, wide: bool) -> None:
        for weight in stored.keys() & weights:
            weight.data = stored[weight].float() if wide else stored[weight]

    is_large = sum(weight.numel() for weight in stored) > MAX_WIDENED_AT_ONCE
    blocks = {block: set(block.parameters()) for block in every_block(model) if is_large}
    with contextlib.ExitStack() as hooks:
        for block, weights in blocks.items():
            widen, narrow = (functools.partial(cast, weights, wide=wide) for wide in (True, False))
            hooks.enter_context(block.register_forward_pre_hook(widen))
            hooks.enter_context(block.register_forward_hook(narrow))
        cast(stored.keys() - set().union(*blocks.values()), wide=True)
        yield
    cast(stored, wide=False)


def load_backbone(name: str, compute: Compute, *, in_4bit: bool = False) -> Backbone:
    """The shared, frozen model: every policy's reference, and its trunk."""
    return _load_backbone(name, compute, in_4bit)


@loading.once_per_model
def _load_backbone(name: str, compute: Compute, in_4bit: bool) -> Backbone:
    model_class = loading.language_model_class(name)
    model = loading.load_stored(name, model_class, compute.device, in_4bit=in_4bit)
    unusable = f"The model {name!r}, a {type(model).__name__}, is not a supported text generator"
    with _widened(model.requires_grad_(False)):
        try:
            expected = Expected.of(model, name)
        except (AttributeError, IndexError, TypeError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise InputError(f"{unusable}. {first_line(error)}") from error
        plain = _plain(model, expected)
    if not (backbone := plain and _placed(model, *plain, expected, compute)):
        raise InputError(f"{unusable}: token by token, it does not give its own logits.")

    usual = Speedup.PACKING | Speedup.PADDING | Speedup.CACHE
    usual |= Speedup.REORDERING if compute.on_cpu else Speedup.STATIC_CACHE
    lost_bf16 = Speedup.BF16 if backbone.compute != compute else Speedup(0)
    _report(name, usual & ~backbone.speedups | lost_bf16)

    def shortcuts_for(count: int) -> Speedup:
        both, top = Speedup.TRUNK | Speedup.SPARING, backbone.blocks[-count:]
        trials = (both, Speedup.TRUNK, Speedup.SPARING)
        agreeing = (t for t in trials if expected.met_by(backbone.with_top(top, t), _with_trunk))
        _report(name, both & ~(kept := next(agreeing, Speedup(0))))
        return kept

    backbone.shortcuts_for = functools.cache(shortcuts_for)
    return backbone
