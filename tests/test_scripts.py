import functools
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_turns import read, say

from collab_rlhf.agents import GRPO
from collab_rlhf.experiments import (
    train_gem,
    train_own_reward,
    train_ppo,
    train_reasoning_gym,
    train_stock_sb3,
    train_textarena,
    train_with_simulated_user,
)

TESTS = str(Path(__file__).parent)


@pytest.mark.parametrize("script", [train_ppo, train_stock_sb3, train_own_reward])
def test_a_script_trains_logs_and_saves(script, task, model):
    script.main(1, task, **{"judge": model} if script is train_own_reward else {})
    (folder,) = Path("tensorboard_logs").iterdir()
    events = EventAccumulator(str(folder)).Reload()
    assert len(events.Scalars("eval/score")) == 2
    assert events.Scalars("reward/repetition") and events.Scalars("train/loss")
    assert (folder / "agent.zip").exists()


@pytest.mark.parametrize(
    ("script", "package", "tag"),
    [
        (train_gem, "gem", "reward/turn_env"),
        (train_textarena, "textarena", "reward/turn_env"),
        (train_reasoning_gym, "reasoning_gym", "reward/scorer"),
        (train_with_simulated_user, "transformers", "reward/short_sentences"),
    ],
)
def test_a_script_trains_on_anothers_environment(script, package, tag, tmp_path, monkeypatch):
    pytest.importorskip(package)
    monkeypatch.setattr(script, "GRPO", functools.partial(GRPO, n_episodes=8, eval_every=0))
    tokenizer = tiny.word_tokenizer(chat_template=tiny.CHAT_TEMPLATE)
    model = tiny.save_language_model(tmp_path / "model", "llama", tokenizer)
    script.main(model=model, steps=1, **{"user": model} if package == "transformers" else {})
    (folder,) = Path("tensorboard_logs").iterdir()
    assert EventAccumulator(str(folder)).Reload().Scalars(tag)
    assert (folder / "model/model.safetensors").exists()


@pytest.mark.parametrize(
    ("package", "game", "move", "highest"),
    [
        ("gem", lambda: train_gem.GemGame("game:GuessTheNumber-v0-easy"), r"\boxed{{{}}}", 10),
        ("textarena", lambda: train_textarena.ArenaGame("GuessTheNumber-v0-raw"), "[{}]", 20),
    ],
)
def test_their_games_can_be_won_from_the_replies(chat_model, package, game, move, highest):
    pytest.importorskip(package)
    env = gym.make("CollabRLHF-v0", model=chat_model, turn_env=game)
    for seed in range(4):
        env.reset(seed=seed)
        low, high, ended = 1, highest, False
        while not ended:
            guess = (low + high) // 2
            ((observation, reward, ended, _, _),) = say(env, move.format(guess) + "<eos>")
            higher = "higher" in read(env, observation).rpartition("[user]")[2]
            low, high = (guess + 1, high) if higher else (low, guess - 1)
        assert reward == 1


def test_a_sweep_goes_on_where_it_stopped(task):
    optuna = pytest.importorskip("optuna")
    from collab_rlhf.experiments import sweep_with_optuna

    for _ in range(2):
        sweep_with_optuna.main(task, trials=1, minutes=1e-6)
    trials = optuna.load_study(study_name=task, storage="sqlite:///sweep.db").trials
    assert [trial.state.name for trial in trials] == ["COMPLETE"] * 2


def test_wandb_gets_the_curves_offline(task):
    pytest.importorskip("wandb")
    # It patches TensorBoard's writer for good, so it gets a process of its own.
    script = [sys.executable, "-m", "collab_rlhf.experiments.train_with_wandb"]
    own = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "PYTHONPATH": TESTS}
    own |= {f"WANDB_{kind}_DIR": str(Path.cwd()) for kind in ("CACHE", "CONFIG", "DATA")}
    subprocess.run([*script, "--steps", "1", "--task", task], env=os.environ | own, check=True)
    (log,) = Path("wandb").glob("offline-run-*/*.wandb")
    assert all(tag in log.read_bytes() for tag in (b"eval/reward", b"eval_reward/goodness"))
