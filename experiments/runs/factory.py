"""From a run's settings to its environment and its agent."""

import dataclasses
import inspect
import json
import math
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from collab_rlhf import ENV_ID, agents
from collab_rlhf.agents import recipe
from collab_rlhf.agents.base import TextAgent
from collab_rlhf.agents.settings import PolicySettings
from collab_rlhf.agents.stock import KL_COEF
from collab_rlhf.devices import resolve_device
from collab_rlhf.envs import Task, TextEnv, make_env
from collab_rlhf.envs.factory import job_of, load_judge
from collab_rlhf.envs.tasks import DEFAULT_TASK, REWARD_NAMES, built_in_tasks, choose_task
from collab_rlhf.errors import InputError, unknown
from collab_rlhf.experiments.runs import inputs
from collab_rlhf.experiments.runs.folder import Run
from collab_rlhf.experiments.runs.options import Job, RunSettings
from collab_rlhf.imports import import_named
from collab_rlhf.rewards import Committee, Judge
from collab_rlhf.rewards.judges.hosted import start_new_budgets
from collab_rlhf.settings import beside, build, setting_names

AGENTS: dict[str, type[OnPolicyAlgorithm]] = {
    "ppo": agents.TextPPO,
    "grpo": agents.GRPO,
    "rloo": agents.RLOO,
    "best-of-n": agents.BestOfN,
    "sb3-ppo": sb3.PPO,
    "sb3-a2c": sb3.A2C,
}
TUNING_FLAGS = (
    "learning_rate",
    "kl_coef",
    "kl_target",
    "n_episodes",
    "batch_size",
    "micro_batch_size",
    "n_epochs",
    "loss_type",
    "train_blocks",
    "lora_rank",
    "precision",
)
FILES = ("prompts", "eval_prompts", "prompt_column", "encoding")
# What a later release's defaults or built-in tasks could change. A user's task is an input.
KEPT = (
    "max_prompt_tokens keep min_new_tokens max_new_tokens credit_every unfinished_penalty".split()
)
KEPT += "chat system_prompt examples stop tools tool_timeout turn_env max_turns rewards".split()
LOWEST = {"steps": 1, "checkpoint_every": 1, "eval_every": 0, "seed": 0, "rollout_log_mb": 0}
STOCK_ENVS = 16  # a stock agent's only way to a batch


class Variant(NamedTuple):
    """A reward built in code, which trains with the settings of the task's reward `parent`."""

    reward: Judge
    parent: str
    collaborative: bool = False  # it is the method under study, and not a baseline


def agent_class(name: str) -> type[OnPolicyAlgorithm]:
    if name.lower() not in AGENTS and ":" not in name:
        raise unknown("agent", name, [*AGENTS, "module:Class"])
    found = AGENTS.get(name.lower()) or import_named(name)
    if not (isinstance(found, type) and issubclass(found, OnPolicyAlgorithm)):
        raise InputError(f"{name} is not an on-policy SB3 algorithm.")
    return found


def _assigned(assignments: Sequence[str], flag: str) -> dict[str, Any]:
    """From a flag's KEY=VALUE words, and JSON objects."""
    given: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if assignment.lstrip().startswith("{"):
            try:
                given |= json.loads(assignment)
            except ValueError as error:
                raise InputError(f"{flag} has invalid JSON: {error}.") from None
        elif not equals:
            raise InputError(f"{flag} takes KEY=VALUE, not {assignment!r}.")
        else:
            given[key.replace("-", "_")] = _value(text)
    return given


def _value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return {"none": None, "true": True, "false": False}.get(text.lower(), text)


def tuning(settings: RunSettings) -> tuple[dict[str, Any], dict[str, Any]]:
    """The agent's keyword arguments and the policy's, as far as the user gave them."""
    given = {name: value for name in TUNING_FLAGS if (value := getattr(settings, name)) is not None}
    given |= {
        on: True for on in ("gradient_checkpointing", "load_in_4bit") if getattr(settings, on)
    }
    given |= _assigned(settings.set, "--set")
    policy = {key: given.pop(key) for key in setting_names(PolicySettings) if key in given}
    return given, policy


def check(settings: RunSettings) -> None:
    """All that can be refused before a model loads."""
    for name, lowest in LOWEST.items():
        if (value := getattr(settings, name)) is not None and not value >= lowest:
            raise InputError(f"--{name.replace('_', '-')} must be {lowest} or more, not {value}.")
    if settings.minutes is not None and not 0 < settings.minutes < math.inf:
        raise InputError(f"--minutes must be above 0, not {settings.minutes}.")
    if settings.seed >= 2**32:
        raise InputError(f"--seed must be below 2**32, not {settings.seed}.")
    resolve_device(settings.device)
    algorithm, (options, policy) = agent_class(settings.agent), tuning(settings)
    build(PolicySettings, policy, "policy")
    if issubclass(algorithm, TextAgent):
        build(algorithm.settings_class, options, algorithm.__name__)
        return
    parameters = inspect.signature(algorithm).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in options.keys() - {*parameters, "kl_coef"}:
            raise unknown(f"{algorithm.__name__} setting", key, [*parameters, "kl_coef"])


def check_models(settings: RunSettings) -> None:
    """Build the environment and the score's judges, which finds a wrong name or a missing file."""
    score_judges(make_env(**env_arguments(settings)).text_env, settings)


def score_judges(env: TextEnv, job: Job) -> list[Judge]:
    """Those of `--judge`, or of the task's score."""
    if isinstance(job, RunSettings) and not job.evaluates:
        return []
    device = str(resolve_device(job.device))
    if job.judge:
        return load_judge(job.judge, env, device).judges()
    return [factor.judge for factor in env.factors(device)]


