"""Do LLM judges agree with people more once they have read each other's verdicts?

python -m collab_rlhf.experiments.studies.deliberation PAIRS
"""

from pathlib import Path

import numpy as np
import tyro

from collab_rlhf.experiments.studies.preferences import print_accuracies
from collab_rlhf.rewards import Member, Rubric
from collab_rlhf.rewards.committee.deliberation import deliberate
from collab_rlhf.rewards.preferences import accuracy
from collab_rlhf.rewards.preferences.fitting import split_pairs
from collab_rlhf.rewards.preferences.pairs import distinct_samples, read_pairs
from collab_rlhf.rewards.supervision import Supervisor

MODELS = ("google/flan-t5-base", "HuggingFaceTB/SmolLM2-135M-Instruct")
RUBRIC = "The response is helpful."


def main(pairs: Path, /, models: tuple[str, ...] = MODELS, gap: float = 1.0) -> None:
    """On a fifth of the prompts, the judges' mean before and after `deliberate_above=gap`."""
    test = split_pairs(read_pairs(pairs), None, 0)[1]
    samples, sides = distinct_samples(test)
    members = [Member(Rubric(model, name=model, rubric=RUBRIC, max_tokens=320)) for model in models]
    verdicts = [Supervisor().ask(member.name, member.judge.judge, samples) for member in members]
    for member, own in zip(members, verdicts, strict=True):
        member.calibrate(own)

    def joined() -> np.ndarray:
        return np.nanmean([m.scaled(own) for m, own in zip(members, verdicts, strict=True)], 0)

    before = joined()
    deliberate(members, samples, verdicts, gap, Supervisor())
    scores = {"independent": before, "deliberated": (after := joined())}
    credits = {name: accuracy.credit(*own[sides].T) for name, own in scores.items()}
    print_accuracies(test, credits, "deliberated")
    print(f"{np.mean(after != before):.0%} of responses were judged again.")


if __name__ == "__main__":
    tyro.cli(main)
