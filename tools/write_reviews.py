"""Write envs/data/reviews.jsonl from the model-written templates beside this file."""

import json
import random
import re
import tomllib
from pathlib import Path

from transformers import AutoTokenizer

HERE = Path(__file__).parent
PER_TEMPLATE = 18
PROMPT_TOKENS = 12
SPLITS = ["train"] * 5 + ["validation", "test"]  # dealt to each kind's shuffled templates in turn


def filled(template: str, slots: dict[str, list[str]], chance: random.Random) -> str:
    text = re.sub(r"\{(\w+)\}", lambda slot: chance.choice(slots[slot[1]]), template)
    return re.sub(r"\b([Aa]) (?=[aeio])", r"\1n ", text)


def main() -> None:
    source = tomllib.loads((HERE / "review_templates.toml").read_text(encoding="utf-8"))
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    chance = random.Random(0)
    rows: dict[tuple[int, ...], dict[str, str]] = {}
    dealt = 0
    for kind, templates in source["templates"].items():
        for number in chance.sample(range(len(templates)), len(templates)):
            labels = {"split": SPLITS[dealt % len(SPLITS)], "template": f"{kind}-{number}"}
            dealt, wanted = dealt + 1, len(rows) + PER_TEMPLATE
            for _ in range(20 * PER_TEMPLATE):
                text = filled(templates[number], source["slots"], chance)
                opening = tuple(tokenizer(text).input_ids[:PROMPT_TOKENS])
                if len(opening) == PROMPT_TOKENS and len(rows) < wanted:
                    rows.setdefault(opening, {"prompt": text} | labels)  # distinct once cut
    lines = "".join(json.dumps(row) + "\n" for row in rows.values())
    (HERE.parent / "envs/data/reviews.jsonl").write_text(lines, encoding="utf-8")


if __name__ == "__main__":
    main()
