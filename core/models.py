"""Loading models and tokenizers by name. Frozen ones are loaded once a process, and shared."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
import transformers
from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import httpx
from safetensors import SafetensorError

from collab_rlhf.devices import Compute, Precision
from collab_rlhf.errors import InputError, first_line
from collab_rlhf.layers import ATTENTION, for_inference, with_fused_gelu
from collab_rlhf.shortcuts import first_position_only

P = ParamSpec("P")
T = TypeVar("T")
M = TypeVar("M", bound=torch.nn.Module)

ModelName = str | os.PathLike[str]

EVERY_MODEL = "*"
_trusted: set[str] = set()


def canonical(name: ModelName) -> str:
    """A folder's absolute path, so that it is found from anywhere; a hub name as it is."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if str(name) and folder.is_dir() else str(name)


def fingerprint(name: str) -> tuple[str, int]:
    """Changes when a model's folder is written again."""
    files = Path(name).glob("*.*") if Path(name).is_dir() else ()
    return canonical(name), max((file.stat().st_mtime_ns for file in files), default=0)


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


def _from_pretrained(loader: Any, name: str, **options: Any) -> Any:
    trusted = not _trusted.isdisjoint((canonical(name), EVERY_MODEL))
    try:
        return loader.from_pretrained(_source(name), trust_remote_code=trusted, **options)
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


def _adapter_base(name: str) -> str | None:
    """The model that a folder of `peft` adapter weights applies to."""
    if not Path(name, "adapter_config.json").exists() or Path(name, "config.json").exists():
        return None
    import peft

    return peft.PeftConfig.from_pretrained(name).base_model_name_or_path


@once_per_model
def load_config(name: str) -> Any:
    base = _adapter_base(name)
    return load_config(base) if base else _from_pretrained(transformers.AutoConfig, name)


def plain_tokenizer(name: str, **options: Any) -> Any:
    """A tokenizer of the caller's own."""
    load_config(name)  # the clearer error for a wrong name
    if (base := _adapter_base(name)) and not Path(name, "tokenizer_config.json").exists():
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


def revision(name: str) -> list[object]:
    """Tells one version of a model's weights from another, across processes."""
    return [*fingerprint(name), getattr(load_config(name), "_commit_hash", None)]


def context_length(name: str) -> int:
    """The most tokens that the model reads at once."""
    positions = getattr(load_config(name), "max_position_embeddings", None) or 1_000_000
    return int(min(positions, load_tokenizer(name).model_max_length))


def compute_for(name: str, device: str | torch.device, precision: Precision) -> Compute:
    return Compute.choose(device, precision, load_config(name).get_text_config().hidden_size)


def language_model_class(name: str) -> Any:
    if load_config(name).is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def load_plain(name: str, model_class: Any, *, new_head: bool = False, **options: Any) -> Any:
    """A model of the caller's own, in fp32 on the CPU, with any adapter merged into it."""
    if base := _adapter_base(name):
        import peft

        adapted = peft.PeftModel.from_pretrained(load_plain(base, model_class, **options), name)
        return adapted.merge_and_unload()
    options["use_kernels"] = False  # or on a GPU, Transformers fetches and runs code from the hub
    with _no_loading_bars():
        model, report = _from_pretrained(
            model_class, name, dtype=torch.float32, output_loading_info=True, **options
        )
    missing = sorted(key for key in report["missing_keys"] if not key.startswith("pooler."))
    if missing and not new_head:
        raise InputError(
            f"The model {name!r} is not a trained {type(model).__name__}: "
            f"it has no weights for {', '.join(missing[:3])}."
        )
    return model


def sped_up(model: Any) -> Any:
    """A view of `model` with this package's faster attention and activation, and dropout off."""
    for part in model.modules():
        has_choice = isinstance(part, transformers.PreTrainedModel)
        has_choice = has_choice and part._can_set_attn_implementation()
        if has_choice and part.config._attn_implementation == "sdpa":
            part.config._attn_implementation = ATTENTION
    return with_fused_gelu(model).eval()


def load_language_model(name: str) -> Any:
    return sped_up(load_plain(name, language_model_class(name)))


def unmapped(module: M) -> M:
    """Copy the weights that it still reads from a checkpoint, which frees the whole file."""
    for parameter in module.parameters():
        parameter.data = parameter.data.clone()
    return module


def ensure_pad_token(model: Any, name: str) -> None:
    """A decoder used as a classifier finds its last token by the pad token, and GPT-2 has none."""
    if getattr(model.config, "pad_token_id", None) is None:
        tokenizer = load_tokenizer(name)
        known = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
        model.config.pad_token_id = next(token for token in known if token is not None)


@once_per_model
def load_frozen(name: str, model_class: Any, compute: Compute) -> Any:
    """A shared model that is only ever run, never trained."""
    model = sped_up(load_plain(name, model_class)).requires_grad_(False)
    ensure_pad_token(model, name)
    model = unmapped(for_inference(model, compute)).to(compute.device)
    classifies = model_class is transformers.AutoModelForSequenceClassification
    return first_position_only(model) if classifies else model
