"""When training ends, and when it pauses to evaluate or save."""

import math
import time
from dataclasses import dataclass

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from collab_rlhf import processes

ENDLESS = 2**53  # steps
EPISODES = 6400  # in a run that is given no length
EPISODES_BETWEEN = 400  # evaluations, or checkpoints
STOCK_EPISODES = 64  # what a stock agent's rollout counts as


def rollouts_of(agent: BaseAlgorithm) -> int:
    if hasattr(agent, "n_rollouts"):
        return agent.n_rollouts
    return agent.num_timesteps // (getattr(agent, "n_steps", 1) * agent.n_envs)


def rollouts_for(agent: BaseAlgorithm, episodes: int) -> int:
    return math.ceil(episodes / getattr(agent, "n_episodes", STOCK_EPISODES))


@dataclass
class Cadence:
    """Every `steps`, or by default every `EPISODES_BETWEEN` episodes, whatever their length."""

    agent: BaseAlgorithm
    steps: int | None

    def __post_init__(self) -> None:
        self.reset()

    def _period(self) -> int:
        if self.steps is None:
            return rollouts_of(self.agent) // rollouts_for(self.agent, EPISODES_BETWEEN)
        return self.steps and self.agent.num_timesteps // self.steps

    def reset(self) -> None:
        self._last = self._period()

    @property
    def is_due(self) -> bool:
        return self._period() > self._last


class Budget(BaseCallback):
    """Ends training after so many more rollouts or seconds, if its steps do not end it sooner.

    It keeps the agent's total of steps at the best estimate, which is what schedules read.
    """

    def __init__(self, rollouts: float = math.inf, seconds: float = math.inf) -> None:
        super().__init__()
        self.rollouts, self.seconds = rollouts, seconds
        self._is_spent = False

    def _on_training_start(self) -> None:
        self._first_step, self._last_step = self.model.num_timesteps, self.model._total_timesteps
        self._taken = 0

    def _on_rollout_start(self) -> None:
        if not self._taken:  # the first evaluation says nothing of how long a rollout takes
            self._started = time.monotonic()

    def _on_step(self) -> bool:
        return not self._is_spent  # SB3's own agents never read their total again

    def _on_rollout_end(self) -> None:
        self._taken += 1
        elapsed, model = processes.from_main(time.monotonic() - self._started), self.model
        # This rollout's update is yet to come, and another rollout must fit whole.
        fitting = self.seconds * self._taken / max(elapsed, 1e-9) - self._taken - 0.5
        if (left := max(0, min(self.rollouts - self._taken, fitting))) == math.inf:
            return
        left = math.floor(left)
        each = (model.num_timesteps - self._first_step) / self._taken
        model._total_timesteps = min(self._last_step, model.num_timesteps + math.ceil(left * each))
        self._is_spent = not left
