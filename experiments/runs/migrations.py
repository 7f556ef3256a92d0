"""Bringing the record of a run from an earlier format up to the current one."""

from pathlib import Path
from typing import Any

from collab_rlhf.upgrades import committee_from_1

_LIMITS = ("max_prompt_tokens", "keep", "min_new_tokens", "max_new_tokens")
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


def _from_2(record: dict[str, Any]) -> dict[str, Any]:
    """Version 2 knew no input by content, and passed over a KL target beside a kl_coef of 0."""
    record = dict(record)
    settings, agent, rewards = record["settings"], record["agent"], record.pop("rewards")
    if agent.get("kl_coef") == 0 and agent.get("kl_target") is not None:
        settings = settings | {"set": [*settings["set"], "kl_target=none"]}
    is_own_job = settings["prompts"] and not settings["task"]
    job = {key: record["text"][key] for key in _LIMITS} if is_own_job or rewards else {}
    if rewards:
        job["rewards"] = {name: committee_from_1(table) for name, table in rewards.items()}
    return record | {
        "version": 3,
        "settings": settings,
        "text": record["text"] | {"rules": 1},
        "job": job,
        "guards": None if is_own_job else {"max_kl": 20.0, "min_distinct_2": 0.5},
        "inputs": {},
        "collaborative": Path(settings["reward"]).stem.startswith("committee"),
    }


def _from_3(record: dict[str, Any]) -> dict[str, Any]:
    """Version 3 left the default of 2 trained blocks unstated."""
    policy = record["policy"]
    blocks = policy.get("train_blocks") or (None if policy.get("lora_rank") else 2)
    return record | {
        "version": 4,
        "settings": {"judge": None} | record["settings"],
        "policy": {"load_in_4bit": False} | policy | {"train_blocks": blocks},
    }


def migrated(record: dict[str, Any]) -> dict[str, Any]:
    for version, step in enumerate((_from_1, _from_2, _from_3), 1):
        record = step(record) if record.get("version") == version else record
    return record
