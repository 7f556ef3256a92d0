"""Importing what a setting names as `module:name`, and never from a run's folder."""

import importlib.util
import pkgutil
import sys
from pathlib import Path
from typing import Any

from collab_rlhf.errors import InputError, first_line

_distrusted: set[Path] = set()


def distrust(folder: Path) -> None:
    """From now on, no name is imported from `folder`, which may be a stranger's."""
    _distrusted.add(folder.resolve())


def _places(module: str) -> list[Path]:
    """Where a module would be found. Finding a top-level name runs none of its code."""
    top, *inner = module.split(".")
    if top in sys.modules or (spec := importlib.util.find_spec(top)) is None:
        roots = list(getattr(sys.modules.get(top), "__path__", []))
    else:
        roots = list(spec.submodule_search_locations or filter(None, [spec.origin]))
    return [Path(root, *inner).resolve() for root in roots]


def import_named(path: str) -> Any:
    try:
        for place in _places(path.partition(":")[0]):
            if any(place.is_relative_to(folder) for folder in _distrusted):
                raise ImportError("It lies in a run's folder. Read it, then move it out of there.")
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import {path!r} as `module:name`. {first_line(error)}") from None
    # `subprocess:call` would run a stranger's prompts as a command.
    if callable(found) and _is_pythons_own(getattr(found, "__module__", None) or "builtins"):
        raise InputError(f"{path!r} is part of Python, not a judge or an agent.")
    return found


def _is_pythons_own(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names
