"""What the fast agents share: SB3's interface, and the loop from episodes to an update."""

import functools
import logging
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import FloatSchedule, update_learning_rate
from torch import Tensor

from collab_rlhf import processes
from collab_rlhf.agents import advantages, diversity, kl, recipe
from collab_rlhf.agents.batch import Batch, MicroBatch
from collab_rlhf.agents.exporting import export
from collab_rlhf.agents.learner import Learner
from collab_rlhf.agents.losses import PolicyLoss
from collab_rlhf.agents.monitoring.budget import ENDLESS, EPISODES, Budget, rollouts_for
from collab_rlhf.agents.monitoring.evaluation import evaluator_of
from collab_rlhf.agents.monitoring.metrics import with_metrics
from collab_rlhf.agents.monitoring.progress import Progress
from collab_rlhf.agents.policy import LMPolicy
from collab_rlhf.agents.settings import AgentSettings, critic_settings_outside
from collab_rlhf.agents.wrappers.replay import (
    Step,
    SubEnv,
    judged_steps,
    rewards_of,
    share_reward_state,
    sub_envs_of,
)
from collab_rlhf.devices import memory_advice, resolve_device
from collab_rlhf.envs.factory import load_judge
from collab_rlhf.envs.spaces import TokenSpace
from collab_rlhf.envs.text_env import play
from collab_rlhf.errors import InputError, JudgeError, unknown
from collab_rlhf.rewards.storage import RewardLike
from collab_rlhf.sampling.sampler import Sampler
from collab_rlhf.settings import build

LIMITS = ("max_prompt_tokens", "max_new_tokens", "max_turns", "turn_room")
TO_GENERATE_IN_LESS = "Lower n_episodes, max_new_tokens or max_prompt_tokens."
TO_UPDATE_IN_LESS = (
    "Lower micro_batch_size or train_blocks, or set lora_rank or gradient_checkpointing."
)

log = logging.getLogger(__name__)


