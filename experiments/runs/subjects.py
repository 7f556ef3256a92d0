"""What `evaluate` scores: a run's policy or any model, its reward and prompts, and an opponent."""

import dataclasses
import logging
from collections.abc import Sequence

from collab_rlhf.agents.checkpoint import read_checkpoint
from collab_rlhf.agents.monitoring.evaluation import Evaluator
from collab_rlhf.envs import RewardWrapper, TextEnv, make_env
from collab_rlhf.envs.factory import (
    load_judge,
    make_text_env,
    text_spec,
    warn_of_a_borrowed_score,
)
from collab_rlhf.envs.tasks import choose_task
from collab_rlhf.errors import CollabError, InputError
from collab_rlhf.experiments.runs import factory, inputs
from collab_rlhf.experiments.runs.exporting import is_export, origin_of
from collab_rlhf.experiments.runs.folder import Run, is_run
from collab_rlhf.experiments.runs.options import Checkpoint, Job
from collab_rlhf.experiments.runs.policies import chooser_of, load_policy
from collab_rlhf.models import loading
from collab_rlhf.models.backbone import Backbone
from collab_rlhf.models.verification import load_backbone
from collab_rlhf.rewards.reward import Reward

log = logging.getLogger(__name__)


def _text_env(job: Job, run: Run | None = None, *, all_held_out: bool) -> TextEnv:
    arguments = factory.job_arguments(job, run)
    sources = {name: arguments[name] for name in factory.FILES}
    return make_text_env(factory.task_of(arguments), **sources, all_held_out=all_held_out)


def frozen(name: str, device: str) -> Backbone:
    return load_backbone(name, loading.compute_for(name, device, "auto"))


def _reference_of(target: str, job: Job) -> str | None:
    """--model, the model that it is known to have begun as, or a task's."""
    task = choose_task(job.task, job.is_own)
    base = job.model or origin_of(target)
    if base is None and task.path is not None and not is_export(target):
        base = task.model
    if (
        base
        and loading.load_tokenizer(base).get_vocab() == loading.load_tokenizer(target).get_vocab()
    ):
        return base
    if job.model:
        raise InputError(f"{target!r} and --model {base!r} differ in vocabulary.")
    log.warning(
        "There is no KL, since the model that %s began as is not known. Give --model.", target
    )
    return None


def evaluator_for(
    target: str, job: Job, checkpoint: Checkpoint = "last", reward: Sequence[str] = ()
) -> Evaluator:
    """`job` holds the user's flags. Its `prompts`, if any, are all held out.

    `reward` takes the place of a run's own.
    """
    all_held_out = bool(job.prompts and not job.eval_prompts)
    if is_run(target):
        run = Run.open(target)
        evaluator = _of_run(run, job, all_held_out, checkpoint)
        evaluator.reward = None if reward else _reward_of(run, evaluator.env, job.device)
    elif checkpoint != "last":
        raise InputError(f"{target} is a model, and only a run has a best checkpoint.")
    else:
        env = _text_env(dataclasses.replace(job, model=target), all_held_out=all_held_out)
        base = _reference_of(target, job)
        reference = frozen(base, job.device) if base else None
        evaluator = Evaluator(frozen(target, job.device), reference, env)
        evaluator.judge = load_judge(job.judge, env, job.device) if job.judge else None
    if reward:
        evaluator.reward = load_judge(
            reward if reward[1:] else reward[0], evaluator.env, job.device
        )
    return evaluator


def _of_run(run: Run, job: Job, all_held_out: bool, checkpoint: Checkpoint) -> Evaluator:
    policy = load_policy(run, job.device, checkpoint)
    if job.model and loading.revision(job.model) != loading.revision(policy.model_name):
        raise InputError("A run's KL is from its own base model. For --model, export it first.")
    flags = {k: v for k, v in vars(job).items() if v != vars(Job())[k]}
    if job.prompts:
        flags |= {"eval_prompts": job.eval_prompts, "encoding": job.encoding}
        if not run.settings.is_own:
            flags["task"] = job.task or run.settings.task or "reviews"
    flags |= {"model": policy.text.model, "device": job.device, "eval_every": None}
    settings = dataclasses.replace(run.settings, **flags)
    env = _text_env(settings, run, all_held_out=all_held_out)

    env.in_4bit = policy.settings.load_in_4bit
    judges = factory.score_judges(env, settings)
    now = inputs.of_job(dataclasses.replace(settings, reward=[], agent=""), env.task, judges)
    given = {*flags, *(("prompts", "judge", "module") if job.task else ())}
    given |= {"module", "reward"} if job.judge else set()
    now = {role: known for role, known in now.items() if inputs.kind_of(role) not in given}
    inputs.require_unchanged(run, now, ", or name what to use with --prompts, --task or --judge")
    if not settings.judge:
        warn_of_a_borrowed_score(job.task or run.settings.task, env.task, run.settings.reward)
    judge = load_judge(settings.judge, env, job.device) if settings.judge else None
    backbones = policy.snapshot(), policy.views.reference
    return Evaluator(*backbones, env, None, judge, chooser_of(run, job.device))


def _reward_of(run: Run, env: TextEnv, device: str) -> Reward | None:
    """On the scale that it had in training. The other figures can do without it."""
    try:
        reward = reward_of_run(run, device).scorer
        if not env.make_turn_env:
            reward.check(env.prompts.columns())
    except CollabError as error:
        log.warning("There is no reward, since the run's cannot be used here: %s", error)
        return None
    return reward


def reward_of_run(run: Run, device: str) -> RewardWrapper:
    """The run's environment, with its reward as training left it."""
    inputs.locate(run)
    wrapper = make_env(
        **factory.env_arguments(dataclasses.replace(run.settings, device=device), run)
    )
    unscored = dataclasses.replace(run.settings, judge=None)
    now = inputs.of_job(unscored, wrapper.text_env.task, wrapper.scorer.judges())
    inputs.require_unchanged(run, now)
    path = run.checkpoint if run.checkpoint.exists() else run.best
    wrapper.scorer.load_state(read_checkpoint(path, "none")[1]["rewards"][0])
    return wrapper


def opponent_of(ours: Evaluator, name: str, device: str) -> Evaluator:
    """The `base` model, a run or any model, on the same prompts and under the same limits."""
    if name == "base":
        if ours.reference is None:
            raise InputError("The model that it began as is not known. Name that in --against.")
        return dataclasses.replace(ours, policy=ours.reference, reference=None, respond=None)
    task, respond = ours.env.task, None
    if is_run(name):
        policy = load_policy(run := Run.open(name), device)
        backbone, text, respond = policy.snapshot(), policy.text, chooser_of(run, device)
        asked = {
            key: getattr(text, key) for key in ("chat", "system_prompt", "chat_template_kwargs")
        }
        task = dataclasses.replace(task, model=text.model, **asked)
    else:
        backbone, task = frozen(name, device), dataclasses.replace(task, model=name)
    env = TextEnv(task, text_spec(task), ours.env.prompts)
    return dataclasses.replace(ours, policy=backbone, reference=None, env=env, respond=respond)
