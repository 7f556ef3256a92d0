"""The models and prompts that the benchmarks work on, made in a scratch folder."""

import json
import math
import random
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from long_work import LongWork
from tokenizers import Tokenizer, models, pre_tokenizers
from work import Work

from collab_rlhf.envs import load_task
from collab_rlhf.envs.prompts import read_prompts

DISTILGPT2 = "distilbert/distilgpt2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM_PROMPT = (
    "You solve word problems in mathematics. Reason step by step, and show each calculation. "
    "Then give the final answer as a number alone, between <answer> and </answer>."
)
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


def _write(path: Path, texts: list[Any]) -> str:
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


def _numbers(count: int) -> tuple[list[str], Any]:
    """A vocabulary, and its tokenizer."""
    words = ["<eos>", *map(str, range(1, count))]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<eos>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    ends = {"eos_token": "<eos>", "pad_token": "<eos>"}
    return words, hf.PreTrainedTokenizerFast(tokenizer_object=core, **ends)


def _random(auto: Any, config: Any) -> Any:
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):  # quicker to initialise
        return auto.from_config(config, dtype=torch.bfloat16)


@torch.no_grad()
def random_long_work(folder: Path, size: str, groups: int, new_tokens: int) -> LongWork:
    """A random model that ends at any token with a fixed chance, so its lengths are unequal."""
    config = RANDOM_MODELS[size]
    (words, tokenizer), model = (
        _numbers(config.vocab_size),
        _random(hf.AutoModelForCausalLM, config),
    )
    model.config.tie_word_embeddings = False
    head = model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.get_input_embeddings().weight[:, 0] = 1000  # a constant feature, which only the end reads
    head[:, 0] = head[0] = 0
    tokens = torch.randint(1, len(words), (1, 64), device=model.device)
    feature = model.get_decoder()(tokens)[0][..., 0].float().mean()
    others = model(tokens).logits[..., 1:].float().logsumexp(-1).mean()
    head[0, 0] = (others - math.log(new_tokens / 2)) / feature
    chance = random.Random(0)
    system = chance.choices(words[1:], k=64)
    texts = [" ".join(system + chance.choices(words[1:], k=64)) for _ in range(2 * groups)]
    paths = _save(folder / "model", model, tokenizer), _write(folder / "prompts.json", texts)
    return LongWork(*paths, groups=groups, new_tokens=new_tokens)


def random_work(folder: Path, size: str) -> Work:
    """Random weights and a vocabulary of numbers, so that nothing is downloaded."""
    config = RANDOM_MODELS[size]
    words, tokenizer = _numbers(config.vocab_size)
    config.num_labels = 1
    paths = []
    for auto in (hf.AutoModelForCausalLM, hf.AutoModelForSequenceClassification):
        paths.append(_save(folder / auto.__name__, _random(auto, config), tokenizer))
    chance = random.Random(0)
    texts = [" ".join(chance.choices(words[1:], k=12)) for _ in range(512)]
    return Work(*paths, _write(folder / "prompts.json", texts))


def sentence_model(folder: Path) -> str:
    """distilgpt2 told to stop at a full stop, which makes responses of very unequal length."""
    tokenizer = hf.AutoTokenizer.from_pretrained(DISTILGPT2)
    model = hf.AutoModelForCausalLM.from_pretrained(DISTILGPT2)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids([".", "<|endoftext|>"])
    return _save(folder / "sentences", model, tokenizer)


def gsm8k_works(folder: Path, questions: Path) -> dict[str, LongWork]:
    """From a file of GSM8K's questions and answers, whose first ones set the work."""
    rows = [json.loads(line) for line in questions.read_text(encoding="utf-8").splitlines()]
    asked, solved = [row["question"] for row in rows[:16]], iter(rows[16:])
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOL)

    def after_examples(question: str) -> str:
        """Each question has examples of its own, so only a group shares them."""
        ids: list[int] = []
        while len(ids) < (room := 950 - len(tokenizer(question).input_ids)):
            ids += tokenizer("Q: {question}\nA: {answer}\n\n".format(**next(solved))).input_ids
        return f"{tokenizer.decode(ids[-room:])}Q: {question}"

    def work(name: str, texts: list[str], **settings: Any) -> LongWork:
        system = {"role": "system", "content": SYSTEM_PROMPT}
        chats = [[system, {"role": "user", "content": text}] for text in texts]
        return LongWork(SMOL, _write(folder / f"{name}.json", chats), **settings)

    stories = [q if i % 2 else f"Write a long story about this. {q}" for i, q in enumerate(asked)]
    return {
        "gsm8k": work("gsm8k", asked),
        "long-responses": work("stories", stories, new_tokens=1024, warm_up_tokens=8),
        "long-prompts": work("examples", list(map(after_examples, asked)), warm_up_tokens=8),
        "four-turns": work("gsm8k", asked, new_tokens=48, turns=4, warm_up_tokens=8),
    }
