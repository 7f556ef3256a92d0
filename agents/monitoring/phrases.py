"""What a score can miss: responses that say one thing over and over, or say the prompt again."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from collab_rlhf.rewards import Sample
from collab_rlhf.rewards.judges.words import words

LENGTH = 3  # words in a phrase


def _phrases(text: str) -> list[str]:
    """Each once, in order."""
    said = [word.text for word in words(text)]
    starts = range(len(said) - LENGTH + 1)
    return list(dict.fromkeys(" ".join(said[start : start + LENGTH]) for start in starts))


def commonest_phrase(samples: Sequence[Sample]) -> tuple[str, float]:
    """And the share of responses that have it."""
    counts = Counter(phrase for sample in samples for phrase in _phrases(sample.response))
    phrase, count = counts.most_common(1)[0] if counts else ("", 0)
    return phrase, count / len(samples)


def echo(samples: Sequence[Sample]) -> float:
    """The share of a response's phrases that are its prompt's, as a mean."""
    pairs = ((set(_phrases(s.response)), _phrases(s.prompt)) for s in samples)
    return fmean(len(said.intersection(heard)) / max(len(said), 1) for said, heard in pairs)
