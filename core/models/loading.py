"""Loading models and tokenizers by name. Frozen ones are loaded once a process, and shared."""

import contextlib
import copy
import functools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
import transformers
from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import httpx
from safetensors import SafetensorError

from collab_rlhf.data import digests
from collab_rlhf.devices import Compute, Precision
from collab_rlhf.errors import InputError, first_line
from collab_rlhf.models import adapters, quantization
from collab_rlhf.models.speedups.attention import use_own_attention
from collab_rlhf.models.speedups.layers import for_inference, placed, with_fused_gelu
from collab_rlhf.models.speedups.shortcuts import first_position_only

P = ParamSpec("P")
T = TypeVar("T")

ModelName = str | os.PathLike[str]

CPU = torch.device("cpu")
EVERY_MODEL = "*"
MODEL_FILES = re.compile(
    r"(adapter_|pytorch_)?model.*\.(safetensors|bin|index\.json)|(adapter_|generation_)?config\.json"
    r"|(tokenizer|vocab|merges|special_tokens|added_tokens|chat_template).*|.*\.(model|tiktoken)"
    r"|(modeling|configuration|tokenization).*\.py"
)
HUB_SNAPSHOT = re.compile(r"/models--[^/]+/snapshots/([0-9a-f]{40})$")
_trusted: set[str] = set()


def canonical(name: ModelName) -> str:
    """A folder's absolute path, so that it is found from anywhere; a hub name as it is."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if str(name) and folder.is_dir() else str(name)


def _folder_digest(name: str) -> str | None:
    if not Path(name).is_dir():
        return None
    return digests.of_files(p for p in Path(name).iterdir() if _is_part_of_a_model(p))


def _is_part_of_a_model(path: Path) -> bool:
    """Not the notes, data and trainer's state that may lie beside one."""
    return bool(MODEL_FILES.fullmatch(path.name)) and path.is_file()


def fingerprint(name: str) -> tuple[str, str | None]:
    """Changes when a model's folder does, or that of an adapter's base."""
    base = _adapter_base(canonical(name), digest := _folder_digest(name))
    return canonical(name), digests.of_value([digest, fingerprint(base)[1]]) if base else digest


@functools.cache
def _adapter_base(name: str, _digest: str | None) -> str | None:
    return adapters.base_of(name)


def once_per_model(load: Callable[Concatenate[str, P], T]) -> Callable[Concatenate[str, P], T]:
    """Cache `load(name, ...)` for the life of the process."""

    cached: Any = functools.cache(lambda stamp, *args, **kwargs: load(stamp[0], *args, **kwargs))

    @functools.wraps(load)
    def wrapper(name: str, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return cached(fingerprint(name), *args, **kwargs)

    return wrapper


def trust(name: ModelName = EVERY_MODEL) -> None:
    """Let a model, or every model, run the code that comes with it in this process."""
    _trusted.add(canonical(name))


@once_per_model
def _source(name: str) -> str:
    """Its cached folder if the hub is out of reach, where Transformers would retry for minutes."""
    cached = not Path(name).is_dir() and try_to_load_from_cache(name, "config.json")
    if isinstance(cached, str):
        try:
            get_hf_file_metadata(hf_hub_url(name, "config.json"))
        except (httpx.TransportError, OSError):
            return str(Path(cached).parent)
    return name


def _is_trusted(name: str) -> bool:
    return not _trusted.isdisjoint((canonical(name), EVERY_MODEL))


def _from_pretrained(loader: Any, name: str, **options: Any) -> Any:
    try:
        return loader.from_pretrained(_source(name), trust_remote_code=_is_trusted(name), **options)
    except (OSError, ValueError, SafetensorError, httpx.TransportError) as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"The model {name!r} comes with code of its own. Read it, then pass "
                "--trust-remote-code, or trust_remote_code=True to gym.make."
            ) from None
        where = (
            "The folder does not hold a model of the kind needed"
            if Path(name).is_dir()
            else "It is not a folder, and it could not be downloaded from the Hugging Face hub"
        )
        raise InputError(f"Cannot load the model {name!r}. {where}. {first_line(error)}") from error


