"""One safetensors file with all that a run needs to go on. Opening it executes nothing."""

import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import Tensor

from collab_rlhf import processes, upgrades
from collab_rlhf.data import files
from collab_rlhf.errors import CollabError, InputError
from collab_rlhf.settings import check_version

FORMAT_VERSION = 2
COUNTERS = (
    "num_timesteps",
    "_n_updates",
    "n_rollouts",
    "rollout_seed",
    "kl_coef",
    "kl_error",
    "first_kl_coef",
    "value_unit",
    "novelty",
    "diversity_control",
)


def _rewards(agent: BaseAlgorithm) -> list[Any]:
    assert agent.env is not None
    return agent.env.get_attr("scorer")


def progress_of(agent: BaseAlgorithm) -> dict[str, Any]:
    """All but the tensors. It holds between rollouts, not in the middle of one."""
    return {
        "version": FORMAT_VERSION,
        "counters": {name: getattr(agent, name) for name in COUNTERS if hasattr(agent, name)},
        "rewards": [reward.state() for reward in _rewards(agent)],
    }


def save_checkpoint(
    agent: BaseAlgorithm, path: Path, progress: dict[str, Any], optimizer: bool = True
) -> None:
    """Every process must call this, and the main one writes."""
    weights = agent.policy.state_dict()
    moments = agent.policy.optimizer.state_dict()["state"] if optimizer else {}
    with processes.failing_together():
        if processes.is_main():
            _write(path, weights, moments, progress)


def _write(
    path: Path, weights: dict[str, Tensor], moments: dict[int, Any], progress: dict[str, Any]
) -> None:
    # Copied, since safetensors refuses tied weights.
    tensors = {f"policy/{name}": weights.pop(name).to("cpu", copy=True) for name in list(weights)}
    for index, own in moments.items():
        tensors |= {f"optimizer/{index}/{name}": torch.as_tensor(v) for name, v in own.items()}
    try:
        with files.replacing(path) as draft:
            safetensors.torch.save_file(tensors, draft, {"progress": json.dumps(progress)})
    except (OSError, safetensors.SafetensorError) as error:
        raise CollabError(f"Cannot write {path}: {error}. Any earlier one is whole.") from None


def read_checkpoint(path: Path, part: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors of the `policy` or the `optimizer`, mapped from the file, and the progress."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            progress = json.loads((file.metadata() or {}).get("progress", "{}"))
            check_version(progress.get("version"), FORMAT_VERSION, path)
            if progress["version"] == 1:
                if "entropy" in (counters := progress["counters"]):
                    counters["rollout_seed"] = counters.pop("entropy")
                progress["rewards"] = list(map(upgrades.state_from_1, progress["rewards"]))
            names = [name for name in file.keys() if name.startswith(f"{part}/")]  # noqa: SIM118
            return {n.partition("/")[2]: file.get_tensor(n) for n in names}, progress
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read the checkpoint {path}: {error}") from None


def load_weights(policy: torch.nn.Module, path: Path) -> dict[str, Any]:
    """Gives the progress."""
    weights, progress = read_checkpoint(path, "policy")
    try:
        policy.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"{path} does not fit the run's model as it is now: {error}") from None
    return progress


def load_checkpoint(agent: BaseAlgorithm, path: Path, *, reward_state: bool = True) -> None:
    progress = load_weights(agent.policy, path)
    optimizer: dict[str, Any] = agent.policy.optimizer.state_dict() | {"state": {}}
    for key, value in read_checkpoint(path, "optimizer")[0].items():
        index, name = key.split("/")
        optimizer["state"].setdefault(int(index), {})[name] = (
            value if agent.policy.shards else value.clone()  # which copies its own share
        )
    agent.policy.optimizer.load_state_dict(optimizer)
    vars(agent).update({k: v for k, v in progress["counters"].items() if k in COUNTERS})
    for reward, state in zip(_rewards(agent), progress["rewards"], strict=True):
        if reward_state:
            reward.load_state(state)
