"""The TensorBoard tags that every agent logs, ours or SB3's."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback
from stable_baselines3.common.type_aliases import MaybeCallback

from collab_rlhf import processes
from collab_rlhf.agents.monitoring.budget import Cadence, rollouts_of
from collab_rlhf.agents.monitoring.evaluation import Evaluation, evaluator_of
from collab_rlhf.agents.monitoring.health import Health
from collab_rlhf.agents.monitoring.responses import Ending, said
from collab_rlhf.data.text import markdown_table
from collab_rlhf.devices import memory_advice
from collab_rlhf.envs.factory import load_judge
from collab_rlhf.guards import DISTINCT_RESPONSES, distinct_2
from collab_rlhf.progress import Stopwatch
from collab_rlhf.rewards.storage import RewardLike

SHOWN_SAMPLES = 8
TEXT_ONLY = ("stdout", "log", "json", "csv")  # the outputs that a table of samples would swamp

log = logging.getLogger(__name__)


class MetricsCallback(BaseCallback):
    """Logs each rollout's verdicts and hands them back to the reward, which may rebalance.
    It evaluates at the start, every `eval_every` steps and at the end. The fast agents add one
    themselves; give it to a stock agent's `learn`.

    `judge` is any reward, which is then the score.
    """

    def __init__(
        self,
        eval_every: int | None = None,
        split: str = "validation",
        episodes: int = DISTINCT_RESPONSES,
        final_episodes: int = DISTINCT_RESPONSES,
        judge: RewardLike | None = None,
    ) -> None:
        super().__init__()
        self.eval_every, self.split, self.judge = eval_every, split, judge
        self.episodes, self.final_episodes = episodes, final_episodes
        self.evaluations: dict[int, Evaluation] = {}  # by step
        self.evaluating = Stopwatch()
        self.members: dict[str, float] = {}  # each one's mean score in the last rollout
        self.last_rollout: list[Ending] = []
        self._ended: list[Ending] = []

    def _on_training_start(self) -> None:
        env = self.training_env.get_attr("text_env", [0])[0]
        self.health, self._cadence = Health(env), Cadence(self.model, self.eval_every)
        self._judge = (
            None if self.judge is None else load_judge(self.judge, env, str(self.model.device))
        )
        if self.eval_every != 0 and self.model.num_timesteps == 0:
            self._evaluate(self.episodes)

    def _on_rollout_start(self) -> None:
        share = self.model.num_timesteps / max(self.model._total_timesteps, 1)
        for reward in self.training_env.get_attr("scorer"):
            reward.note_progress(rollouts_of(self.model), share)
        if self._cadence.is_due:
            self._evaluate(self.episodes)

    def _on_step(self) -> bool:
        self._ended += [info for info in self.locals["infos"] if "verdict" in info]
        return True

    def _on_rollout_end(self) -> None:
        ended, self._ended = processes.gathered(self._ended), []
        self.last_rollout = ended
        if not ended:
            return
        metrics, scaled = defaultdict(list), defaultdict(list)
        for info in ended:
            metrics["reward/disagreement"].append(info["disagreement"])
            metrics["rollout/prompts_cut"].append(info["prompt_cut"])
            metrics["rollout/finished"].append(info["finished"])
            for name, count in info.get("counts", {}).items():
                metrics[f"rollout/{name}"].append(count)
            for name, score in info["scores"].items():
                metrics[f"reward/{name}"] += [] if score is None else [score]
            for name, part in info["verdict"].parts.items():
                metrics[f"reward_abstained/{name}"].append(part.abstained)
                if part.scaled is not None and part.weight:
                    scaled[name].append(part.scaled)
        diversity = distinct_2([info["tokens"] for info in ended])
        means = {tag: float(np.mean(values)) for tag, values in metrics.items() if values}
        names = dict.fromkeys(name for info in ended for name in info["scores"])
        self.members = {name: means[tag] for name in names if (tag := f"reward/{name}") in means}
        for reward in reversed(self.training_env.get_attr("scorer")):
            means |= reward.metrics()
        for tag, value in (means | {"rollout/distinct_2": diversity}).items():
            self.logger.record(tag, value)

        members = {name: float(np.mean(values)) for name, values in scaled.items()}
        if warnings := self.health.check(ended, diversity, members) + self._tell_rewards(ended):
            log.warning("Step %d: %s", self.model.num_timesteps, " ".join(warnings))
            self._record_table("text/warnings", ["Warning"], [[text] for text in warnings])
        self._record_disputes(ended)

    def _tell_rewards(self, ended: list[Ending]) -> list[str]:
        """Every environment's committee sees the whole rollout, so that they move as one."""
        rollout = [info["verdict"] for info in ended], list(map(said, ended))
        told = self.training_env.env_method("observe_rollout", *rollout, self.model.num_timesteps)
        return list(dict.fromkeys(warning for own in told for warning in own))

    def _record_disputes(self, ended: list[Ending]) -> None:
        disputed = sorted(ended, key=lambda info: -info["disagreement"])[: SHOWN_SAMPLES // 2]
        if disputed[0]["disagreement"] > 0:
            names = list(dict.fromkeys(name for info in disputed for name in info["scores"]))
            rows = [
                [info["prompt"], said(info), f"{info['verdict'].score:+.2f}"]
                + [_scaled(info["verdict"].parts.get(name)) for name in names]
                for info in disputed
            ]
            self._record_table("text/disputed", ["Prompt", "Response", "Reward", *names], rows)

    def _on_training_end(self) -> None:
        if self.eval_every != 0:
            self._evaluate(self.final_episodes)
        elif self.logger.name_to_value:
            self.logger.dump(self.model.num_timesteps)  # SB3 never logs its last update

    def _evaluate(self, episodes: int) -> None:
        step = self.model.num_timesteps
        with self.evaluating, memory_advice("evaluating", "Pass eval_every=0, and evaluate later."):
            result = evaluator_of(self.model, self._judge)(self.split, episodes)
        self.evaluations[step] = result
        self._cadence.reset()
        figures = result.metrics()
        tags = {f"eval_reward/{name}": mean for name, mean in figures.pop("members").items()}
        for tag, value in (tags | {f"eval/{name}": v for name, v in figures.items()}).items():
            if value is not None:
                self.logger.record(tag, value)
        rows = [[sample.prompt, sample.shown] for sample in result.samples[:SHOWN_SAMPLES]]
        self._record_table("text/samples", ["Prompt", "Response"], rows)
        self.logger.dump(step)

    def _record_table(self, tag: str, header: list[str], rows: list[list[str]]) -> None:
        self.logger.record(tag, markdown_table(header, rows), exclude=TEXT_ONLY)


def _scaled(part: Any) -> str:
    return "" if part is None or part.scaled is None else f"{part.scaled:+.2f}"


def with_metrics(
    callback: MaybeCallback, eval_every: int | None
) -> tuple[list[BaseCallback], MetricsCallback]:
    """The user's callbacks, with a `MetricsCallback` unless they have one; and that one."""
    given = callback if isinstance(callback, list) else [callback]
    callbacks = [c if isinstance(c, BaseCallback) else ConvertCallback(c) for c in given if c]

    def found(among: list[BaseCallback]) -> Iterator[MetricsCallback]:
        for each in among:
            if isinstance(each, MetricsCallback):
                yield each
            elif isinstance(each, CallbackList):
                yield from found(each.callbacks)

    if theirs := next(found(callbacks), None):
        return callbacks, theirs
    return [ours := MetricsCallback(eval_every), *callbacks], ours
