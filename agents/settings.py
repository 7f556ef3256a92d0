"""The policy's and the fast agents' keyword arguments. `recipe` replaces some of these defaults."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from collab_rlhf.agents.losses import LossType
from collab_rlhf.agents.trained_parts import Adapters, Everything, TopBlocks
from collab_rlhf.devices import Precision
from collab_rlhf.errors import InputError
from collab_rlhf.models.loading import ModelName, load_config
from collab_rlhf.models.quantization import is_quantized
from collab_rlhf.settings import (
    Checked,
    Count,
    Fraction,
    NonNegative,
    NonNegativeInt,
    Positive,
    setting_names,
)


@dataclass(frozen=True)
class PolicySettings(Checked):
    """What `policy_kwargs` takes, beside SB3's `optimizer_class` and `optimizer_kwargs`."""

    model: ModelName | None = None  # the environment's, or one with its vocabulary
    # Counted from the top. By default 2, or with LoRA all.
    train_blocks: Count | Literal["all", "everything"] | None = None
    lora_rank: NonNegativeInt = 0
    load_in_4bit: bool = False  # the frozen model, under LoRA
    gradient_checkpointing: bool = False
    temperature: Positive = 1.0
    top_k: Count | None = None
    precision: Precision = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lora_rank and self.train_blocks == "everything":
            raise InputError("LoRA adapts blocks: give train_blocks a number, or 'all'.")

    def part_of(self, model: str) -> TopBlocks:
        in_4bit = self.load_in_4bit or is_quantized(load_config(model))
        if in_4bit and not self.lora_rank:
            raise InputError("Weights in 4 bits cannot be trained. Give a lora_rank, such as 16.")
        blocks = self.train_blocks or ("all" if self.lora_rank else 2)
        if blocks == "everything":
            return Everything(model)
        count = None if blocks == "all" else blocks
        if self.lora_rank:
            return Adapters(model, count, self.lora_rank, in_4bit)
        return TopBlocks(model, count)


@dataclass(eq=False)
class AgentSettings(Checked):
    # By default, `rate_scale` times a rate that suits the model and the part that is trained.
    learning_rate: NonNegative | Callable[[float], float] | None = None
    rate_scale: Positive = 1.0
    # Steps over which a constant learning rate falls to a fifth. It does not depend on a run's
    # length, so a short run is the start of a long one.
    decay_steps: NonNegativeInt = 0
    decay_episodes: NonNegativeInt = 0  # the same, in responses, whatever their length
    n_episodes: Count = 64  # responses in a rollout
    batch_size: Count = 16  # responses in an optimiser step
    micro_batch_size: Count | None = None  # responses in a forward pass; by default, what fits
    n_epochs: Count = 1
    clip_range: Positive | Callable[[float], float] = 0.2
    clip_range_high: Positive | None = None  # for a ratio above 1; by default, `clip_range`
    loss_type: LossType = "bnpo"
    max_grad_norm: Positive = 1.0
    kl_coef: NonNegative = 0.03
    kl_target: Positive | None = None  # nats per response, toward which kl_coef is steered
    # The price of a bigram that a rollout repeats, which keeps responses unlike one another.
    novelty: NonNegative = 0.0
    # The share of the first distinct-2 that `novelty` is steered to hold, above any guard.
    diversity_target: Fraction | None = None
    group_size: Count = 1  # responses to each prompt
    # Draws that stand for the vocabulary in the loss's softmax. 0 multiplies the whole head.
    softmax_samples: NonNegativeInt = 0
    cuda_graphs: bool = True
    # Steps between evaluations, and 0 for none. By default, as `Cadence` says, if there is a
    # TensorBoard log or a progress bar.
    eval_every: NonNegativeInt | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kl_target is not None and not self.kl_coef:
            raise InputError(
                "kl_target steers kl_coef by multiplying it, so kl_coef cannot start at 0. Give a "
                "kl_coef above 0, or no kl_target."
            )

    def require_even_shares(self, processes: int) -> None:
        """The sizes are totals, which the processes divide among them."""
        if self.batch_size % processes or self.n_episodes % (self.group_size * processes):
            raise InputError(
                f"n_episodes ({self.n_episodes}) must be a multiple of group_size "
                f"({self.group_size}) times the number of processes ({processes}), and batch_size "
                f"({self.batch_size}) of the number of processes."
            )


@dataclass(eq=False)
class PPOSettings(AgentSettings):
    gamma: Fraction = 1.0
    gae_lambda: Fraction = 0.95
    vf_coef: NonNegative = 0.1
    # The critic asks the reward's local models about prefixes this many tokens apart, and further
    # apart after 32 tokens. 0 asks about none.
    judge_prefixes: NonNegativeInt = 0
    # Take the KL penalty over all the `softmax_samples`, which steadies its gradient.
    dense_kl: bool = False


@dataclass(eq=False)
class GroupSettings(AgentSettings):
    group_size: Annotated[int, Field(ge=2)] = 4


@dataclass(eq=False)
class GRPOSettings(GroupSettings):
    scale_rewards: Literal["group", "batch"] = "group"  # whose deviation divides an advantage


@dataclass(eq=False)
class BestOfSettings(AgentSettings):
    group_size: Count = 4  # the N


def critic_settings_outside(settings_class: type) -> set[str]:
    """A task may set a critic's options, which an agent with no critic passes over."""
    return set(setting_names(PPOSettings)) - set(setting_names(settings_class))
