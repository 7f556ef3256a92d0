"""Stating what an earlier format's reward left unsaid, so that it pays as it did."""

import json
from typing import Any

_DEFAULTS_OF_1: dict[str, dict[str, Any]] = {
    "classifier": {"reads": "text"},
    "constraint": {"words": "spaces"},
    "function": {"trl": False},
    "length": {"words": "spaces"},
    "reference": {"column": "answer", "match": "contains"},
    "repetition": {"measure": "distinct_words"},
}


def judge_from_1(table: Any) -> Any:
    is_judge = isinstance(table, dict) and isinstance(table.get("judge"), str)
    return _DEFAULTS_OF_1.get(table["judge"], {}) | table if is_judge else table


def committee_from_1(table: Any) -> Any:
    """What is malformed is left for the reader to refuse."""
    if not isinstance(table, dict) or not isinstance(table.get("members"), list):
        return table
    table = (
        {"join": "mean", "max_deviations": 5.0}
        | table
        | {"members": list(map(judge_from_1, table["members"]))}
    )
    if "senior" in table:
        table["senior"] = judge_from_1(table["senior"])
    if "state" in table:
        table["state"] = json.dumps(state_from_1(json.loads(table["state"])))
    return table


def state_from_1(state: dict[str, Any]) -> dict[str, Any]:
    """Every scale was final, and no member was known to be rare."""
    if "seats" not in state:
        return state
    seats = {name: [*scales, False] for name, scales in state["seats"].items()}
    return state | {"seats": seats, "unseen": None}
