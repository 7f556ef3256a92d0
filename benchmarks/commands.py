"""Whole commands, from a new process to its exit, against the script that a user would write."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import materials
import numpy as np
from work import report

PEER = [sys.executable, str(Path(__file__).with_name("commands_peer.py"))]
OURS = [sys.executable, "-m", "collab_rlhf.experiments.cli"]
TASK = """
model = "{model}"
prompts = "{prompts}"
min_new_tokens = 24
max_new_tokens = 24
agent = {{n_episodes = 16, batch_size = 16, n_epochs = 1, kl_coef = 0.03, judge_prefixes = 0}}
policy = {{train_blocks = 2}}
rewards.single.members = [{{judge = "classifier", model = "{judge}", center = 0.0, scale = 1.0}}]
score = [{{judge = "classifier", model = "{judge}"}}]
"""


def timed(command: list[str], line: str, folder: Path) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run([*command, *line.split()], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{line} failed:\n{done.stderr[-3000:]}")
    return time.perf_counter() - start, done.stdout


def scoring(reviews: Path, count: int, folder: Path) -> dict[str, float]:
    """The first words of each review are the prompt. Accuracy is agreement with the peer's sign."""
    with reviews.open(encoding="utf-8") as lines:
        texts = [json.loads(next(lines))["text"].split()[:200] for _ in range(count)]
    rows = ({"prompt": " ".join(t[:8]), "response": " " + " ".join(t[8:])} for t in texts)
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    ours, said = timed(OURS, f"score rows.jsonl --json --reward {materials.SENTIMENT}", folder)
    theirs, expected = timed(PEER, f"score rows.jsonl {materials.SENTIMENT}", folder)
    positive = np.array([json.loads(line)["reward"] > 0 for line in said.splitlines()])
    return {"ours": ours, "peer": theirs, "agreement": np.mean(positive == json.loads(expected))}


def job(count: int, folder: Path) -> tuple[str, str]:
    """Our task file, and the peer's arguments."""
    model, judge = materials.DISTILGPT2, materials.SENTIMENT
    prompts = materials.review_prompts(folder, model, 12, 2 * count)
    texts = list(dict.fromkeys(json.loads(Path(prompts).read_text(encoding="utf-8"))))[:count]
    (folder / "prompts.jsonl").write_text("\n".join(json.dumps({"prompt": t}) for t in texts))
    (folder / "task.toml").write_text(
        TASK.format(model=model, prompts="prompts.jsonl", judge=judge)
    )
    return "--task task.toml", f"prompts.jsonl {judge} {model}"


def main(reviews: Path, folder: Path) -> None:
    figures = {}
    ours, theirs = job(512, folder)
    first = f"train {ours} --agent grpo --reward single --steps 1 --eval-every 0"
    timed(OURS, f"{first} --out run", folder)  # fills the disk's cache, and is what is evaluated
    timed(PEER, f"train {theirs}", folder)
    figures["start-up, to the first update"] = {
        "ours": timed(OURS, first, folder)[0],
        "peer": timed(PEER, f"train {theirs}", folder)[0],
    }
    for count in (32, 512):
        figures[f"evaluate, {count} responses"] = {
            "ours": timed(OURS, f"evaluate run --episodes {count}", folder)[0],
            "peer": timed(PEER, f"evaluate {theirs} {count}", folder)[0],
        }
    for count in (32, 1000):
        figures[f"score, {count} rows"] = scoring(reviews, count, folder)
    report(**{name: own | {"ratio": own["peer"] / own["ours"]} for name, own in figures.items()})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(json.loads(sys.argv[1])), Path(scratch))