class TextAgent(OnPolicyAlgorithm, AgentSettings):
    """Plays a batch of episodes, has them judged, and takes clipped policy-gradient steps.

    A subclass says what the advantages are. `**settings` are the fields of its `settings_class`.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"LMPolicy": LMPolicy}
    settings_class: ClassVar[type[AgentSettings]] = AgentSettings
    task_table: ClassVar[str] = ""  # a task's defaults for this agent alone: [agent.<this>]
    policy: LMPolicy
    batch: Batch  # of the last rollout
    owners: list[int]  # the index of each of its episodes' environments
    learning_rate: Any  # SB3's type, or None until the policy gives its own
    exploring_kl_coef: ClassVar[float] = 0.0  # under a verifiable reward
    has_critic: ClassVar[bool] = False
    _micro_batch_tokens: int | None = None  # as many as have been found to fit
    saves_when_stopped = True  # by a failing judge
    __repr__ = object.__repr__

    def __init__(
        self,
        policy: str | type[LMPolicy] = "LMPolicy",
        env: GymEnv | str | None = None,
        *,
        policy_kwargs: dict[str, Any] | None = None,
        tensorboard_log: str | None = None,
        stats_window_size: int = 100,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        **settings: Any,
    ) -> None:
        if isinstance(policy, str) and policy not in self.policy_aliases:
            raise unknown("policy", policy, self.policy_aliases)
        super().__init__(
            policy,
            gym.make(env) if isinstance(env, str) else env,  # type: ignore[arg-type]
            learning_rate=0.0,
            n_steps=1,
            gamma=1.0,
            gae_lambda=1.0,
            ent_coef=0.0,
            vf_coef=0.0,
            max_grad_norm=0.0,
            use_sde=False,
            sde_sample_freq=-1,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log and str(tensorboard_log),
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=resolve_device(device),
            _init_setup_model=False,
        )
        if self.env is not None:
            wrapper = self.sub_envs()[0].wrapper
            task, model = wrapper.text_env.task, wrapper.text_env.text.model
            unused = critic_settings_outside(self.settings_class)
            no_kl = {"kl_target": None} if settings.get("kl_coef") == 0 else {}
            settings = task.defaults("agent", self.task_table, without=unused) | no_kl | settings
            if _init_setup_model:  # or SB3 is loading an agent, which has its own
                settings = recipe.agent_settings(wrapper, type(self), settings)
                given = task.defaults("policy", self.task_table) | self.policy_kwargs
                self.policy_kwargs = recipe.policy_settings(model, given)
        vars(self).update(vars(build(self.settings_class, settings, type(self).__name__)))
        self.require_even_shares(1)
        # Each rollout's randomness comes from this and its number, so a resumed run repeats it.
        self.rollout_seed = int(torch.randint(2**62, ())) if seed is None else seed
        self.n_rollouts = 0
        self.kl_error = 0.0
        self.diversity_control = diversity.Control()
        self.first_kl_coef: float | None = None
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        self.rollout_seed = vars(self).pop("entropy", self.rollout_seed)  # in a zip of version 1
        chosen, self.learning_rate = self.learning_rate, self.learning_rate or 0.0
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        spaces = self.observation_space, self.action_space
        placement: dict[str, Any] = {"device": self.device, "sharded": processes.are_sharded()}
        policy = self.policy_class(*spaces, self.lr_schedule, **self.policy_kwargs | placement)
        self.policy = policy  # type: ignore[assignment]
        if chosen is None:
            self.learning_rate = self.rate_scale * self.policy.part.rate
            self._setup_lr_schedule()

    def _check_environments(self, sub_envs: list[SubEnv]) -> None:
        for sub_env in sub_envs:
            sub_env.require_own_prompts()
            sub_env.text_env.in_4bit = self.policy.settings.load_in_4bit
        ours, theirs = self.policy.text, sub_envs[0].text_env.text
        for name in ("chat", "system_prompt", "chat_template_kwargs"):
            if (before := getattr(ours, name)) != (now := getattr(theirs, name)):
                log.warning("This agent was made with %s=%r, and now has %r.", name, before, now)

    def _join_processes(self) -> None:
        """Every process starts from the main one's weights and seed, and only that one logs."""
        self.rollout_seed = processes.from_main(self.rollout_seed)
        if not self.policy.shards:  # which have nothing random in them
            processes.copy_from_main(self.policy.parameters())
        if not processes.is_main():
            self.set_logger(Logger(None, []))

    @classmethod
    def load(
        cls,
        path: Any,
        env: GymEnv | None = None,
        device: Any = "auto",
        custom_objects: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Self:
        """As in SB3, but `env` may have other limits on length than the agent was trained with."""
        if env is not None and isinstance(space := env.action_space, TokenSpace):
            stored = load_from_zip_file(path, custom_objects=custom_objects, device="cpu")[0] or {}
            if isinstance(own := stored.get("action_space"), TokenSpace):
                own.text = replace(own.text, **{name: getattr(space.text, name) for name in LIMITS})
                fitted = {"action_space": own, "observation_space": own.text.observation_space()}
                custom_objects = fitted | (custom_objects or {})
        return super().load(path, env, device, custom_objects, *args, **kwargs)

    def save(self, *args: Any, **kwargs: Any) -> None:
        if processes.is_main():
            super().save(*args, **kwargs)
        elif self.policy.shards:
            self.get_parameters()  # gives the main process this one's share

    @abstractmethod
    def targets(self, batch: Batch) -> dict[str, Tensor]:
        """Per token: `advantages`, and whatever else `extra_losses` reads."""

    @property
    def is_idle(self) -> bool:
        """No response has yet been better than another, so the policy is still the base model."""
        if self._n_updates:
            return False
        return not any(processes.gathered([bool(self.batch.targets["advantages"].any())]))

    @property
    def has_extra_loss(self) -> bool:
        return type(self).extra_losses is not TextAgent.extra_losses

    def extra_losses(
        self, micro: MicroBatch, hidden: Tensor, log_probs: Tensor
    ) -> dict[str, Tensor]:
        """Per token, by name. The one called `loss` is added to the clipped surrogate."""
        return {}

    def learn(
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        minutes: float | None = None,
    ) -> Self:
        """As in SB3, whole rollouts are taken until `total_timesteps` tokens have been written.

        `minutes` may end it sooner. With neither, it lasts the task's `steps`, or `EPISODES`.
        """
        if self.env is None or (total_timesteps is not None and total_timesteps < 1):
            raise InputError("learn() needs an environment, and 1 step or more.")
        if minutes is not None and not minutes > 0:
            raise InputError(f"minutes must be above 0, not {minutes}.")
        self.require_even_shares(processes.count())
        self._check_environments(self.sub_envs())
        self._join_processes()
        is_watched = self.tensorboard_log is not None or progress_bar
        every = 0 if self.eval_every is None and not is_watched else self.eval_every
        callbacks, metrics = with_metrics(callback, every)
        if minutes is not None:
            callbacks.insert(0, Budget(seconds=60 * minutes))
        elif not (total_timesteps := total_timesteps or self.sub_envs()[0].text_env.task.steps):
            callbacks.insert(0, Budget(rollouts_for(self, EPISODES)))
        _, callback = self._setup_learn(
            total_timesteps or ENDLESS,
            [*callbacks, Progress(metrics)] if progress_bar else callbacks,
            reset_num_timesteps,
            tb_log_name or type(self).__name__,
        )
        with processes.staying_in_touch():
            callback.on_training_start(locals(), globals())
            with self._saving_if_stopped():
                self._train_to_the_end(callback, log_interval)
            callback.on_training_end()
        if self.policy.shards:
            self.policy.snapshot()  # so that a process can generate alone
        return self

    @contextmanager
    def _saving_if_stopped(self) -> Iterator[None]:
        try:
            yield
        except JudgeError as error:
            if not self.saves_when_stopped:
                raise
            self.save(path := Path(self.logger.get_dir() or ".", "stopped.zip"))
            processes.wait()  # or the launcher would kill the one that is saving
            raise JudgeError(f"{error} The agent is saved in {path}.") from error

    def _train_to_the_end(self, callback: BaseCallback, log_interval: int) -> None:
        while self.num_timesteps < self._total_timesteps:
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            learning_rate = self._learning_rate_now()
            with memory_advice("generating", TO_GENERATE_IN_LESS):
                if not self.collect(callback):
                    break
            update_learning_rate(self.policy.optimizer, learning_rate)
            self.logger.record("train/learning_rate", learning_rate)
            with memory_advice("updating the policy", TO_UPDATE_IN_LESS):
                self.train()
            if log_interval and self.n_rollouts % log_interval == 0:
                self.dump_logs(self.n_rollouts)

    def _learning_rate_now(self) -> float:
        rate = self.lr_schedule(self._current_progress_remaining)
        if callable(self.learning_rate):
            return rate
        episodes = self.n_rollouts * self.n_episodes
        by_steps = self.decay_steps and self.num_timesteps / self.decay_steps
        by_episodes = self.decay_episodes and episodes / self.decay_episodes
        return rate * (1 - 0.8 * min(max(by_steps, by_episodes), 1))

    def sub_envs(self) -> list[SubEnv]:
        assert self.env is not None
        return sub_envs_of(self.env)

    def collect(self, callback: BaseCallback) -> bool:
        """Play and judge episodes, and make `self.batch` of them. False if a callback says stop."""
        callback.on_rollout_start()
        policy, sub_envs = self.policy, self.sub_envs()
        share_reward_state([sub_env.wrapper.scorer for sub_env in sub_envs])
        self._random = random = np.random.default_rng([self.rollout_seed, self.n_rollouts])
        count = self.n_episodes // self.group_size
        indices = [(self.n_rollouts * count + group) % len(sub_envs) for group in range(count)]
        groups = processes.own_share([(i, sub_envs[i].text_env.draw(random)) for i in indices])
        self.owners = [index for index, _ in groups for _ in range(self.group_size)]
        seed = int(random.integers(2**62)) + processes.index()
        generator = torch.Generator(self.device).manual_seed(seed)
        sampler = Sampler(
            policy.snapshot(), policy.sampling, generator, self.softmax_samples, self.cuda_graphs
        )
        sampler.keep_hidden = self.has_critic or policy.sampling.top_k is not None

        first_step = self.num_timesteps
        with processes.failing_together():
            owners = {
                episode: sub_envs[index]
                for index, prompt in groups
                for episode in sub_envs[index].text_env.start(prompt, self.group_size)
            }
            play({episode: sub_env.text_env for episode, sub_env in owners.items()}, sampler)
            steps = self._shown_to(callback, judged_steps(owners))
        counts, stops = zip(
            *processes.gathered([(self.num_timesteps - first_step, not steps)]), strict=True
        )
        self.num_timesteps = first_step + sum(counts)
        if any(stops):
            return False

        self.batch = batch = Batch.of(list(owners), sampler, rewards_of(steps))
        reference = policy.views.reference
        if policy.snapshot().head is not reference.head:
            batch.trunk = None  # an encoder that learns is no trunk
        batch.read_reference = functools.partial(
            kl.reference_draws, reference, sampling=policy.sampling, size=self.micro_batch_size
        )
        if self.kl_coef:
            batch.reference_draws  # noqa: B018 - now, while no activations are held
        if self.diversity_target:
            responses = processes.gathered([episode.actions for episode in batch.episodes])
            self.novelty, self.diversity_control = diversity.Control(*self.diversity_control).step(
                responses, self.diversity_target, sub_envs[0].text_env.task.guards
            )
        with torch.no_grad():
            batch.targets = self.targets(batch)
        if policy.sampling.top_k is not None:
            lost = kl.mass_outside_top_k(policy.snapshot(), batch, policy.sampling)
            self.logger.record("rollout/mass_outside_top_k", lost)
        callback.on_rollout_end()
        return True

    def _shown_to(self, callback: BaseCallback, coming: Iterator[Step]) -> list[Step]:
        """Count the steps, and show them to the callbacks. None are left if one says stop."""
        steps = []
        for step in coming:
            steps.append(step)
            self.num_timesteps += 1
            self._update_info_buffer([step.info])
            if self.num_timesteps % self.n_envs == 0:  # callbacks count n_envs steps a call
                paid, dones, infos = zip(*steps[-self.n_envs :], strict=True)
                callback.update_locals(
                    {"rewards": np.array(paid), "dones": np.array(dones), "infos": list(infos)}
                )
                if not callback.on_step():
                    return []
        return steps

    def learner(self) -> Learner:
        clip_range = FloatSchedule(self.clip_range)(self._current_progress_remaining)
        upper, text = self.clip_range_high or clip_range, self.policy.text
        return Learner(
            self.policy,
            self.extra_losses,
            self.has_extra_loss,
            PolicyLoss(self.loss_type, clip_range, upper, text.max_turns * text.max_new_tokens),
            self.max_grad_norm,
            self.micro_batch_size,
            self._micro_batch_tokens,
        )

    def train(self) -> None:
        self.policy.drop_snapshot()
        batch, learner, history = self.batch, self.learner(), []
        for _ in range(self.n_epochs):
            order = torch.from_numpy(self._random.permutation(len(batch.rewards))).to(self.device)
            for rows in order.split(self.batch_size // processes.count()):
                history.append(learner.step(batch, rows))
            self._n_updates += not self.is_idle
        self._micro_batch_tokens = learner.max_tokens

        metrics = {
            name: float(torch.stack([m[name] for m in history]).mean()) for name in history[0]
        }
        if self.kl_coef:
            metrics["kl"] = float(advantages.mean(batch.log_ratios.sum(1)))
        metrics["entropy_loss"] = float(advantages.mean(batch.log_probs[batch.mask]))
        metrics |= {"kl_coef": self.kl_coef, "clip_range": learner.loss.clip_low}
        if self.diversity_target:
            metrics["novelty"] = self.novelty
        for name, value in metrics.items():
            self.logger.record(f"train/{name}", value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if self.kl_target is not None:
            error = kl.control_error(metrics["kl"], self.kl_target)
            self.first_kl_coef = first = self.first_kl_coef or self.kl_coef
            self.kl_coef = kl.adapted_coef(self.kl_coef, error, self.kl_error, first)
            self.kl_error = error
        self.n_rollouts += 1

    def evaluate(
        self,
        split: str = "test",
        episodes: int | None = None,
        *,
        greedy: bool = False,
        pass_at: int | None = None,
        judge: RewardLike | None = None,
        seed: int = 0,
    ) -> dict[str, Any]:
        """On held-out prompts, the figures of `evaluate --json`. A `judge` is then the score."""
        if self.env is None:
            raise InputError("evaluate() needs an environment. Give one to load().")
        env = self.sub_envs()[0].text_env
        scoring = None if judge is None else load_judge(judge, env, str(self.device))
        result = evaluator_of(self, scoring).in_full(split, episodes, seed, greedy, pass_at)
        return result.summary(pass_at)

    def export(self, folder: str | Path, adapter: bool = False, dtype: str = "auto") -> None:
        """Write a plain Hugging Face model and tokenizer or, with `adapter`, a `peft` adapter."""
        weights = self.policy.trained_weights()
        if processes.is_main():
            export(self.policy, Path(folder), adapter, dtype, weights)

    def _excluded_save_params(self) -> list[str]:
        return [
            *super()._excluded_save_params(),
            "batch",
            "owners",
            "_random",
            "_micro_batch_tokens",
        ]