def with_absolute_paths(settings: RunSettings) -> RunSettings:
    """So that the run can be opened from any folder."""

    def absolute(name: str) -> str:
        is_ours = name in (*REWARD_NAMES, *built_in_tasks())
        return name if is_ours else beside(Path.cwd(), name, splits=True)

    paths: dict[str, Any] = {
        name: list(map(absolute, value)) if isinstance(value, list) else absolute(value)
        for name in ("task", "model", "prompts", "eval_prompts", "reward", "judge")
        if (value := getattr(settings, name))
    }
    return dataclasses.replace(settings, **paths)


def job_arguments(job: Job, run: Run | None = None) -> dict[str, Any]:
    """A `run` keeps the rules that it began with, and what its job resolved to."""
    arguments = {name: getattr(job, name) for name in setting_names(Job) if name != "judge"}
    options = _assigned(job.chat_template_kwargs, "--chat-template-kwargs")
    arguments["chat_template_kwargs"] = options or None
    if run:
        task = choose_task(job.task, job.is_own, run.record["text"]["rules"])
        is_its_own = job.task in (run.settings.task, run.settings.task or DEFAULT_TASK)
        arguments["task"] = dataclasses.replace(task, **run.record["job"]) if is_its_own else task
    return arguments


def task_of(arguments: dict[str, Any]) -> Task:
    """From `job_arguments`."""
    own = {key: value for key, value in arguments.items() if key not in (*FILES, "task", "device")}
    return job_of(arguments["task"], arguments["prompts"] is not None, **own)


def env_arguments(settings: RunSettings, run: Run | None = None) -> dict[str, Any]:
    names = ("reward", "reward_weights", "reads", "credit_every", "unfinished_penalty")
    return job_arguments(settings, run) | {name: getattr(settings, name) for name in names}


def make_agent(
    settings: RunSettings, run: Run | None = None, variant: Variant | None = None
) -> OnPolicyAlgorithm:
    """A `run` keeps the settings that it began with, whatever the defaults have become."""
    algorithm, (options, policy) = agent_class(settings.agent), tuning(settings)
    if run:
        options, policy = run.record["agent"] | options, run.record["policy"] | policy
    if run and issubclass(algorithm, TextAgent):  # a setting that is newer than the run is off
        options = vars(algorithm.settings_class()) | options
    arguments = env_arguments(settings, run)
    start_new_budgets()
    if variant:
        own = choose_task(arguments["task"], settings.is_own).tuned_for(variant.parent)
        arguments |= {"reward": variant.reward, "task": own}
    common: dict[str, Any] = {"seed": settings.seed, "device": resolve_device(settings.device)}
    fast = issubclass(algorithm, TextAgent)
    env = make_vec_env(ENV_ID, 1 if fast else STOCK_ENVS, env_kwargs=arguments)
    text_env = env.get_attr("text_env", [0])[0]
    score_judges(text_env, settings)  # a wrong one must not wait for the policy to load
    if fast:
        return algorithm(agents.LMPolicy, env, policy_kwargs=policy, **common | options)

    defaults = agents.A2C_SETTINGS if issubclass(algorithm, sb3.A2C) else agents.PPO_SETTINGS
    defaults = defaults | {"n_steps": defaults["n_steps"] // STOCK_ENVS}
    penalised = agents.with_kl(env, options.pop("kl_coef", KL_COEF))
    agent = algorithm(
        agents.LMPolicy,
        penalised,
        policy_kwargs=recipe.policy_settings(
            text_env.text.model, text_env.task.defaults("policy") | policy
        ),
        **defaults | common | options,
    )
    if not run and "learning_rate" not in options:
        assert isinstance(agent.policy, agents.LMPolicy)
        share = defaults["learning_rate"] / agents.PPO_SETTINGS["learning_rate"]
        agent.learning_rate = share * agent.policy.part.rate
        agent._setup_lr_schedule()
    return agent


def judges_of(agent: OnPolicyAlgorithm, settings: RunSettings) -> list[Judge]:
    """The reward's, and then the score's."""
    assert agent.env is not None
    env, reward = (agent.env.get_attr(name, [0])[0] for name in ("text_env", "scorer"))
    return [*reward.judges(), *score_judges(env, settings)]


def inputs_of(agent: OnPolicyAlgorithm, settings: RunSettings) -> inputs.Inputs:
    assert isinstance(agent.policy, agents.LMPolicy) and agent.env is not None
    task, backbone = agent.env.get_attr("text_env", [0])[0].task, agent.policy.settings.model
    return inputs.of_job(settings, task, judges_of(agent, settings), backbone)


def resolved(
    agent: OnPolicyAlgorithm, settings: RunSettings, variant: Variant | None
) -> dict[str, Any]:
    """What the task and the defaults made of a run's settings."""
    policy = agent.policy
    assert isinstance(policy, agents.LMPolicy) and agent.env is not None
    env, reward = (agent.env.get_attr(name, [0])[0] for name in ("text_env", "scorer"))
    task = dataclasses.replace(
        env.task, max_turns=env.text.max_turns if env.task.has_turns else None
    )
    names = (
        setting_names(agent.settings_class) if isinstance(agent, TextAgent) else ["learning_rate"]
    )
    return {
        "agent": {name: value for name in names if not callable(value := getattr(agent, name))},
        "policy": dataclasses.asdict(policy.settings),
        "text": dataclasses.asdict(policy.text),
        "job": {} if task.is_users else {name: getattr(task, name) for name in KEPT},
        "guards": dataclasses.asdict(task.guards) if task.guards and not settings.judge else None,
        "collaborative": variant.collaborative
        if variant
        else len(reward.judges()) > 1 and isinstance(reward, Committee),
        "chat": not isinstance(env.prompts.train[0].content, str),
        "device": str(agent.device),
    }
