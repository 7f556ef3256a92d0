"""The settings of a run, which are also the command line's flags. Nothing here imports torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import tyro

Checkpoint = Literal["last", "best"]
Reads = Literal["auto", "chat", "text", "response", "pair"]


@dataclass(kw_only=True)
class Command:
    """What every command that loads a model takes. It is never stored with a run."""

    trust_remote_code: bool = False
    """Let the models that this command loads run code that comes with them."""


@dataclass(kw_only=True)
class Job:
    """What the model is asked to write."""

    task: str | None = None
    """A built-in task or a task file. Without --prompts, it is "reviews"."""
    model: str | None = None
    """A Hugging Face name or a folder. By default, the task's."""
    prompts: str | None = None
    """A file, folder, link or data set. Without --task it is your own job, with your --reward."""
    eval_prompts: str | None = None
    """Held-out prompts. By default, a share of the prompts is held out."""
    prompt_column: str | None = None
    """The column that holds the prompts."""
    encoding: str = "utf-8"
    """The text encoding of your files."""
    chat: Annotated[str | None, tyro.conf.arg(metavar="{auto,true,false}")] = None
    """Make a plain prompt a user's message. auto does in your own job, given a template."""
    system_prompt: str | None = None
    """Put before every prompt."""
    chat_template_kwargs: list[str] = field(default_factory=list)
    """For the chat template, as KEY=VALUE or as JSON: enable_thinking=false."""
    stop: list[str] | None = None
    """Strings that end a turn."""
    tools: list[str] | None = None
    """Functions that the policy may call, each as module:function."""
    tool_timeout: float | None = None
    """Seconds for a call."""
    turn_env: str | None = None
    """A text environment's class, as module:Class. Without --task it is your own job."""
    max_turns: int | None = None
    """The most turns of the policy in an episode."""
    max_new_tokens: int | None = None
    """The length limit of a response, or of each turn."""
    max_prompt_tokens: int | None = None
    """A longer prompt is cut."""
    judge: str | None = None
    """Any reward, as the score of held-out responses. Training never asks it."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""

    @property
    def is_own(self) -> bool:
        return self.task is None and bool(self.prompts or self.turn_env)


@dataclass(kw_only=True)
class Training(Job):
    """How it is trained. A setting that is not given suits the job."""

    steps: int | None = None
    """Generated tokens to train on. By default the task's, or else 6,400 responses."""
    minutes: float | None = None
    """Stop within this time. Without --steps, train for all of it."""
    eval_every: int | None = None
    """Steps between evaluations, and 0 for none. By default, every 400 responses."""
    eval_split: Literal["validation", "test"] = "validation"
    """The prompts that evaluations use. Tune on validation."""
    checkpoint_every: int | None = None
    """Steps between checkpoints. By default, every 400 responses."""
    rollout_log_mb: float = 64.0
    """The most that rollouts.jsonl may take. 0 writes none."""
    credit_every: int | None = None
    """Also judge every such prefix of a response, for sooner credit. 0 judges only its end."""
    unfinished_penalty: float | None = None
    """Taken off the reward of a response that the length limit cuts off."""
    reads: Reads | None = None
    """How a reward that is a model's name reads a prompt and its response."""
    learning_rate: float | None = None
    """By default, one that suits the model and the part of it that is trained."""
    kl_coef: float | None = None
    kl_target: float | None = None
    """Nats per response, toward which the KL coefficient is steered."""
    n_episodes: int | None = None
    """Responses in a rollout."""
    batch_size: int | None = None
    """Responses in an optimiser step."""
    micro_batch_size: int | None = None
    """The most responses in a forward pass. By default, as many as fit."""
    n_epochs: int | None = None
    loss_type: str | None = None
    """By TRL's name: bnpo, dapo, grpo, dr_grpo, luspo, cispo, sapo or vespo."""
    train_blocks: int | Literal["all", "everything"] | None = None
    """How many blocks are trained, from the top. "everything" adds embeddings, head and encoder."""
    lora_rank: int | None = None
    """Train LoRA adapters of this rank on those blocks, and not their weights."""
    load_in_4bit: bool = False
    """Hold the frozen model in 4 bits, under LoRA. It needs bitsandbytes."""
    gradient_checkpointing: bool = False
    """Save memory by running the trained blocks again in the backward pass."""
    precision: Literal["auto", "bf16", "fp32"] | None = None
    """Of the policy's matrix products."""
    set: list[str] = field(default_factory=list)
    """Any other setting of the agent or the policy, as KEY=VALUE: --set gae_lambda=0.9 top_k=50."""


@dataclass(kw_only=True)
class RunSettings(Training):
    agent: str = "ppo"
    """ppo, grpo, rloo, best-of-n, SB3's own sb3-ppo or sb3-a2c, or your class as module:Class."""
    reward: str | list[str] = "committee"
    reward_weights: list[float] | None = None
    """One for each --reward. They are summed with no rescaling."""
    seed: int = 0

    @property
    def evaluates(self) -> bool:
        return self.eval_every != 0

    @property
    def rewards(self) -> list[str]:
        return [self.reward] if isinstance(self.reward, str) else self.reward

    @property
    def reward_name(self) -> str:
        return "+".join(Path(name.rpartition(":")[2]).stem for name in self.rewards)
