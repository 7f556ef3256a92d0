"""Training time until the score on validation prompts reaches 0.5. Evaluation is not timed."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import materials
import numpy as np
from transformers import TrainerCallback
from work import Work, report

from collab_rlhf import ENV_ID
from collab_rlhf.agents import GRPO
from collab_rlhf.agents.monitoring.evaluation import Evaluator
from collab_rlhf.models import loading
from collab_rlhf.models.backbone import Backbone
from collab_rlhf.models.verification import load_backbone

TARGET = 0.5
ROLLOUT = 64 * 24
FIRST, EVERY = 4, 2  # the rollouts after which the score is taken
# Each side's best of three trials on validation prompts.
OUR_SETTINGS = {"learning_rate": 2e-4, "n_epochs": 1, "policy_kwargs": {"train_blocks": 4}}
TRL_SETTINGS = {"learning_rate": 1e-4, "beta": 0.01, "lr_scheduler_type": "constant"}
TRL_EPOCHS = 1

env = gym.make(ENV_ID)
committee = env.get_wrapper_attr("scorer")
committee.calibrate(committee.typical())


def frozen(name: str) -> Backbone:
    return load_backbone(name, loading.compute_for(name, "auto", "auto"))


class Race:
    def __init__(self) -> None:
        self.marks: list[list[float]] = []  # seconds, steps, score, KL
        self.spent, self.resumed = 0.0, time.perf_counter()

    def reached(self, steps: int, policy: Any) -> bool:
        """`policy()` gives the backbone to evaluate."""
        self.spent += time.perf_counter() - self.resumed
        result = Evaluator(policy(), frozen(materials.DISTILGPT2), env.unwrapped)("validation", 256)
        self.marks.append([self.spent, steps, result.score, result.kl])
        print(self.marks[-1], file=sys.stderr, flush=True)
        self.resumed = time.perf_counter()
        return result.score >= TARGET

    def finish(self) -> None:
        """The crossing is interpolated. If there was none, the time is a lower bound."""
        last = np.array(self.marks[-2:])
        crossed = bool(last[-1, 2] >= TARGET)
        at = [np.interp(TARGET, last[:, 2], column) if crossed else column[-1] for column in last.T]
        report(reached=crossed, **dict(zip(("seconds", "steps", "score", "kl"), at, strict=True)))


def ours(max_steps: int) -> Race:
    agent = GRPO("LMPolicy", env, seed=0, **OUR_SETTINGS)
    race = Race()

    def go_on(*_: Any) -> bool:
        """One step into a rollout, the weights are still those of the last update."""
        steps = agent.num_timesteps - 1
        due = steps >= FIRST * ROLLOUT and steps % (EVERY * ROLLOUT) == 0
        return not (due and race.reached(steps, agent.policy.snapshot))

    agent.learn(max_steps, go_on)
    return race


def trl(max_steps: int, folder: Path) -> Race:
    import trl_grpo

    prompts = materials.review_prompts(folder, materials.DISTILGPT2, 12, 4096)
    work = Work(materials.DISTILGPT2, "", prompts, epochs=TRL_EPOCHS, rollouts=max_steps // ROLLOUT)

    class Evaluating(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            rollouts, rest = divmod(state.global_step, trl_grpo.steps_per_rollout(work))
            if not rest and rollouts >= FIRST and rollouts % EVERY == 0:
                control.should_training_stop |= race.reached(rollouts * ROLLOUT, saved)

    def saved() -> Backbone:
        trainer.save_model(folder / "policy")
        return frozen(str(folder / "policy"))

    trainer = trl_grpo.trainer(work, committee, Evaluating(), master_weights=True, **TRL_SETTINGS)
    race = Race()
    trainer.train()
    return race


if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        steps = options["max_steps"]
        (trl(steps, Path(scratch)) if options["trl"] else ours(steps)).finish()
