"""Search for settings with Optuna (`pip install optuna`). Run it again to go on after a stop."""

import gymnasium as gym
import optuna
import tyro

from collab_rlhf.agents import GRPO


def main(task: str = "calculator", trials: int = 10, minutes: float = 3.0) -> None:
    def objective(trial: optuna.Trial) -> float:
        settings = {
            "rate_scale": trial.suggest_float("rate_scale", 0.1, 3, log=True),
            "group_size": trial.suggest_categorical("group_size", [4, 8, 16]),
            "loss_type": trial.suggest_categorical("loss_type", ["bnpo", "grpo", "cispo"]),
        }
        agent = GRPO("LMPolicy", gym.make("CollabRLHF-v0", task=task), seed=0, **settings)  # type: ignore[arg-type]
        return agent.learn(minutes=minutes).evaluate("validation")["reward"]  # never "test"

    storage = "sqlite:///sweep.db"
    study = optuna.create_study(
        storage=storage, study_name=task, direction="maximize", load_if_exists=True
    )
    study.optimize(objective, n_trials=trials, gc_after_trial=True)
    print(study.best_params)


if __name__ == "__main__":
    tyro.cli(main)
