"""A policy's responses to held-out prompts, under its reward and under a score."""

import functools
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from scipy.special import comb

from collab_rlhf import processes
from collab_rlhf.agents import kl
from collab_rlhf.agents.batch import Batch
from collab_rlhf.agents.monitoring.responses import Response, reasons_of
from collab_rlhf.agents.policy import LMPolicy
from collab_rlhf.agents.wrappers.replay import share_reward_state
from collab_rlhf.envs import RewardWrapper, TextEnv
from collab_rlhf.envs.reward_wrapper import scores_of
from collab_rlhf.envs.scores import Factor, Score, judged_by, performance
from collab_rlhf.episode import Episode, Prompt
from collab_rlhf.errors import InputError
from collab_rlhf.guards import Guards, distinct_2
from collab_rlhf.models.backbone import Backbone
from collab_rlhf.rewards import Judge, Sample
from collab_rlhf.rewards.reward import Reward
from collab_rlhf.sampling.sampler import Sampler

BATCH = {"cpu": 64, "cuda": 256}
MIN_EPISODES = 256

Figure = float | None

log = logging.getLogger(__name__)


@dataclass
class Evaluation:
    """Each array has a value for each response, which is NaN where there is none."""

    rows: np.ndarray  # the index of each one's prompt
    samples: list[Sample]
    responses: list[Response]
    values: dict[
        str, np.ndarray
    ]  # `kl` and, where there are any, `reward`, `score` and its factors
    distinct_2: float
    guards: Guards | None
    members: dict[str, np.ndarray] = field(init=False)

    def __post_init__(self) -> None:
        names = dict.fromkeys(name for own in self.responses for name in own["scores"])
        self.members = {
            name: np.array([own["scores"].get(name) for own in self.responses], dtype=float)
            for name in names
        }

    def _by_prompt(self, values: np.ndarray) -> list[np.ndarray]:
        known = ~np.isnan(values)
        order = np.argsort(self.rows[known], kind="stable")
        starts = np.unique(self.rows[known][order], return_index=True)[1]
        return np.split(values[known][order], starts[1:]) if known.any() else []

    def mean(self, values: np.ndarray | None) -> Figure:
        """Each prompt counts the same, however many responses it got."""
        groups = [] if values is None else self._by_prompt(values)
        return float(np.mean([group.mean() for group in groups])) if groups else None

    @property
    def score(self) -> Figure:
        return self.mean(self.values.get("score"))

    @property
    def kl(self) -> Figure:
        """None where the model that it began as is not known."""
        return self.mean(self.values.get("kl"))

    @property
    def inside_guards(self) -> bool | None:
        if self.guards is None or self.kl is None:
            return None
        return self.guards.hold(self.kl, self.distinct_2)

    def metrics(self) -> dict[str, Any]:
        """An `error` is the standard error over responses."""
        figures: dict[str, Any] = {}
        for name in ("score", "reward"):
            values = self.values.get(name)
            figures |= {name: self.mean(values), f"{name}_error": _error(values)}
        figures["members"] = {name: self.mean(own) for name, own in self.members.items()}
        figures |= {"kl": self.kl, "distinct_2": self.distinct_2}
        return figures | {name: self.mean(own) for name, own in self.values.items()}

    def member_errors(self) -> dict[str, Figure]:
        return {name: _error(own) for name, own in self.members.items()}

    def pass_at(self, k: int) -> dict[str, float]:
        """The unbiased estimate, for the score, the reward or a member that gives only 0 and 1."""
        named = {name: self.values[name] for name in ("score", "reward") if name in self.values}
        found = {}
        for name, values in (self.members | named).items():
            groups = [own for own in self._by_prompt(values.round(6)) if len(own) >= k]
            if groups and np.isin(np.concatenate(groups), (0, 1)).all():
                misses = [comb((own == 0).sum(), k) / comb(len(own), k) for own in groups]
                found[name] = float(1 - np.mean(misses))
        if not found:
            log.warning("There is no pass@%d, since no judge gives only 0 and 1.", k)
        return found

    def summary(self, pass_at: int | None = None) -> dict[str, Any]:
        """What `evaluate --json` prints."""
        extras = {"episodes": len(self.samples), "inside_guards": self.inside_guards}
        passes = {f"pass@{pass_at}": self.pass_at(pass_at)} if pass_at else {}
        return self.metrics() | extras | passes


def _error(values: np.ndarray | None) -> Figure:
    known = np.empty(0) if values is None else values[~np.isnan(values)]
    return float(known.std() / len(known) ** 0.5) if len(known) else None


# From prompts to their episodes, and the KL of each.
Respond = Callable[[list[Prompt], torch.Generator], tuple[list[Episode], list[float]]]


