from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from collab_rlhf.experiments import train_own_reward, train_ppo, train_stock_sb3


@pytest.mark.parametrize("script", [train_ppo, train_stock_sb3, train_own_reward])
def test_a_script_trains_logs_and_saves(script, task, model):
    script.main(1, task, **{"judge": model} if script is train_own_reward else {})
    (folder,) = Path("tensorboard_logs").iterdir()
    events = EventAccumulator(str(folder)).Reload()
    assert len(events.Scalars("eval/score")) == 2
    assert events.Scalars("reward/repetition") and events.Scalars("train/loss")
    assert (folder / "agent.zip").exists()
