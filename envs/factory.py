"""The entry point of `CollabRLHF-v0`."""

import heapq
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

from collab_rlhf.data.chats import as_chat, as_text
from collab_rlhf.data.tables import Source
from collab_rlhf.devices import resolve_device
from collab_rlhf.envs.codec import Codec
from collab_rlhf.envs.prompt_checks import check_prompts
from collab_rlhf.envs.prompts import HELD_OUT_SEEDS, Prompts, read_prompts, split_prompts
from collab_rlhf.envs.reward_wrapper import RewardWrapper
from collab_rlhf.envs.spaces import TextSpec
from collab_rlhf.envs.tasks import (
    DATA,
    MAX_TURNS,
    REWARD_NAMES,
    Task,
    TaskName,
    choose_task,
)
from collab_rlhf.envs.text_env import TextEnv
from collab_rlhf.envs.turns.tools import Tool
from collab_rlhf.envs.typical import TypicalResponses
from collab_rlhf.episode import Prompt
from collab_rlhf.errors import InputError
from collab_rlhf.models import loading
from collab_rlhf.models.templates import load_template
from collab_rlhf.rewards import Committee
from collab_rlhf.rewards.reward import Reward, Unscaled
from collab_rlhf.rewards.storage import RewardLike

# For your own job.
CONTINUATION_TOKENS, ANSWER_TOKENS, REASONING_TOKENS = 64, 256, 2048
PROMPT_STEP, REPLY_TOKENS, MAX_PROMPT_TOKENS = 256, 1024, 4096
UNFINISHED_PENALTY = 1.0  # deviations, so only under a reward that has been scaled

log = logging.getLogger(__name__)


def make_env(
    task: Task | TaskName | None = None,
    *,
    model: loading.ModelName | None = None,
    prompts: Source | None = None,
    reward: RewardLike = "committee",
    reward_weights: Sequence[float] | None = None,
    reads: str | None = None,
    chat: bool | Literal["auto"] | None = None,
    system_prompt: str | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    stop: str | Sequence[str] | None = None,
    tools: Sequence[Tool] | None = None,
    tool_timeout: float | None = None,
    turn_env: Callable[[], Any] | str | None = None,
    max_turns: int | None = None,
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
        stop=stop,
        tools=tools,
        tool_timeout=tool_timeout,
        turn_env=turn_env,
        max_turns=max_turns,
        chat=chat,
        system_prompt=system_prompt,
        chat_template_kwargs=chat_template_kwargs,
        max_new_tokens=max_new_tokens,
        min_new_tokens=min_new_tokens,
        max_prompt_tokens=max_prompt_tokens,
        credit_every=credit_every,
        unfinished_penalty=unfinished_penalty,
    ).tuned_for(reward)
    if trust_remote_code:
        loading.trust(job.model)
    own_reward = job.reward(reward, device, reward_weights, reads)
    is_scaled = job.path is None and isinstance(own_reward, Committee)
    if task is None and unfinished_penalty is None and is_scaled and _answers(job):
        job = replace(job, unfinished_penalty=UNFINISHED_PENALTY)
    env = make_text_env(job, prompts, eval_prompts, prompt_column, encoding, render_mode)
    if not job.turn_env:  # whose infos are columns too
        own_reward.check(env.prompts.columns())
    own_reward.typical = TypicalResponses(env, device)
    warn_of_a_borrowed_score(task, job, reward)
    return RewardWrapper(env, own_reward, job.credit_every)


def load_judge(judge: RewardLike, env: TextEnv, device: str) -> Reward:
    """Any reward, to score this job by. One judge keeps its own units."""
    reward = env.task.reward(judge, device)
    if isinstance(reward, Committee) and reward.lone_judge:
        reward = Unscaled(reward.lone_judge, max_failures=reward.max_failures)
    if not env.make_turn_env:
        reward.check(env.prompts.columns())
    reward.typical = TypicalResponses(env, device)
    return reward


def warn_of_a_borrowed_score(named: object, task: Task, reward: RewardLike) -> None:
    if named is None and task.score and not (isinstance(reward, str) and reward in REWARD_NAMES):
        log.warning(
            "With no prompts of your own this is the task 'reviews', whose eval/score measures how "
            "positive and fluent a review is, whatever the reward. Name the task to confirm that."
        )


def job_of(task: Task | TaskName | None, own_prompts: bool, **overrides: Any) -> Task:
    """The task, with those of its settings replaced that are not None."""
    given = {key: value for key, value in overrides.items() if value is not None}
    is_own = own_prompts or bool(given.get("tools")) or "turn_env" in given
    job = replace(choose_task(task, is_own), **given)
    return replace(job, **_own_limits(job) | given) if task is None and is_own else job


def _answers(task: Task) -> bool:
    """Whether the model ends a response by itself. One that continues text seldom does."""
    model = loading.canonical(task.model)
    has_chats = task.chat is not False and load_template(model) is not None
    return has_chats or loading.load_config(model).is_encoder_decoder


