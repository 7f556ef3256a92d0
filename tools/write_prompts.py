"""Write the built-in tasks' prompts from the model-written templates beside this file."""

import itertools
import json
import random
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

HERE = Path(__file__).parent
PER_TEMPLATE = 18
PER_TEST_TEMPLATE = 10
REVIEW_TOKENS = 12
SPLITS = ["train"] * 5 + ["validation", "test"]  # dealt to shuffled templates in turn
SYSTEM = {"role": "system", "content": "Answer briefly."}

Row = dict[str, Any]


def filled(template: str, slots: dict[str, list[str]], chance: random.Random) -> str:
    text = re.sub(r"\{(\w+)\}", lambda slot: chance.choice(slots[slot[1]]), template)
    return re.sub(r"\b([Aa]) (?=[aeio])", r"\1n ", text)


def dealt(count: int, chance: random.Random, splits: Iterator[str]) -> Iterator[tuple[int, str]]:
    return zip(chance.sample(range(count), count), splits, strict=False)


def reviews(source: Row, chance: random.Random) -> Iterator[Row]:
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    rows: dict[tuple[int, ...], Row] = {}

    def fill(template: str, count: int, /, **labels: str) -> None:
        wanted = len(rows) + count
        for _ in range(20 * count):
            text = filled(template, source["slots"], chance)
            opening = tuple(tokenizer(text).input_ids[:REVIEW_TOKENS])
            if len(opening) == REVIEW_TOKENS and len(rows) < wanted:
                rows.setdefault(opening, {"prompt": text} | labels)  # distinct once cut

    splits = itertools.cycle(SPLITS)
    for kind, templates in source["templates"].items():
        for number, split in dealt(len(templates), chance, splits):
            split = "train" if split == "train" else "validation"  # the test has its own templates
            fill(templates[number], PER_TEMPLATE, split=split, template=f"{kind}-{number}")
    for kind, templates in source["training"].items():
        for number, template in enumerate(templates):
            fill(template, PER_TEMPLATE, split="train", template=f"{kind}-more-{number}")
    for kind, templates in source["test"].items():
        for number, template in enumerate(templates):
            fill(template, PER_TEST_TEMPLATE, split="test", template=f"{kind}-test-{number}")
    yield from rows.values()


def instructions(source: Row, chance: random.Random) -> Iterator[Row]:
    topics = list(source["topics"].items())
    for number, split in dealt(len(topics), chance, itertools.cycle(SPLITS)):
        topic, word = topics[number]
        values = {"max_words": source["limits"], "starts_with": source["openers"]}
        values |= {"includes": [word], "avoids": ["the", "and", "are"], "ends_with": ["!"]}
        requests = chance.sample(source["requests"], len(source["requests"]))
        kinds = list(source["constraints"].items())
        pairs = zip(
            itertools.islice(itertools.cycle(kinds), PER_TEMPLATE), itertools.cycle(requests)
        )
        for (kind, wordings), request in pairs:
            value = str(chance.choice(values.get(kind, [""])))
            text = f"{request.format(topic=topic)} {chance.choice(wordings).format(value=value)}"
            prompt = [SYSTEM, {"role": "user", "content": text}]
            columns = {"constraint": kind, "value": value, "topic": topic, "split": split}
            yield {"prompt": prompt} | columns


def summaries(source: Row, chance: random.Random) -> Iterator[Row]:
    for number, split in dealt(len(source["leads"]), chance, itertools.cycle(SPLITS)):
        for _ in range(PER_TEMPLATE + 4):
            sentences = [source["leads"][number], *chance.sample(source["details"], 2)]
            story = filled(" ".join(sentences), source["slots"], chance)
            lead = story.partition(". ")[0] + "."
            yield {
                "prompt": f"Summarize: {story}",
                "lead": lead,
                "split": split,
                "template": number,
            }


def calculator(source: Row, chance: random.Random) -> Iterator[Row]:
    for sign, wordings in source["wordings"].items():
        for number, split in dealt(len(wordings), chance, itertools.cycle(SPLITS)):
            for _ in range(PER_TEMPLATE):
                small, large = sorted(chance.sample(range(12, 1000), 2))
                factor = chance.randint(12, 80)
                quotient = chance.randint(3, 999 // factor)
                a, b, answer = {
                    "+": (small, large, small + large),
                    "-": (large, small, large - small),
                    "*": (large, factor, large * factor),
                    "/": (factor * quotient, factor, quotient),
                }[sign]
                words = {slot: chance.choice(values) for slot, values in source["slots"].items()}
                text = wordings[number].format(a=a, b=b, **words)
                yield {
                    "prompt": text,
                    "answer": answer,
                    "split": split,
                    "wording": f"{sign}{number}",
                }


def main() -> None:
    writers = {
        reviews: "review",
        instructions: "instruction",
        summaries: "story",
        calculator: "problem",
    }
    for write, name in writers.items():
        source = tomllib.loads((HERE / f"{name}_templates.toml").read_text(encoding="utf-8"))
        lines = "".join(json.dumps(row) + "\n" for row in write(source, random.Random(0)))
        (HERE.parent / f"envs/data/{write.__name__}.jsonl").write_text(lines, encoding="utf-8")


if __name__ == "__main__":
    main()