@contextlib.contextmanager
def _no_loading_bars() -> Iterator[None]:
    """Transformers draws a bar for mapping weights, which takes no time. Downloads keep theirs."""
    logging = transformers.utils.logging
    before = logging.set_tqdm_hook(
        lambda bar, args, options: bar(*args, **options | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(before)


@once_per_model
def load_config(name: str) -> Any:
    base = adapters.base_of(name)
    return load_config(base) if base else _from_pretrained(transformers.AutoConfig, name)


def plain_tokenizer(name: str, **options: Any) -> Any:
    """A tokenizer of the caller's own."""
    load_config(name)  # the clearer error for a wrong name
    if (base := adapters.base_of(name)) and not Path(name, "tokenizer_config.json").exists():
        return plain_tokenizer(base, **options)
    tokenizer = _from_pretrained(transformers.AutoTokenizer, name, **options)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"The model {name!r} has no tokenizer files. Save its tokenizer there.")
    return tokenizer


@once_per_model
def load_tokenizer(name: str) -> Any:
    """When asked to truncate, it drops the start, so that a prompt gives way to its response."""
    return plain_tokenizer(name, truncation_side="left")


@once_per_model
def end_tokens(name: str) -> tuple[int, ...]:
    """Every token that ends a response. A chat model often has two."""
    found = [load_tokenizer(name).eos_token_id, getattr(load_config(name), "eos_token_id", None)]
    with contextlib.suppress(OSError, ValueError):  # the file is optional
        found.append(transformers.GenerationConfig.from_pretrained(_source(name)).eos_token_id)
    ids = {i for entry in found for i in (entry if isinstance(entry, list) else [entry])}
    return tuple(sorted(i for i in ids if i is not None and i < len(load_tokenizer(name))))


@once_per_model
def revision(name: str) -> str:
    """A folder's digest, or a hub model's commit. It is the same wherever the model lies."""
    load_config(name)
    if snapshot := HUB_SNAPSHOT.search(Path(name).as_posix()):
        return snapshot[1]
    if base := adapters.base_of(name):
        return digests.of_value([_folder_digest(name), revision(base)])
    return (
        _folder_digest(name) or Path(str(try_to_load_from_cache(name, "config.json"))).parent.name
    )


def cached_revision(name: str, commit: str) -> str | None:
    """The folder of a hub model as it was at `commit`, if that is still on this machine."""
    if Path(name).is_absolute() or Path(name).exists():
        return None
    found = try_to_load_from_cache(name, "config.json", revision=commit)
    return str(Path(found).parent) if isinstance(found, str) else None


def require_revision(name: str, expected: str | None) -> None:
    if expected is not None and revision(name) != expected:
        fetch = f"Fetch the earlier one with `hf download {name} --revision {expected}`"
        way_out = "Put the earlier one back" if Path(name).is_dir() else fetch
        raise InputError(f"The model {name!r} has changed since this work began. {way_out}.")


def at_revision(name: str, expected: str | None) -> str:
    """The name under which the model is as it was."""
    if expected is not None and revision(name) != expected:
        name = cached_revision(name, expected) or name
    require_revision(name, expected)
    return name


def context_length(name: str) -> int:
    """The most tokens that the model reads at once."""
    config = load_config(name).get_text_config(decoder=True)
    positions = getattr(config, "max_position_embeddings", None) or 1_000_000
    return int(min(positions, load_tokenizer(name).model_max_length))


def rope_switch(config: Any) -> int | None:
    """The length past which LongRoPE gives every position of a batch other frequencies."""
    rotary = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    kinds = [rotary, *(kind for kind in rotary.values() if isinstance(kind, dict))]
    long = (kind for kind in kinds if kind.get("rope_type") == "longrope")
    return min((kind["original_max_position_embeddings"] for kind in long), default=None)


def compute_for(name: str, device: str | torch.device, precision: Precision) -> Compute:
    config = load_config(name).get_text_config(decoder=True)
    return Compute.choose(device, precision, config.hidden_size)


def language_model_class(name: str) -> Any:
    if (config := load_config(name)).is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if _is_multimodal(config) and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def load_outline(name: str) -> Any:
    """The model's modules, with no weight read."""
    if base := adapters.base_of(name):
        return load_outline(base)
    config, model_class = copy.deepcopy(load_config(name)), language_model_class(name)
    try:
        with torch.device("meta"):
            return model_class.from_config(config, trust_remote_code=_is_trusted(name))
    except ValueError:
        return load_language_model(name)  # which says what is wrong with it


def _is_multimodal(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def load_adapted(name: str, model_class: Any, adapter_name: str = "default", **options: Any) -> Any:
    """A folder's adapter on its base, or on the multimodal wrapper that it was trained on."""
    base, classes = str(adapters.base_of(name)), [model_class]
    if model_class is transformers.AutoModelForCausalLM and _is_multimodal(load_config(base)):
        classes.append(transformers.AutoModelForImageTextToText)
    bases = [functools.partial(load_plain, base, each, **options) for each in classes]
    return adapters.applied(name, bases, len(load_tokenizer(name)), adapter_name)


def load_plain(name: str, model_class: Any, *, new_head: bool = False, **options: Any) -> Any:
    """A model of the caller's own, with any adapter merged into it: by default, fp32 on the CPU."""
    if adapters.base_of(name):
        return adapters.merged(load_adapted(name, model_class, **options), name)
    options["use_kernels"] = False  # or on a GPU, Transformers fetches and runs code from the hub
    if not Path(name).is_dir():  # the hub's may have moved on since this process first saw it
        options["revision"] = revision(name)
    with _no_loading_bars():
        model, report = _from_pretrained(
            model_class, name, output_loading_info=True, **{"dtype": torch.float32} | options
        )
    if getattr(model.config, "rescale_every", 0):  # RWKV would rewrite its weights as it runs
        model.config.rescale_every = 0
    missing = sorted(key for key in report["missing_keys"] if not key.startswith("pooler."))
    if missing and not new_head:
        raise InputError(
            f"The model {name!r} is not a trained {type(model).__name__}: "
            f"it has no weights for {', '.join(missing[:3])}."
        )
    return model


def sped_up(model: Any) -> Any:
    """A view of `model` with this package's faster attention and activation, and dropout off."""
    use_own_attention(model)
    return with_fused_gelu(model).eval()


def load_stored(
    name: str, model_class: Any, device: torch.device | None = None, *, in_4bit: bool = False
) -> Any:
    """In the checkpoint's own dtype, straight to the device. On a CPU, the file is only mapped."""
    options: dict[str, Any] = {
        "dtype": "auto",
        "device_map": None if device in (None, CPU) else device,
    }
    if in_4bit or quantization.is_quantized(load_config(name)):
        options |= quantization.loading_options(load_config(name)) | {"device_map": device or CPU}
    if adapters.base_of(name):  # merging it into bf16 would round most of it away
        if "quantization_config" in options:
            raise InputError(f"Merge the adapter {name!r} into its base, to load that in 4 bits.")
        options = {}
    model = load_plain(name, model_class, **options)
    quantization.multiply_in(model, torch.float32)
    for buffer in model.buffers():
        buffer.data = buffer.float() if buffer.is_floating_point() else buffer.data
    return model


def load_language_model(name: str) -> Any:
    return sped_up(load_stored(name, language_model_class(name)))


def ensure_pad_token(model: Any, name: str) -> None:
    """A decoder used as a classifier finds its last token by the pad token, and GPT-2 has none."""
    if getattr(model.config, "pad_token_id", None) is None:
        tokenizer = load_tokenizer(name)
        known = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
        model.config.pad_token_id = next(token for token in known if token is not None)


@once_per_model
def load_frozen(name: str, model_class: Any, compute: Compute) -> Any:
    """A shared model that is only ever run, never trained."""
    model = sped_up(load_stored(name, model_class, compute.device)).requires_grad_(False)
    ensure_pad_token(model, name)
    model = placed(for_inference(model, compute), compute, narrow=False)
    classifies = model_class is transformers.AutoModelForSequenceClassification
    return first_position_only(model) if classifies else model
