"""The entry point of `CollabRLHF-v0`."""

import logging
from dataclasses import replace
from typing import Any

from collab_rlhf import models
from collab_rlhf.devices import resolve_device
from collab_rlhf.envs.prompts import read_prompts, split_prompts
from collab_rlhf.envs.reward_wrapper import RewardWrapper
from collab_rlhf.envs.spaces import TextSpec
from collab_rlhf.envs.tasks import REWARD_NAMES, Task, TaskName, choose_task
from collab_rlhf.envs.text_env import TextEnv
from collab_rlhf.envs.typical import TypicalResponses
from collab_rlhf.errors import InputError
from collab_rlhf.rewards.storage import RewardLike
from collab_rlhf.tables import Source

log = logging.getLogger(__name__)


def make_env(
    task: Task | TaskName | None = None,
    *,
    model: models.ModelName | None = None,
    prompts: Source | None = None,
    reward: RewardLike = "committee",
    max_new_tokens: int | None = None,
    min_new_tokens: int | None = None,
    max_prompt_tokens: int | None = None,
    eval_prompts: Source | None = None,
    prompt_column: str | None = None,
    encoding: str = "utf-8",
    credit_every: int | None = None,
    unfinished_penalty: float | None = None,
    trust_remote_code: bool = False,
    device: str = "auto",
    render_mode: str | None = None,
) -> RewardWrapper:
    """`gym.make("CollabRLHF-v0", ...)` passes its arguments here; docs/environment.md has them."""
    if render_mode not in (None, *TextEnv.metadata["render_modes"]):
        # SB3 tries "rgb_array" first, and goes without on a TypeError.
        raise TypeError(f"render_mode is 'ansi', 'human' or None, not {render_mode!r}.")
    resolve_device(device)
    job = job_of(
        task,
        prompts is not None,
        model=model and str(model),
        max_new_tokens=max_new_tokens,
        min_new_tokens=min_new_tokens,
        max_prompt_tokens=max_prompt_tokens,
        credit_every=credit_every,
        unfinished_penalty=unfinished_penalty,
    ).tuned_for(reward)
    if trust_remote_code:
        models.trust(job.model)
    own_reward = job.reward(reward, device)
    env = make_text_env(job, prompts, eval_prompts, prompt_column, encoding, render_mode)
    own_reward.typical = TypicalResponses(env, device)
    warn_of_a_borrowed_score(task, job, reward)
    return RewardWrapper(env, own_reward, job.credit_every)


def warn_of_a_borrowed_score(named: object, task: Task, reward: RewardLike) -> None:
    if named is None and task.score and not (isinstance(reward, str) and reward in REWARD_NAMES):
        log.warning(
            "With no prompts of your own this is the task 'reviews', whose eval/score measures how "
            "positive and fluent a review is, whatever the reward. Name the task to confirm that."
        )


def job_of(task: Task | TaskName | None, own_prompts: bool, **overrides: Any) -> Task:
    """The task, with those of its settings replaced that are not None."""
    chosen = choose_task(task, own_prompts)
    return replace(chosen, **{key: value for key, value in overrides.items() if value is not None})


def make_text_env(
    task: Task,
    prompts: Source | None = None,
    eval_prompts: Source | None = None,
    prompt_column: str | None = None,
    encoding: str = "utf-8",
    render_mode: str | None = None,
) -> TextEnv:
    """The environment with no reward, which is all that evaluation needs."""
    if prompts is not None:
        rows = read_prompts(prompts, prompt_column, encoding)
    elif task.prompts is not None:
        rows = read_prompts(task.prompts, task.prompt_column)
    else:
        raise InputError(f"{task.path} names no prompts, and none were given.")
    held_out = None if eval_prompts is None else read_prompts(eval_prompts, prompt_column, encoding)
    return TextEnv(task, text_spec(task), split_prompts(rows, held_out), render_mode)


def text_spec(task: Task) -> TextSpec:
    model = models.canonical(task.model)
    context = models.context_length(model)
    shared = 0 if models.load_config(model).is_encoder_decoder else task.max_new_tokens
    if task.max_new_tokens >= context:
        raise InputError(
            f"max_new_tokens is {task.max_new_tokens}, but {model!r} reads {context} tokens in all."
        )
    return TextSpec(
        model=model,
        vocabulary=len(models.load_tokenizer(model)),
        end_tokens=models.end_tokens(model),
        max_prompt_tokens=min(task.max_prompt_tokens, context - shared),
        keep=task.keep,
        min_new_tokens=min(task.min_new_tokens, task.max_new_tokens),
        max_new_tokens=task.max_new_tokens,
    )
