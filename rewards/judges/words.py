"""Words in any script, by Unicode's boundaries. In Chinese and Thai, each character is one."""

import itertools
import unicodedata
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

import regex

Counting = Literal["unicode", "spaces"]

STEM = 3  # letters, at least, in a word of which another is a longer form

_BOUNDARY = regex.compile(r"(?V1w)\b")
_WORD = regex.compile(r"[\p{L}\p{N}]")
_SYMBOL = regex.compile(r"[\p{S}#]")
_HYPHEN = regex.compile(r"(?<=[\p{L}\p{M}\p{N}])[-\u2010\u2011](?=[\p{L}\p{N}])")


class Word(NamedTuple):
    text: str  # in one case and one Unicode form
    end: int  # characters into the text


def _segments(text: str) -> Iterator[Word]:
    # Unicode lets a colon join letters, for Swedish, and Markdown leans underscores on a word.
    parts = _BOUNDARY.split(text.replace(":", " "))
    for part, end in zip(parts, itertools.accumulate(map(len, parts)), strict=True):
        folded = unicodedata.normalize("NFKC", part).casefold().replace("\u2019", "'")
        if folded.strip():
            yield Word(folded.strip("_") or folded, end)


def words(text: str, symbols: Collection[str] = ()) -> list[Word]:
    return [word for word in _segments(text) if _WORD.search(word.text) or word.text in symbols]


def count(text: str, counting: Counting) -> int:
    """A word with a hyphen counts once."""
    if counting == "spaces":
        return len(text.split())
    return len(words(text)) - len(_HYPHEN.findall(text))


def _aligned(text: str, phrase: str) -> tuple[list[str], list[str]]:
    """The words of each. The signs of a phrase such as `C++` or `?` count as words."""
    own = [word.text for word in _segments(phrase)]
    symbols = set(filter(_SYMBOL.search, own)) if _WORD.search(phrase) else set(own)
    found, wanted = ([word.text for word in words(side, symbols)] for side in (text, phrase))
    return found, wanted


def position(text: str, phrase: str) -> int | None:
    """The number of words before `phrase`, whatever its case and the punctuation around it."""
    found, wanted = _aligned(text, phrase)
    if not wanted:
        return None
    return next((i for i in range(len(found)) if found[i : i + len(wanted)] == wanted), None)


def equal(text: str, phrase: str) -> bool:
    found, wanted = _aligned(text, phrase)
    return found == wanted != []


def without(text: str, other: str) -> str:
    """The words of `text` that `other` lacks in any form: "owl" and "owls" are one word."""
    known = {word.text for word in words(other)}

    def is_known(word: str) -> bool:
        pairs = (sorted((word, each), key=len) for each in known)
        return word in known or any(len(a) >= STEM and b.startswith(a) for a, b in pairs)

    return " ".join(word.text for word in words(text) if not is_known(word.text))
