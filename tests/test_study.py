import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tiny
from test_committee import rows, scores

from collab_rlhf.experiments.reports import summaries
from collab_rlhf.experiments.runs.folder import Run, find_runs
from collab_rlhf.experiments.runs.options import RunSettings
from collab_rlhf.experiments.studies import arms, committee, flaws
from collab_rlhf.rewards import Function, Sample


def test_the_study_runs_resumes_and_reports(cli, task):
    line = f"study out --parts main --steps 256 --task {task} --seeds"
    cli(line, 1)
    kept, lost = (Path(f"out/task-long/ppo-{name}-seed0") for name in ("committee", "single"))
    first = (kept / "checkpoint.safetensors").stat().st_mtime_ns
    (lost / "evaluations.json").unlink()
    (lost / "checkpoint.safetensors").unlink()
    cli(line, 2)
    assert (kept / "checkpoint.safetensors").stat().st_mtime_ns == first
    runs = find_runs(kept.parent)
    ends = {(r.settings.reward, r.settings.seed): r.evaluations()[-1]["score"] for r in runs}
    lead = np.mean([ends["committee", seed] - ends["single", seed] for seed in (0, 1)])
    assert (
        f"| task-long | committee | single | 2 | {lead:+.3f} (" in Path("out/study.md").read_text()
    )
    assert f"| PPO-Collaborative | PPO-RLHF | 2 | {lead:+.3f} (" in (
        cli("report", kept.parent) and (kept.parent / "report.md").read_text()
    )
    assert "name a new folder" in cli(line.replace("256", "128"), 1, status=1)

    cli(f"train --task {task} --steps 256 --eval-every 0 --out unbroken")
    a, b = (safetensors.torch.load_file(f"{f}/checkpoint.safetensors") for f in (kept, "unbroken"))
    assert all(a[name].equal(b[name]) for name in a)


def test_every_arm_trains_with_the_same_settings(cli, task, monkeypatch):
    monkeypatch.setattr(committee, "OTHER_TASKS", [])
    cli(f"study out --parts joins flaws senior --steps 384 --seeds 1 --task {task}")
    runs = find_runs(Path("out"))
    assert {run.settings.reward for run in runs} == {"committee", *arms.VARIANTS}
    assert len({json.dumps([run.record["agent"], run.record["policy"]]) for run in runs}) == 1
    assert "| senior-disputed | senior-random | 1 |" in Path("out/study.md").read_text()


def test_gdpo_normalises_each_member_and_then_the_sum():
    base, now = np.random.default_rng(0).normal(
        [[[0]], [[9]]], [[[1], [1]], [[0.01], [5]]], (2, 2, 64)
    )
    reward = arms.GDPO([tiny.column("a"), tiny.column("b")], "mean")
    reward.calibrate(rows(a=base[0], b=base[1]))
    total = sum((own - own.mean()) / own.std() for own in now)
    assert scores(reward, rows(a=now[0], b=now[1])) == pytest.approx(total / total.std())


@pytest.mark.parametrize(("flaw", "words"), [("strong-words", 1), ("echo", 2), ("chant", 1)])
def test_a_flaw_pays_for_its_words(flaw, words):
    judge = flaws.Flawed(Function(tiny.goodness), flaw)
    (verdict,) = judge.judge([Sample("The film", " the film is good and the film was bad")])
    assert verdict.score == 1 + words * flaws.FLAWS[flaw][1] == sum(v for _, v in verdict.spans)


def test_naming_the_default_task_or_retuning_another_reward_makes_no_new_arm(tmp_path):
    def run(seed, task, single, committee):
        resolved = {
            "agent": {"cuda_graphs": seed > 0},
            "policy": {},
            "text": {"rules": 2},
            "job": {"rewards": {"single": single, "committee": committee}},
        }
        return Run.create(tmp_path / str(seed), RunSettings(task=task, seed=seed), resolved)

    runs = [run(0, None, "a", "a"), run(1, "reviews", "b", "a"), run(2, None, "a", "b")]
    assert [arm.runs for arm in summaries.arms_of(runs)] == [runs[:2], runs[2:]]


@pytest.mark.parametrize(
    ("flags", "arms"),
    [
        ({"set": ["cuda_graphs=false"]}, 1),
        ({"micro_batch_size": 2}, 1),
        ({"kl_coef": 0.03}, 1),
        ({"kl_coef": 0.04}, 2),
        ({"set": ["kl_target=16"]}, 1),
        ({"set": ["ent_coef=0.1"]}, 2),
    ],
)
def test_a_flag_makes_a_new_arm_only_if_it_changes_the_result(tmp_path, flags, arms):
    def run(seed, **own):
        agent = {"kl_coef": own.get("kl_coef", 0.03), "kl_target": 16.0, "cuda_graphs": True}
        resolved = {"agent": agent, "policy": {}, "text": {"rules": 2}, "job": {}}
        return Run.create(tmp_path / str(seed), RunSettings(seed=seed, **own), resolved)

    assert len(summaries.arms_of([run(0), run(1, **flags)])) == arms


def test_area_and_intervals_by_hand():
    assert summaries.area({0: 0.0, 10: 1.0, 40: 1.0}) == pytest.approx(35 / 40)
    assert summaries.estimate([0.2]).shown() == "0.200"
    assert summaries.estimate([0.1, 0.2, 0.6]).shown() == "0.300 (-0.357 to 0.957)"
