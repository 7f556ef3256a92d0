"""`fit_reward`: from preference pairs to a saved reward, and how well it holds up."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from collab_rlhf.data import files
from collab_rlhf.data.tables import Source
from collab_rlhf.errors import InputError, unknown
from collab_rlhf.rewards.committee.committee import Committee
from collab_rlhf.rewards.committee.members import Member, MemberLike
from collab_rlhf.rewards.judge import Sample
from collab_rlhf.rewards.judges.checks import Length
from collab_rlhf.rewards.judges.classifiers import Classifier, Reader
from collab_rlhf.rewards.judges.embeddings import Probe, Relevance
from collab_rlhf.rewards.preferences import accuracy
from collab_rlhf.rewards.preferences.bradley_terry import fine_tune
from collab_rlhf.rewards.preferences.pairs import Pair, distinct_samples, folds_of, read_pairs
from collab_rlhf.rewards.preferences.stacking import FOLDS, learn_committee
from collab_rlhf.rewards.reward import Reward, Unscaled
from collab_rlhf.rewards.storage import save_reward

FORMAT_VERSION = 1
MAX_TOKENS = 256
LEARNING_RATE = 2e-4
SINGLE_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
BACKBONES = (SINGLE_BACKBONE, "intfloat/e5-small-v2", "distilbert/distilbert-base-uncased")

log = logging.getLogger(__name__)


@dataclass
class Fit:
    reward: Reward
    figures: dict[str, Any]  # as `fit-reward --json` prints them
    test_pairs: list[Pair] = field(repr=False)
    credit: np.ndarray = field(repr=False)  # on each test pair, for comparing two fits

    @property
    def accuracy(self) -> float:
        return self.figures["accuracy"]


def split_pairs(
    pairs: list[Pair], test: list[Pair] | None, seed: int
) -> tuple[list[Pair], list[Pair]]:
    """No prompt is on both sides. Without test pairs, a fifth of the prompts is held out."""
    if test is None:
        test = [p for p, fold in zip(pairs, folds_of(pairs, FOLDS, seed), strict=True) if not fold]
    topics = {pair.topic for pair in test}
    train = [pair for pair in pairs if pair.topic not in topics]
    if not train:
        raise InputError("Every prompt of the training pairs is among the test pairs too.")
    return train, test


def _told_apart(
    pairs: list[Pair],
    encode: Callable[[Sequence[Sample]], list[Any]],
    max_tokens: int,
    required: bool = True,
) -> list[Pair]:
    """The pairs whose two sides still differ as a model reads them."""
    samples, sides = distinct_samples(pairs)
    rows = encode(samples)
    kept = [pair for pair, (a, b) in zip(pairs, sides, strict=True) if rows[a] != rows[b]]
    count = f"{len(pairs) - len(kept)} of the {len(pairs)} training pairs"
    cause = f"{count} are equal once cut to their last {max_tokens} tokens"
    if required and not kept:
        raise InputError(f"There is nothing to learn: {cause}. Raise --max-tokens.")
    if len(kept) < len(pairs):
        log.warning("%s, and teach nothing. A higher --max-tokens would tell them apart.", cause)
    return kept


def _candidates(backbones: Sequence[str], **options: Any) -> list[MemberLike]:
    """A probe of the response on each backbone, and two members that learn nothing."""
    names = [Path(model).name for model in backbones]
    names = names if len(set(names)) == len(names) else [f"{n}-{i}" for i, n in enumerate(names)]
    probes = [
        Probe(model, name=name, **options) for model, name in zip(backbones, names, strict=True)
    ]
    return [*probes, *(Relevance(model, **options) for model in backbones[:1]), Length()]


def fit_reward(
    pairs: Source,
    out: str | os.PathLike[str] | None = None,
    *,
    kind: Literal["single", "committee"] = "committee",
    test_pairs: Source | None = None,
    models: Sequence[str] | None = None,
    judges: Sequence[MemberLike] = (),
    max_tokens: int = MAX_TOKENS,
    epochs: int = 1,
    learning_rate: float = LEARNING_RATE,
    seed: int = 0,
    device: str = "auto",
    encoding: str = "utf-8",
    prompt_column: str | None = None,
) -> Fit:
    """Learn a reward on the backbones `models`, and save it in the folder `out`.

    `judges` join a committee as they are. `epochs` and `learning_rate` are the single model's.
    """
    if kind not in ("single", "committee"):
        raise unknown("kind", kind, ["single", "committee"])
    if kind == "single" and (out is None or judges or len(models or ()) > 1):
        raise InputError("A single reward takes a folder to save in, one model and no judges.")
    if epochs < 1 or not learning_rate > 0 or seed < 0:
        raise InputError("epochs and learning_rate must be above 0, and seed at least 0.")
    if out is not None:
        files.require_vacant(Path(out))
    given = read_pairs(pairs, encoding, prompt_column)
    held_out = None if test_pairs is None else read_pairs(test_pairs, encoding, prompt_column)
    train, test = split_pairs(given, held_out, seed)
    if held_out and (dropped := len(given) - len(train)):
        log.warning("Left out %d training pairs whose prompts are among the test pairs.", dropped)

    options: dict[str, Any] = {"max_tokens": max_tokens, "device": device}
    figures: dict[str, Any] = {"kind": kind, "train_pairs": len(train), "test_pairs": len(test)}
    reward: Reward
    if kind == "single" and out is not None:
        reader = Reader(models[0] if models else SINGLE_BACKBONE, **options)
        reader.reads = "chat" if reader.tokenizer.chat_template else "text"
        train = _told_apart(train, reader.inputs, max_tokens)
        fine_tune(train, reader, Path(out), epochs, learning_rate, seed)
        reward = Unscaled(Classifier(out, name="model", device=device))
    else:
        own = [judge if isinstance(judge, Member) else Member(judge) for judge in judges]
        ours = Committee(_candidates(BACKBONES if models is None else models, **options)).members
        ours = [member for member in ours if member.name not in {m.name for m in own}]
        if ours and isinstance(probe := ours[0].judge, Probe):  # judges of one's own read more
            _told_apart(train, probe.inputs, max_tokens, required=not own)
        learnt = learn_committee(train, Committee(ours + own).members, seed)
        figures["weights"] = learnt.weights()
        # One of our own candidates that earned no weight would only cost time.
        kept = [m for i, m in enumerate(learnt.members) if m.weight or i >= len(ours)]
        reward = Committee(kept, learnt.join)
        if out is not None:
            save_reward(reward, out)

    credit, longer = accuracy.reward_credit(reward, test), accuracy.longer_answer_credit(test)
    figures |= {
        "accuracy": float(credit.mean()),
        "interval": accuracy.interval(credit, test),
        "longer_answer_accuracy": float(longer.mean()),
        "lead_over_longer_answer_interval": accuracy.interval(credit - longer, test),
    }
    if out is not None:
        files.write_json(Path(out, "fit.json"), {"version": FORMAT_VERSION} | figures)
    return Fit(reward, figures, test, credit)
