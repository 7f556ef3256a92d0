"""Does a learnt committee predict people's preferences better than one reward model?

python -m collab_rlhf.experiments.studies.preferences PAIRS
"""

import tempfile
from pathlib import Path

import numpy as np
import tyro

from collab_rlhf.data.tables import read_table
from collab_rlhf.experiments.runs.terminal import print_figures, print_table
from collab_rlhf.rewards import fit_reward
from collab_rlhf.rewards.preferences import accuracy
from collab_rlhf.rewards.preferences.pairs import Pair, folds_of, read_pairs
from collab_rlhf.rewards.preferences.stacking import FOLDS


def print_accuracies(
    test: list[Pair], credits: dict[str, np.ndarray], ours: str = "committee"
) -> None:
    """Each one's accuracy, and the paired difference of `ours` from the others."""
    credits = {"longer answer": accuracy.longer_answer_credit(test)} | credits
    others = [name for name in credits if name != ours]
    credits |= {f"{ours} less {name}": credits[ours] - credits[name] for name in others}
    rows = []
    for name, values in credits.items():
        ends = (f"{end:.3f}" for end in accuracy.interval(values, test) or ())
        rows.append([name, f"{values.mean():.3f}", " to ".join(ends)])
    print_table([f"On {len(test)} pairs", "Accuracy", "95% interval"], rows)


def main(pairs: Path, /, every_fold: bool = False, seed: int = 0) -> None:
    """Fit both with their defaults, and test them on the same held-out fifth of the prompts.

    With --every-fold, hold out each fifth in turn, for the committee alone.
    """
    if every_fold:
        rows = read_table(pairs).rows
        folds = folds_of(read_pairs(rows), FOLDS, seed)
        tests = (
            [r for r, f in zip(rows, folds, strict=True) if f == fold] for fold in range(FOLDS)
        )
        fits = [fit_reward(rows, test_pairs=test, seed=seed) for test in tests]
        credit = np.concatenate([fit.credit for fit in fits])
        print_accuracies([pair for fit in fits for pair in fit.test_pairs], {"committee": credit})
        return
    with tempfile.TemporaryDirectory() as scratch:
        single = fit_reward(pairs, scratch, kind="single", seed=seed)
    committee = fit_reward(pairs, kind="committee", seed=seed)
    print_accuracies(committee.test_pairs, {"single": single.credit, "committee": committee.credit})
    print_figures(committee.figures["weights"])


if __name__ == "__main__":
    tyro.cli(main)
