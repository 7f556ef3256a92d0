"""The fast agents' keyword arguments. A task's `[agent]` table gives its own defaults."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from collab_rlhf.settings import Checked, Count, Fraction, NonNegative, NonNegativeInt, Positive


@dataclass(eq=False)
class AgentSettings(Checked):
    learning_rate: NonNegative | Callable[[float], float] = 2e-4
    # Steps over which a constant learning rate falls to a fifth. It does not depend on a run's
    # length, so a short run is the start of a long one.
    decay_steps: NonNegativeInt = 0
    n_episodes: Count = 64  # responses in a rollout
    batch_size: Count = 16  # responses in an optimiser step
    micro_batch_size: Count | None = None  # responses in a forward pass; by default, what fits
    n_epochs: Count = 2
    clip_range: Positive | Callable[[float], float] = 0.2
    max_grad_norm: Positive = 1.0
    kl_coef: NonNegative = 0.03
    kl_target: Positive | None = None  # nats per response, toward which kl_coef is steered
    group_size: Count = 1  # responses to each prompt
    # Draws that stand for the vocabulary in the loss's softmax. 0 multiplies the whole head.
    softmax_samples: NonNegativeInt = 0
    cuda_graphs: bool = False
    # Steps between evaluations, and 0 for none. By default 5,000 if there is a TensorBoard log.
    eval_every: NonNegativeInt | None = None


@dataclass(eq=False)
class PPOSettings(AgentSettings):
    gamma: Fraction = 1.0
    gae_lambda: Fraction = 0.95
    vf_coef: NonNegative = 0.1


@dataclass(eq=False)
class GroupSettings(AgentSettings):
    group_size: Annotated[int, Field(ge=2)] = 4
