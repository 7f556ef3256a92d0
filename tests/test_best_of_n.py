import json
import math
from pathlib import Path

import gymnasium as gym
import pytest
import tiny

from collab_rlhf.agents import BestOfN


def test_the_best_paid_response_is_kept(make_env):
    def goods(env, n):
        agent = BestOfN("LMPolicy", env, group_size=n, seed=0, device="cpu")
        return sum(tiny.goodness(None, agent.best(tiny.PROMPTS))) / len(tiny.PROMPTS)

    turned = gym.wrappers.TransformReward(make_env(), lambda reward: -reward)
    assert goods(turned, 16) == 0 < goods(make_env(), 1) < goods(make_env(), 16) - 0.5


def test_it_is_a_level_line_beside_the_agents(cli, task, model):
    cli("compare --steps 64 --rewards single --agents best-of-n ppo --out c --task", task)
    assert "| BEST-OF-N-RLHF | 1 | 64 |" in Path("c/report.md").read_text()
    chosen = json.loads(cli("evaluate c/best-of-n-single-seed0 --json"))
    plain = json.loads(cli("evaluate --json", model, "--task", task))
    assert chosen["score"] == pytest.approx(1 - (1 - plain["score"]) ** 4, abs=0.15)
    assert chosen["kl"] == pytest.approx(math.log(4) - 3 / 4)
    assert "no weights" in cli("export c/best-of-n-single-seed0 out", status=1)