@dataclass
class Evaluator:
    """It has its own randomness and changes no reward, so it never alters what training does."""

    policy: Backbone
    reference: Backbone | None
    env: TextEnv
    reward: Reward | None = None
    judge: Reward | None = None  # in place of the task's score
    respond: Respond | None = None  # where an agent does more than sample

    @property
    def _factors(self) -> list[Factor]:
        return self.env.factors(str(self.policy.compute.device))

    @property
    def score(self) -> Score | None:
        if self.judge:
            return judged_by(self.judge)
        return functools.partial(performance, self._factors) if self._factors else None

    @property
    def score_judges(self) -> list[Judge]:
        return self.judge.judges() if self.judge else [factor.judge for factor in self._factors]

    def in_full(
        self, split: str, episodes: int | None, seed: int, greedy: bool, pass_at: int | None
    ) -> Evaluation:
        """By default as many responses to each prompt, and enough for a final figure."""
        if pass_at is not None and (greedy or pass_at < 1):
            raise InputError("pass@k takes a k of 1 or more, and sampled responses, not greedy.")
        k, rows = pass_at or 1, len(self.env.prompts.split(split))
        if episodes is not None and episodes < k:
            raise InputError(f"episodes must be {k} or more, not {episodes}.")
        usual = rows if greedy else rows * max(-(-MIN_EPISODES // rows), k)
        return self(split, episodes or usual, seed, greedy, k)

    def __call__(
        self, split: str, episodes: int, seed: int = 0, greedy: bool = False, in_a_row: int = 1
    ) -> Evaluation:
        """Fewer episodes are the first of more. A prompt gets `in_a_row` before the next."""
        prompts, device = self.env.prompts.split(split), self.policy.compute.device
        order = np.random.default_rng(0).permutation(len(prompts))
        rows = np.resize(
            order.repeat(in_a_row if episodes < len(order) * in_a_row else 1), episodes
        )
        own = np.array_split(rows, processes.count())[processes.index()]
        generator = torch.Generator(device).manual_seed(seed + processes.index())
        if greedy and self.respond:
            raise InputError("Best-of-N chooses among samples, so it cannot be greedy.")
        respond = self.respond or functools.partial(self._sampled, top_k=1 if greedy else None)
        score, wrapper = self.score, self._paying()
        with processes.failing_together():
            starts = range(0, len(own), size := BATCH[device.type])
            batches = [
                respond([prompts[i] for i in own[at : at + size]], generator) for at in starts
            ]
            played = [episode for batch, _ in batches for episode in batch]
            samples = list(map(self.env.codec.sample, played))
            values: dict[str, Any] = score(samples) if score and samples else {}
            if wrapper:
                wrapper.pay(played)
                values["reward"] = [sum(episode.rewards) for episode in played]
        if self.reference:
            values["kl"] = [each for _, kls in batches for each in kls]
        values |= self._counts(played)
        shares = processes.gathered([values])
        return Evaluation(
            rows,
            processes.gathered(samples),
            processes.gathered(list(self._responses(played, samples))),
            {n: np.concatenate([s.get(n, []) for s in shares], dtype=float) for n in shares[0]},
            distinct_2(processes.gathered([episode.actions for episode in played])),
            None if self.judge else self.env.task.guards,
        )

    def _sampled(
        self, prompts: list[Prompt], generator: torch.Generator, top_k: int | None
    ) -> tuple[list[Episode], list[float]]:
        """At temperature 1."""
        sampler = Sampler(self.policy, self.env.text.sampling(top_k=top_k), generator)
        batch = Batch.of(episodes := self.env.play(prompts, sampler), sampler)
        reference = self.reference or self.policy
        if self.policy.head is not reference.head:  # another model, with a trunk of its own
            batch.trunk = None
        return episodes, kl.exact(self.policy, reference, batch, self.env.text.sampling())

    def _paying(self) -> RewardWrapper | None:
        if self.reward is None:
            return None
        share_reward_state([self.reward])
        self.reward.prepare()
        return RewardWrapper(self.env, self.reward.frozen())

    def _counts(self, played: list[Episode]) -> dict[str, list[Any]]:
        counts: dict[str, list[Any]] = {
            "response_tokens": [len(episode.actions) for episode in played],
            "cut_off": [not episode.finished for episode in played],
        }
        if self.env.text.max_turns > 1:
            counts["turns"] = [len(episode.turn_starts) for episode in played]
        if self.env.make_turn_env:
            counts["turn_env"] = [episode.turn_reward for episode in played]
        return counts

    def _responses(self, played: list[Episode], samples: list[Sample]) -> Iterable[Response]:
        for episode, sample in zip(played, samples, strict=True):
            yield Response(
                prompt=sample.prompt,
                response=sample.shown,
                tokens=len(episode.actions),
                finished=episode.finished,
                reward=sum(episode.rewards) if self.reward else None,
                scores=scores_of(episode),
                reasons=reasons_of(episode.verdict),
            )


def evaluator_of(agent: Any, judge: Reward | None = None) -> Evaluator:
    """For any SB3 agent with an `LMPolicy`, in its first environment."""
    if not isinstance(agent.policy, LMPolicy):
        raise InputError("Only an LMPolicy can be evaluated. Pass eval_every=0.")
    env, reward = (agent.get_env().get_attr(name, [0])[0] for name in ("text_env", "scorer"))
    env.in_4bit = agent.policy.settings.load_in_4bit
    backbones = agent.policy.snapshot(), agent.policy.views.reference
    return Evaluator(*backbones, env, reward, judge, getattr(agent, "respond", None))
