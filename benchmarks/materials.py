"""The models and prompts that the benchmarks work on, made in a scratch folder."""

import json
import random
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers
from work import Work

from collab_rlhf.envs import load_task
from collab_rlhf.envs.prompts import read_prompts

DISTILGPT2 = "distilbert/distilgpt2"
_TOKENS = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
RANDOM_MODELS = {
    "tiny": hf.GPT2Config(n_embd=64, n_layer=3, n_head=2, vocab_size=512, **_TOKENS),
    # With PyTorch's fused GELU, which a peer would otherwise lack.
    "124M": hf.GPT2Config(activation_function="gelu_pytorch_tanh", **_TOKENS),
    "1B": hf.LlamaConfig(
        vocab_size=32_000,
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=22,
        num_attention_heads=32,
        num_key_value_heads=4,
        **_TOKENS,
    ),
}


def _save(folder: Path, model: Any, tokenizer: Any) -> str:
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def _write(path: Path, texts: list[str]) -> str:
    path.write_text(json.dumps(texts), encoding="utf-8")
    return str(path)


def review_prompts(folder: Path, model: str, tokens: int, count: int = 512) -> str:
    """Training openings, run together as far as needed, and cut to exactly `tokens`."""
    rows = read_prompts(load_task("reviews").prompts)
    openings = [row.content for row in rows if row.columns["split"] == "train"]
    tokenizer, chance = hf.AutoTokenizer.from_pretrained(model), random.Random(0)
    joined = (" ".join(chance.sample(openings, tokens // 12 + 1)) for _ in range(count))
    texts = [tokenizer.decode(tokenizer(text).input_ids[:tokens]) for text in joined]
    exact = [text for text in texts if len(tokenizer(text).input_ids) == tokens]
    return _write(folder / f"prompts-{Path(model).name}-{tokens}.json", exact)


def mixed(folder: Path, *files: str) -> str:
    texts = [text for file in files for text in json.loads(Path(file).read_text(encoding="utf-8"))]
    return _write(folder / "prompts-mixed.json", texts)


def pretrained_work(folder: Path) -> Work:
    """The reward model has distilgpt2's body, which is the size of the single reward's."""
    tokenizer = hf.AutoTokenizer.from_pretrained(DISTILGPT2, pad_token="<|endoftext|>")
    scorer = hf.AutoModelForSequenceClassification.from_pretrained(
        DISTILGPT2, num_labels=1, pad_token_id=tokenizer.pad_token_id
    )
    reward_model = _save(folder / "reward", scorer, tokenizer)
    return Work(DISTILGPT2, reward_model, review_prompts(folder, DISTILGPT2, 12))


def random_work(folder: Path, size: str) -> Work:
    """Random weights and a vocabulary of numbers, so that nothing is downloaded."""
    config = RANDOM_MODELS[size]
    words = ["<eos>", *map(str, range(1, config.vocab_size))]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<eos>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", pad_token="<eos>"
    )
    config.num_labels = 1
    paths = []
    for auto in (hf.AutoModelForCausalLM, hf.AutoModelForSequenceClassification):
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):  # quicker to initialise
            model = auto.from_config(config, dtype=torch.bfloat16)
        paths.append(_save(folder / auto.__name__, model, tokenizer))
    chance = random.Random(0)
    texts = [" ".join(chance.choices(words[1:], k=12)) for _ in range(512)]
    return Work(*paths, _write(folder / "prompts.json", texts))


def sentence_model(folder: Path) -> str:
    """distilgpt2 told to stop at a full stop, which makes responses of very unequal length."""
    tokenizer = hf.AutoTokenizer.from_pretrained(DISTILGPT2)
    model = hf.AutoModelForCausalLM.from_pretrained(DISTILGPT2)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids([".", "<|endoftext|>"])
    return _save(folder / "sentences", model, tokenizer)
