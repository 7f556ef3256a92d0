"""FSDP2: each process holds a share of the trained weights, their gradients and their optimiser."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from collab_rlhf import processes
from collab_rlhf.models.speedups.layers import stand_in, with_weights


class _Unit(nn.Module):
    """What FSDP wraps. Its modules' weights are whole while it calls a function.

    The modules themselves stay plain, so views can be made of them.
    """

    def __init__(self, *modules: nn.Module) -> None:
        super().__init__()
        self.parts = nn.ModuleList(modules)

    def forward(self, work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return work(*args, **kwargs)


class Shards:
    """Every process must run the same number of passes, and gather weights at the same time."""

    def __init__(
        self, trained: nn.Module, blocks: Iterable[nn.Module], head: nn.Module, device: torch.device
    ) -> None:
        mesh = init_device_mesh(device.type, (processes.count(),))

        def sharded(unit: _Unit, *, between_passes: bool = True, **options: Any) -> _Unit:
            for weight in set(unit.parameters()) - options.get("ignored_params", set()):
                weight.data = weight.data.to(device, torch.float32, copy=True)
            fully_shard(unit, mesh=mesh, reshard_after_forward=between_passes, **options)
            return unit

        self.units = {block: sharded(_Unit(block)) for block in blocks}
        taken = {weight for block in self.units for weight in block.parameters()}
        # The output head is multiplied again in the backward pass, so the root stays whole.
        root = _Unit(*self.units.values(), trained)
        self.root = sharded(root, between_passes=False, ignored_params=taken)
        self.units[head] = sharded(_Unit(head))

    def gathering(self, module: nn.Module, view: nn.Module | None = None) -> nn.Module:
        """`module`, or a view of it, with its whole weights for as long as it runs."""
        view = view or module
        return stand_in(view, functools.partial(self.units[module], view))

    @staticmethod
    def whole(module: nn.Module) -> nn.Module:
        """A view with every process's share of each weight."""
        return with_weights(module, lambda _, weight: _whole(weight))

    @staticmethod
    def store_whole(policy: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """State dicts are then those of one process, and load into any number of processes."""

        def save_weights(_: nn.Module, state: dict[str, Any], *__: Any) -> None:
            kept = _on_main(state)
            state.clear()
            state.update(kept)

        def load_weights(_: nn.Module, state: dict[str, Any], *__: Any) -> None:
            for name, weight in policy.named_parameters(remove_duplicate=False):
                if name in state:
                    state[name] = _own_share(state[name], weight)

        def save_moments(_: Any, state: dict[str, Any]) -> dict[str, Any]:
            return state | {"state": {i: _on_main(own) for i, own in state["state"].items()}}

        def load_moments(_: Any, state: dict[str, Any]) -> dict[str, Any]:
            weights = optimizer.param_groups[0]["params"]
            moments = {
                index: {name: _own_share(value, weights[index]) for name, value in own.items()}
                for index, own in state["state"].items()
            }
            return state | {"state": moments}

        policy.register_state_dict_post_hook(save_weights)
        policy.register_load_state_dict_pre_hook(load_weights)
        optimizer.register_state_dict_post_hook(save_moments)
        optimizer.register_load_state_dict_pre_hook(load_moments)


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _on_main(state: dict[str, Any]) -> dict[str, Any]:
    """Whole, in the main process's host memory. The others help to gather, and keep nothing."""
    gathered = ((name, _whole(value)) for name, value in state.items())
    return {name: value.cpu() for name, value in gathered if processes.is_main()}


def _own_share(value: Tensor, like: Tensor) -> Tensor:
    if isinstance(like, DTensor) and value.shape == like.shape:
        value = distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)
    return value.clone()
