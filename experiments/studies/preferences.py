"""Does a learnt committee predict people's preferences better than one reward model?

python -m collab_rlhf.experiments.studies.preferences PAIRS
"""

import tempfile
from pathlib import Path

import tyro

from collab_rlhf.experiments.terminal import print_figures, print_table
from collab_rlhf.rewards import accuracy, fit_reward


def main(pairs: Path, /, seed: int = 0) -> None:
    """Both are fitted with their defaults, and tested on the same held-out prompts."""
    with tempfile.TemporaryDirectory() as scratch:
        single = fit_reward(pairs, scratch, kind="single", seed=seed)
    committee = fit_reward(pairs, kind="committee", seed=seed)
    test = committee.test_pairs
    longer = accuracy.longer_answer_credit(test)
    per_pair = {
        "longer answer": longer,
        "single": single.credit,
        "committee": committee.credit,
        "committee less single": committee.credit - single.credit,
        "committee less longer answer": committee.credit - longer,
    }
    rows = [
        [
            name,
            f"{values.mean():.3f}",
            " to ".join(f"{end:.3f}" for end in accuracy.interval(values, test) or ()),
        ]
        for name, values in per_pair.items()
    ]
    print_table([f"On {len(test)} pairs", "Accuracy", "95% interval"], rows)
    print_figures(committee.figures["weights"])


if __name__ == "__main__":
    tyro.cli(main)
