"""The ways in which a model is run faster than by its own forward pass. Each can be dropped."""

from enum import Flag, auto


class Speedup(Flag):
    BF16 = auto()
    PACKING = auto()
    PADDING = auto()
    CACHE = auto()
    REORDERING = auto()
    STATIC_CACHE = auto()
    GRAPHS = auto()
    TRUNK = auto()
    SPARING = auto()
    SHARING = auto()

    def described(self) -> str:
        return ", ".join(_DESCRIPTIONS[speedup] for speedup in self)


_DESCRIPTIONS = {
    Speedup.BF16: "bf16 products",
    Speedup.PACKING: "packed layers",
    Speedup.PADDING: "batches of unequal prompts",
    Speedup.CACHE: "the key and value cache",
    Speedup.REORDERING: "dropping finished rows",
    Speedup.STATIC_CACHE: "the static cache",
    Speedup.GRAPHS: "CUDA graphs",
    Speedup.SHARING: "reading a shared prompt, or an earlier turn, once",
    Speedup.TRUNK: "reusing the frozen trunk",
    Speedup.SPARING: "skipping unread positions",
}