def _own_limits(task: Task) -> dict[str, Any]:
    """A high limit costs nothing where responses end sooner."""
    model, length = loading.canonical(task.model), CONTINUATION_TOKENS
    if _answers(task):
        template, options = load_template(model), task.chat_template_kwargs or {}
        reasons = template and template.reasons and options.get("enable_thinking", True)
        length = REASONING_TOKENS if reasons else ANSWER_TOKENS
    length = max(min(length, loading.context_length(model) // 4), task.min_new_tokens)
    return {"max_new_tokens": length, "max_prompt_tokens": REPLY_TOKENS if task.has_turns else None}


def _room_for(task: Task, prompts: list[Prompt]) -> int:
    """Enough for the longest, so that none is cut."""
    codec = Codec(text_spec(replace(task, max_prompt_tokens=MAX_PROMPT_TOKENS)))
    longest = heapq.nlargest(32, prompts, key=lambda prompt: len(as_text(prompt.content)))
    tokens = max(len(codec.tokenize(prompt).ids) for prompt in longest)
    return PROMPT_STEP * max(1, math.ceil(tokens / PROMPT_STEP))


def make_text_env(
    task: Task,
    prompts: Source | None = None,
    eval_prompts: Source | None = None,
    prompt_column: str | None = None,
    encoding: str = "utf-8",
    render_mode: str | None = None,
    *,
    all_held_out: bool = False,
) -> TextEnv:
    """The environment with no reward, which is all that evaluation needs."""

    def read(source: Source, column: str | None, encoding: str) -> list[Prompt]:
        return read_prompts(source, column, encoding, context=task.rules > 1)

    rows = [Prompt("")]  # a `turn_env` sets its own
    if prompts is not None:
        rows = read(prompts, prompt_column, encoding)
    elif task.prompts is not None:
        rows = read(task.prompts, prompt_column or task.prompt_column, "utf-8")
    elif not task.turn_env:
        raise InputError(f"{task.path or 'Your job'} names no prompts, and none were given.")
    held_out = None if eval_prompts is None else read(eval_prompts, prompt_column, encoding)
    held_out = held_out if rows[0].content else held_out or rows * HELD_OUT_SEEDS
    split = Prompts(rows, rows, rows) if all_held_out else split_prompts(rows, held_out)
    if task.max_prompt_tokens is None:
        task = replace(task, max_prompt_tokens=_room_for(task, rows + (held_out or [])))
    env = TextEnv(task, text_spec(task), split.seeded() if task.turn_env else split, render_mode)
    cut_by_design = prompts is None and task.folder == DATA and task.keep == "start"
    shown = [_first_prompt(env)] if task.turn_env else rows + (held_out or [])
    check_prompts(env.codec, shown, count_cuts=not cut_by_design)
    return env


def _first_prompt(env: TextEnv) -> Prompt:
    """So a `turn_env` that cannot start an episode is refused before a model loads."""
    (episode,) = env.start(env.prompts.validation[0])
    episode.turn_env.close()
    return episode.prompt.source


def _is_a_chat(task: Task, model: str) -> bool:
    """Whether a plain prompt becomes a user's message."""
    template = load_template(model)
    if template is None and (task.chat is True or task.chat_template_kwargs):
        raise InputError(f"{model!r} has no chat template, which chat and its kwargs need.")
    if template and task.chat_template_kwargs:
        template.require_known(task.chat_template_kwargs)
    if task.chat != "auto":
        return task.chat
    is_own_job = task.path is None and task.rules > 1
    asks_for_one = task.system_prompt or task.chat_template_kwargs or task.has_turns
    return bool(template and (is_own_job or asks_for_one))


def _max_turns(task: Task, model: str) -> int:
    turns = (task.max_turns or MAX_TURNS) if task.has_turns else 1
    if turns == 1 and task.tools:
        raise InputError(
            "A tool's result needs a turn after the call: give max_turns of 2 or more."
        )
    if not task.has_turns and task.max_turns not in (None, 1) and task.path is None:
        raise InputError("max_turns needs something that replies: tools, or a turn_env.")
    if turns > 1 and loading.load_config(model).is_encoder_decoder:
        raise InputError(f"{model!r} is an encoder-decoder model, which takes only one turn.")
    if turns > 1 and (task.min_new_tokens or task.credit_every):
        raise InputError("min_new_tokens and credit_every are for one turn. Set them to 0.")
    return turns


def text_spec(task: Task) -> TextSpec:
    model = loading.canonical(task.model)
    context = loading.context_length(model)
    shared = 0 if loading.load_config(model).is_encoder_decoder else task.max_new_tokens
    if task.max_new_tokens >= context:
        raise InputError(
            f"max_new_tokens is {task.max_new_tokens}, but {model!r} reads {context} tokens in all."
        )
    turns = _max_turns(task, model)
    prompt = min(task.max_prompt_tokens or MAX_PROMPT_TOKENS, (context - shared) // min(turns, 2))
    # Examples of calls would mislead a policy that has nothing to call.
    examples = as_chat(task.examples)
    examples = [m for m in examples if task.tools or not (m["role"] == "tool" or "tool_calls" in m)]
    return TextSpec(
        model=model,
        vocabulary=len(loading.load_tokenizer(model)),
        end_tokens=loading.end_tokens(model),
        max_prompt_tokens=prompt,
        keep=task.keep,
        min_new_tokens=min(task.min_new_tokens, task.max_new_tokens),
        max_new_tokens=task.max_new_tokens,
        revision=loading.revision(model),
        chat=_is_a_chat(task, model),
        system_prompt=task.system_prompt,
        chat_template_kwargs=task.chat_template_kwargs,
        rules=task.rules,
        examples=tuple(examples),
        stop=(task.stop,) if isinstance(task.stop, str) else tuple(task.stop),
        tools=task.toolbox().schemas,
        max_turns=turns,
        turn_room=min((turns - 1) * (prompt + shared), context - prompt - shared),
    )
