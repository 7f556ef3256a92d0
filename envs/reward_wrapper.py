"""The one place where an episode is judged."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from collab_rlhf import processes
from collab_rlhf.envs.text_env import TextEnv
from collab_rlhf.episode import Episode
from collab_rlhf.progress import Stopwatch
from collab_rlhf.rewards.judge import Verdict
from collab_rlhf.rewards.judges.hosted import Hosted
from collab_rlhf.rewards.judges.model_judge import ModelJudge
from collab_rlhf.rewards.prefixes import mean_scores
from collab_rlhf.rewards.reward import Reward

COUNTED = (
    "tool_calls",
    "malformed_calls",
    "tool_errors",
    "tool_timeouts",
    "replies_cut",
    "turns_cut_off",
    "out_of_turns",
    "out_of_room",
)


class _SharedKwargs(dict[str, Any]):
    """Gymnasium deep-copies a spec, and an argument may hold a model or a million prompts."""

    def __deepcopy__(self, memo: object) -> "_SharedKwargs":
        return _SharedKwargs(self)


class RewardWrapper(gym.Wrapper[np.ndarray, int, np.ndarray, int]):
    """Pays the judges' reward on an episode's last token, and puts their verdict in `info`.

    With `credit_every`, it also judges every such prefix and pays the change, so that credit
    comes sooner. An episode's total is the same either way.
    """

    def __init__(self, env: TextEnv, reward: Reward, credit_every: int = 0) -> None:
        super().__init__(env)
        self.text_env, self.scorer, self.credit_every = env, reward, credit_every
        self.judging = Stopwatch()

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """The entry point adds this wrapper, so the spec does not list it."""
        spec = self.env.spec
        return spec and replace(spec, kwargs=_SharedKwargs(spec.kwargs))

    @property
    def is_verifiable(self) -> bool:
        """Something checks the answer or the game, and no model has an opinion."""
        judges = self.scorer.judges()
        checks = self.text_env.make_turn_env or any(judge.checks_an_answer for judge in judges)
        return bool(checks) and not any(isinstance(j, ModelJudge | Hosted) for j in judges)

    def pay(self, episodes: Sequence[Episode]) -> None:
        """Judge, in one batch, all that has come due, and add it to the episodes' rewards."""
        due = [(episode, steps) for episode in episodes for steps in self._newly_due(episode)]
        if not due:
            return
        codec = self.text_env.codec
        with self.judging:
            verdicts = self.scorer.judge([codec.sample(e, n - e.turn_starts[-1]) for e, n in due])
        for (episode, steps), verdict in zip(due, verdicts, strict=True):
            paid = episode.verdict.score if episode.verdict else 0.0
            episode.rewards[steps - 1] += verdict.score - paid  # type: ignore[operator]
            episode.verdict, episode.judged = verdict, steps
            if episode.done and steps == len(episode.actions) and not episode.finished:
                episode.rewards[-1] -= self.text_env.task.unfinished_penalty

    def _newly_due(self, episode: Episode) -> list[int]:
        last, every = len(episode.actions), self.credit_every
        unjudged = range(episode.judged + 1, last + 1)
        return [n for n in unjudged if (every and n % every == 0) or (episode.done and n == last)]

    def expected(self, episodes: Sequence[Episode], every: int) -> list[np.ndarray]:
        """For each token of each: the reward that the judges expected before it was written.

        Local models are asked about every such prefix of the last turn. Every process must call.
        """
        means = mean_scores(processes.gathered(list(map(scores_of, episodes))))
        samples = [self.text_env.codec.sample(episode) for episode in episodes]
        verdicts = [episode.verdict for episode in episodes]
        with processes.failing_together(), self.judging:
            rows: Any = self.scorer.expected(samples, verdicts, every, means) if episodes else []
        return [
            np.pad(row[: len(episode.turn)], (episode.turn_starts[-1], 0), "edge")
            for episode, row in zip(episodes, rows, strict=True)
        ]

    def observe_rollout(
        self, verdicts: Sequence[Verdict], texts: Sequence[str], step: int
    ) -> list[str]:
        """The only time that a committee's scales and weights move. Gives any new warnings."""
        return self.scorer.observe(verdicts, texts, step)

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observation, _, ended, truncated, info = self.env.step(action)
        episode, steps = self.text_env.episode, self.text_env.steps
        assert episode is not None
        if episode.judged < steps and (ended or self.credit_every):
            self.pay([episode])
        info = self._last_info(episode) if ended else info
        return observation, episode.rewards[steps - 1], ended, truncated, info

    def _last_info(self, episode: Episode) -> dict[str, Any]:
        info = {
            "prompt": episode.prompt.text,
            "prompt_cut": episode.prompt.cut,
            "response": episode.messages[-1]["content"],
            "tokens": list(episode.actions),
            "finished": episode.finished,
            "scores": scores_of(episode),
            "disagreement": episode.verdict.disagreement,
            "verdict": episode.verdict,
        }
        if self.text_env.text.max_turns > 1:
            info["messages"] = self.text_env.codec.sample(episode).conversation
            info["counts"] = {"turns": len(episode.turn_starts)}
            info["counts"] |= {name: episode.counts[name] for name in COUNTED}
        return info


def scores_of(episode: Episode) -> dict[str, float | None]:
    """Each judge's own score, and all that a `turn_env` paid."""
    parts = episode.verdict.parts if episode.verdict else {}
    own = {} if episode.turn_reward is None else {"turn_env": episode.turn_reward}
    return {name: part.score for name, part in parts.items()} | own
