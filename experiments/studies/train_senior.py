"""Fine-tune RoBERTa on IMDB's sentiment labels, as the senior judge of the escalation study.

python -m collab_rlhf.experiments.studies.train_senior imdb_train.jsonl senior/
"""

import json
from pathlib import Path

import torch
import tyro
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    get_linear_schedule_with_warmup,
)

HALF_WINDOW = 32  # tokens kept from each end of a review: near the length it will judge
HELD_OUT = 400
BATCH = 32


def main(reviews: Path, out: Path, /, model: str = "FacebookAI/roberta-base") -> None:
    """Train for one epoch on rows with `text` and `label` (0 is negative)."""
    torch.manual_seed(0)
    with reviews.open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines]
    tokenizer = AutoTokenizer.from_pretrained(model)
    encoded = tokenizer([row["text"].replace("<br />", " ") for row in rows]).input_ids
    kept = [index for index, ids in enumerate(encoded) if len(ids) >= 2 * HALF_WINDOW]
    ids = torch.tensor([encoded[i][:HALF_WINDOW] + encoded[i][-HALF_WINDOW:] for i in kept])
    labels = torch.tensor([rows[i]["label"] for i in kept])
    order = torch.randperm(len(kept))
    held_out, batches = order[:HELD_OUT], order[HELD_OUT:].split(BATCH)

    network = AutoModelForSequenceClassification.from_pretrained(
        model, id2label={0: "negative", 1: "positive"}, attn_implementation="eager"
    ).train()
    network.get_input_embeddings().requires_grad_(False)
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=3e-5, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    for batch in batches:
        with torch.autocast("cpu", torch.bfloat16):
            loss = network(ids[batch], labels=labels[batch]).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    network.eval().save_pretrained(out)
    tokenizer.save_pretrained(out)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        guesses = torch.cat([network(ids[b]).logits.argmax(-1) for b in held_out.split(BATCH)])
    print(f"held-out accuracy {(guesses == labels[held_out]).float().mean():.3f}")


if __name__ == "__main__":
    tyro.cli(main)
