"""An SB3 actor-critic policy on a Transformers backbone."""

import weakref
from dataclasses import asdict
from typing import Any, ClassVar, NamedTuple, Self

import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import CategoricalDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from collab_rlhf.agents.settings import PolicySettings
from collab_rlhf.agents.stepwise import Follower, shared_hidden, steps_taken
from collab_rlhf.envs.spaces import FORMAT_VERSION, TokenSpace
from collab_rlhf.errors import CollabError, InputError
from collab_rlhf.models import loading
from collab_rlhf.models.backbone import Backbone
from collab_rlhf.models.verification import load_backbone
from collab_rlhf.sampling.generation import choose
from collab_rlhf.settings import build, check_version

NOT_FINITE = (
    "The loss or its gradient is not finite, so the weights were left as they were. Lower "
    "learning_rate, or the size of the reward."
)


class Views(NamedTuple):
    """The policy and the frozen model that it started from. They share any trunk."""

    trained: Backbone
    reference: Backbone


class Decision(NamedTuple):
    observations: Tensor
    actions: Tensor
    log_probs: Tensor
    allowed: Tensor | None  # the top k


class LMPolicy(ActorCriticPolicy):
    """The trained part of a language model, and a value head.

    Only these are the policy's own, so only these are trained, moved and saved. The rest of
    the model is frozen, and shared with every other user in the process.
    """

    # `with_kl` wraps an environment, which SB3 never tells who is acting in it.
    last_to_act: ClassVar["weakref.ref[LMPolicy] | None"] = None

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        use_sde: bool = False,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        device: torch.device = loading.CPU,
        sharded: bool = False,
        **settings: Any,
    ) -> None:
        self._placement = device, sharded
        if not isinstance(action_space, TokenSpace) or use_sde:
            raise InputError("LMPolicy acts in CollabRLHF-v0, with its action space and no gSDE.")
        check_version(action_space.format_version, FORMAT_VERSION, "The saved agent")
        self.text = action_space.text
        if observation_space != self.text.observation_space():
            raise InputError("LMPolicy reads token ids: remove the wrapper that changes them.")
        own_model = loading.at_revision(self.text.model, self.text.revision)
        self.settings = build(PolicySettings, settings, "policy")
        self.model_name = loading.canonical(self.settings.model or own_model)
        ours, theirs = map(loading.load_tokenizer, (self.model_name, own_model))
        if ours is not theirs and ours.get_vocab() != theirs.get_vocab():
            raise InputError(
                f"The vocabulary of {self.model_name!r} is not that of the environment's model, "
                f"{self.text.model!r}. Pass model= to gym.make instead."
            )
        self.sampling = self.text.sampling(self.settings.temperature, self.settings.top_k)
        if optimizer_kwargs is None and optimizer_class in (torch.optim.Adam, torch.optim.AdamW):
            optimizer_kwargs = {"fused": True}
        super().__init__(
            observation_space,
            action_space,
            lr_schedule,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
        )

    def _build(self, lr_schedule: Schedule) -> None:
        """In place of SB3's networks, and of its initialisation, which would wipe the weights."""
        self.part = self.settings.part_of(self.model_name)
        self.add_module(self.part.key, self.part.module.eval())
        self.value_net = nn.Linear(self.part.width, 1)
        nn.init.zeros_(self.value_net.weight)
        nn.init.zeros_(self.value_net.bias)
        self.shards = self.part.place(self.value_net, *self._placement)
        self.optimizer = self.optimizer_class(
            self.parameters(), **{"lr": lr_schedule(1), **self.optimizer_kwargs}
        )
        if self.shards:
            self.shards.store_whole(self, self.optimizer)
        self._views: Views | None = None
        self._base: Backbone | None = None
        self._weights_changed()
        self._watch_optimizer()
        self.register_load_state_dict_post_hook(LMPolicy._weights_changed)

    def _watch_optimizer(self) -> None:
        self.optimizer.register_step_pre_hook(self._require_finite_gradient)
        self.optimizer.register_step_post_hook(self._weights_changed)

    def _require_finite_gradient(self, *_: Any) -> None:
        gradients = [p.grad for p in self.parameters() if p.grad is not None]
        if not nn.utils.get_total_norm(gradients).isfinite():
            self.optimizer.zero_grad()
            raise CollabError(NOT_FINITE)

    def _weights_changed(self, *_: Any) -> None:
        self._snapshot: Backbone | None = None
        self._followers: dict[Backbone, Follower] = {}
        self._stamp = [parameter._version for parameter in self.part.module.parameters()]
        self.decision: Decision | None = None

    @property
    def views(self) -> Views:
        """Built on first use, because SB3 chooses the device after it builds a policy."""
        if self._views is None or self._views.trained.compute.device != self.device:
            compute = loading.compute_for(self.model_name, self.device, self.settings.precision)
            loading.require_revision(self.model_name, self.part.revision)
            self._base = base = load_backbone(
                self.model_name, compute, in_4bit=self.settings.load_in_4bit
            )
            trained = self.part.trained(base, self.settings.gradient_checkpointing)
            self._views = Views(trained, self.part.reference(base))
            self._weights_changed()
        return self._views

    def snapshot(self) -> Backbone:
        """The policy as it is now, packed for generation."""
        self.views  # noqa: B018 - which loads the frozen model
        assert self._base is not None
        if self._stamp != [parameter._version for parameter in self.part.module.parameters()]:
            self._weights_changed()  # edited in place
        if self._snapshot is None:
            self._snapshot = self.part.snapshot(self._base)
        return self._snapshot

    def drop_snapshot(self) -> None:
        """Frees its copy of the trained blocks."""
        self._weights_changed()

    def train(self, mode: bool = True) -> Self:
        """Dropout stays off, or the probability ratio would not start at 1."""
        return super().train(False)

    def values_of(self, hidden: Tensor) -> Tensor:
        head = self.shards.gathering(self.value_net) if self.shards else self.value_net
        # At unit length, a step of the value head means the same for every model.
        rows = nn.functional.normalize(hidden.flatten(0, -2), dim=-1) * hidden.shape[-1] ** 0.5
        return head(rows).view(*hidden.shape[:-1], 1)

    def _acting(self) -> Backbone:
        return self.views.trained if torch.is_grad_enabled() else self.snapshot()

    def _hidden(self, observations: Any, backbone: Backbone | None = None) -> Tensor:
        if observations.is_floating_point() and observations.frac().any():
            raise InputError(
                "LMPolicy reads token ids, and a wrapper has rescaled them. Give VecNormalize "
                "norm_obs=False, and remove NormalizeObservation."
            )
        observations, backbone = observations.long(), backbone or self._acting()
        if torch.is_grad_enabled():
            return shared_hidden(backbone, observations, self.text)
        if backbone not in self._followers:
            self._followers[backbone] = Follower(backbone, self.text)
        return self._followers[backbone].hidden(observations)

    def _logits(
        self, observations: Any, hidden: Tensor, backbone: Backbone | None = None
    ) -> Tensor:
        steps = steps_taken(observations, self.text)
        return (backbone or self._acting()).head.logits(hidden, steps, self.sampling)

    def forward(self, obs: Tensor, deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        hidden = self._hidden(obs)
        logits = self._logits(obs, hidden)
        if deterministic:
            log_probs, actions = self._cut(logits).log_softmax(-1).max(-1)
            support = None
        else:
            actions, log_probs, support = choose(logits, self.sampling.top_k, 0, None)
        self.decision = Decision(obs, actions, log_probs, support and support.ids)
        LMPolicy.last_to_act = weakref.ref(self)
        return actions, self.values_of(hidden), log_probs

    @torch.no_grad()
    def log_ratios(self, decision: Decision) -> Tensor:
        """log policy − log reference for each action, both as they would be sampled."""
        observations, actions = decision.observations, decision.actions[:, None]
        reference = self.views.reference
        logits = self._logits(observations, self._hidden(observations, reference), reference)
        among = logits if decision.allowed is None else logits.gather(1, decision.allowed)
        return decision.log_probs - (logits.gather(1, actions)[:, 0] - among.logsumexp(1))

    def _cut(self, logits: Tensor, actions: Tensor | None = None) -> Tensor:
        """Keep the top k, and any action taken, which may have left them since it was sampled."""
        if (top_k := self.sampling.top_k) is None:
            return logits
        kept = logits.topk(min(top_k, logits.shape[1])).indices
        kept = kept if actions is None else torch.cat([kept, actions[:, None]], 1)
        return logits + torch.full_like(logits, -torch.inf).scatter_(1, kept, 0.0)

    def evaluate_actions(self, obs: Any, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hidden, steps = self._hidden(obs), steps_taken(obs, self.text)
        waiting, taken, entropies = actions.long().flatten(), [], []
        for log_probs in self._acting().head.distributions(hidden, steps, self.sampling):
            own, waiting = waiting[: len(log_probs)], waiting[len(log_probs) :]
            if self.sampling.top_k is not None:
                log_probs = self._cut(log_probs, own).log_softmax(-1)
            taken.append(log_probs.gather(1, own[:, None])[:, 0])
            entropies.append(-(log_probs.exp() * log_probs.clamp(min=-1e4)).sum(-1))
        return self.values_of(hidden), torch.cat(taken), torch.cat(entropies)

    def get_distribution(self, obs: Any) -> CategoricalDistribution:
        logits = self._cut(self._logits(obs, self._hidden(obs)))
        return CategoricalDistribution(self.text.vocabulary).proba_distribution(logits)

    def predict_values(self, obs: Any) -> Tensor:
        return self.values_of(self._hidden(obs))

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        logits = self._logits(observation, self._hidden(observation))
        if deterministic:
            return logits.argmax(-1)
        return choose(logits, self.sampling.top_k, 0, None)[0]

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return asdict(self.settings) | {
            "observation_space": self.observation_space,
            "action_space": self.action_space,
            "lr_schedule": self._dummy_schedule,
            "optimizer_class": self.optimizer_class,
            "optimizer_kwargs": self.optimizer_kwargs,
        }

    def __getstate__(self) -> dict[str, Any]:
        """A copy finds the shared frozen model for itself."""
        unshared = dict.fromkeys(("_views", "_base", "_snapshot"))
        return super().__getstate__() | unshared | {"_followers": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._watch_optimizer()

    def trained_weights(self) -> dict[str, Tensor]:
        """If they are sharded, every process must call this, and the main one gets them."""
        weights = self.state_dict().items()
        return {n.partition(".")[2]: w for n, w in weights if n.startswith(f"{self.part.key}.")}

    def plain_model(self) -> Any:
        """The trained model as Transformers alone would hold it, in fp32 on the CPU."""
        return self.part.plain_model(self.trained_weights())
