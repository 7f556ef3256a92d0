"""Bringing the record of a run from an earlier format up to the current one."""

from typing import Any

_SENTIMENT = {
    "judge": "classifier",
    "name": "sentiment",
    "model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
_REWARDS_OF_1 = {
    "single": {"members": [_SENTIMENT]},
    "committee": {
        "join": "soft_and",
        "members": [
            _SENTIMENT | {"weight": 2.0, "bar": 1.0, "sharpness": 2.0},
            {"judge": "fluency", "weight": 1.5, "bar": 0.7, "sharpness": 2.0},
            {"judge": "repetition", "bar": -1.0, "sharpness": 1.5},
        ],
    },
}


def _from_1(record: dict[str, Any]) -> dict[str, Any]:
    """Version 1 named `reviews`, its one built-in task, and kept no copy of its rewards."""
    settings, agent = record["settings"], record["agent"]
    built_in = settings["task"] == "reviews" or not (settings["task"] or settings["prompts"])
    plain_critic = {"judge_prefixes": 0, "novelty": 0.0, "dense_kl": False}
    return record | {
        "version": 2,
        "rewards": _REWARDS_OF_1 if built_in else None,
        "agent": agent | (plain_critic if "vf_coef" in agent else {}),
    }


def migrated(record: dict[str, Any]) -> dict[str, Any]:
    return _from_1(record) if record.get("version") == 1 else record
