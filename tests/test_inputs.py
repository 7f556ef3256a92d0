"""A run knows its inputs by content, and what it reports is of the weights that it holds."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import tiny
import torch

from collab_rlhf import CollabError, JudgeError
from collab_rlhf.agents.checkpoint import read_checkpoint
from collab_rlhf.experiments.runs import recording
from collab_rlhf.experiments.runs.folder import Run
from collab_rlhf.rewards import Classifier, Committee

JOB = "--model base --prompts rows.jsonl --reward reward.toml --max-new-tokens 4 --n-episodes 16"
MINE = """
    from helper import WORD
    def liking(completions, **kwargs):
        return [{} * text.count(WORD) for text in completions]
"""
REWARD = """members = [
    {{ judge = "function", function = "mine:liking", weight = {} }},
    {{ judge = "classifier", model = "judge" }},
]
"""


@pytest.fixture
def project(module, model, classifier):
    shutil.copytree(model, "base")
    shutil.copytree(classifier, "judge")
    tiny.write_rows(
        "rows.jsonl", [{"prompt": text, "id": i} for i, text in enumerate(tiny.PROMPTS)]
    )
    Path("reward.toml").write_text(REWARD.format(1))
    module("helper", "WORD = 'good'")
    module("mine", MINE.format(1))


def replace_weights(folder):
    """As `cp -p` would: the size and the time of the file stay as they were."""
    found = (path := Path(folder, "model.safetensors")).stat()
    weights = {name: 1.5 * weight for name, weight in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(weights, "other", {"format": "pt"})
    path.write_bytes(Path("other").read_bytes())
    os.utime(path, ns=(found.st_atime_ns, found.st_mtime_ns))
    assert path.stat().st_size == found.st_size


EDITS = {
    "base": lambda _: replace_weights("base"),
    "judge": lambda _: replace_weights("judge"),
    "rows.jsonl": lambda _: tiny.write_rows("rows.jsonl", [{"prompt": "the", "id": 1}]),
    "reward.toml": lambda _: Path("reward.toml").write_text(REWARD.format(2)),
    "mine.py": lambda module: module("mine", MINE.format(100)),
    "helper.py": lambda module: module("helper", "WORD = 'bad'"),
}


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("name", EDITS)
def test_a_changed_input_is_refused_by_name(cli, module, name):
    cli(f"train {JOB} --steps 1 --eval-every 0 --out run")
    EDITS[name](module)
    assert f"{name} changed" in cli("train --resume run --steps 200", status=1)
    assert f"{name} changed" in cli("score rows.jsonl --response-column id --reward run", status=1)
    assert Run.open("run").settings.steps == 1
    cli("evaluate run --episodes 4", status=int(name in ("base", "rows.jsonl")))
    for line in (
        "export run out",
        "generate run the",
        "train --resume run --steps 99 --accept-changes",
    ):
        cli(line, status=int(name == "base"))


@pytest.mark.usefixtures("project")
def test_an_accepted_change_is_scaled_afresh(cli, module):
    def scale():
        return read_checkpoint(Path("run/checkpoint.safetensors"), "")[1]["rewards"][0]["seats"][
            "liking"
        ][1]

    cli(f"train {JOB} --steps 1 --eval-every 0 --out run")
    before = scale()
    Path("reward.toml").write_text("# A comment is no change.\n" + REWARD.format(1))
    cli("train --resume run --steps 100")
    EDITS["mine.py"](module)
    cli("train --resume run --steps 300 --accept-changes")
    assert scale() == pytest.approx(100 * before)
    cli("train --resume run --steps 400")


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("from_inside", [True, False])
def test_a_moved_project_opens(cli, tmp_path, tmp_path_factory, monkeypatch, from_inside):
    cli(f"train {JOB} --steps 1 --eval-every 0 --out logs/run")
    before = cli("evaluate logs/run --json --episodes 8")
    moved = tmp_path_factory.mktemp("elsewhere")
    for name in ("base", "judge", "rows.jsonl", "reward.toml", "logs"):
        shutil.move(name, moved)
    monkeypatch.chdir(moved if from_inside else tmp_path)
    assert cli("evaluate --json --episodes 8", moved / "logs/run") == before
    cli("train --steps 200 --resume", moved / "logs/run")
    cli("export", moved / "logs/run", "out")


@pytest.mark.usefixtures("project")
def test_an_updated_hub_model_is_taken_as_the_run_knew_it(cli, tmp_path, monkeypatch):
    for name, value in {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": True}.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)

    def publish(commit):
        shutil.copytree("base", f"hub/models--me--tiny/snapshots/{commit}")
        Path("hub/models--me--tiny/refs").mkdir(exist_ok=True)
        Path("hub/models--me--tiny/refs/main").write_text(commit)

    def later(line):
        hub = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, "-m", "collab_rlhf.experiments.cli", *line.split()]
        return subprocess.run(command, env=os.environ | hub, capture_output=True, text=True)

    publish("a" * 40)
    cli(f"train {JOB.replace('base', 'me/tiny')} --steps 1 --eval-every 0 --out run")
    before = cli("evaluate run --json --episodes 8")
    replace_weights("base")
    publish("b" * 40)
    assert later("evaluate run --json --episodes 8").stdout == before
    shutil.rmtree(f"hub/models--me--tiny/snapshots/{'a' * 40}")
    assert "'me/tiny' has changed" in later("export run out").stderr


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("folder", ["base", "judge"])
def test_a_calibration_is_never_stale(make_env, folder):
    def rewards():
        reward = make_env(model="base", reward=Committee([Classifier("judge")]))
        reward = reward.get_wrapper_attr("scorer")
        return torch.tensor([verdict.score for verdict in reward.judge(reward.typical())])

    before = rewards()
    replace_weights(folder)
    assert not torch.equal(after := rewards(), before)
    assert (after.mean(), after.std()) == pytest.approx((0, 1), abs=0.02)


@pytest.mark.usefixtures("project")
def test_runs_of_an_edited_reward_are_two_arms(cli):
    for weight, seed, name in ((1, 0, "a"), (1, 1, "b"), (2, 0, "c"), (2, 0, "d")):
        Path("reward.toml").write_text(REWARD.format(weight))
        cli(f"train {JOB} --steps 1 --seed {seed} --out logs/{name}")
    cli("report logs")
    rows = list(csv.DictReader(Path("logs/evaluations.csv").read_text().splitlines()))
    assert sorted({(row["arm"][-2], row["seed"]) for row in rows}) == [
        ("a", "0"),
        ("a", "1"),
        ("c", "0"),
    ]
    assert "Left out logs/d" in cli.notes


def test_a_report_never_overwrites_the_users_files(cli, task):
    cli("train --steps 1 --out run --task", task)
    for _ in range(2):
        cli("report .")
    assert not Path("report_1").exists()
    Path("report.md").write_text("my notes")
    for _ in range(2):
        assert "report_1/report.md" in cli("report .")
    assert Path("report.md").read_text() == "my notes"


@pytest.mark.parametrize(("rows", "times"), [(200, 2), (600, 1)])
def test_evaluation_takes_the_runs_column_and_each_row_equally(cli, task, rows, times):
    def write(name, count):
        tiny.write_rows(
            name, [{"prompt": "good", "ask": f"the {i}", "id": i} for i in range(count)]
        )

    write("train.jsonl", 20)
    write("held.jsonl", rows)
    score = 'score = [{judge = "function", function = "tiny:noting"}]'
    Path(task).write_text(Path(task).read_text().rpartition("score =")[0] + score)
    cli(
        "train --prompts train.jsonl --prompt-column ask --steps 1 --eval-every 0 --out run --task",
        task,
    )
    tiny.NOTED.clear()
    cli("evaluate run --prompts held.jsonl")
    assert sorted(tiny.NOTED) == sorted([f"the {i}" for i in range(rows)] * times)


def test_a_run_whose_last_checkpoint_failed_is_not_finished(cli, task, monkeypatch):
    def save(agent, path, progress, save=recording.save_checkpoint, **options):
        if agent.num_timesteps >= 192:
            raise CollabError("The disk is full.")
        save(agent, path, progress, **options)

    with monkeypatch.context() as patch:
        patch.setattr(recording, "save_checkpoint", save)
        cli(
            "train --steps 192 --eval-every 64 --checkpoint-every 64 --out run --task",
            task,
            status=1,
        )
    assert "No run has finished" in cli("report run", status=1)
    cli("export run out")
    assert "its checkpoint is of step 128" in cli.notes
    cli("train --resume run")
    assert "192" in cli("report run")


def test_a_missing_final_evaluation_is_made_on_resuming(cli, task, monkeypatch):
    def evaluate(self, episodes, evaluate=recording.MetricsCallback._evaluate):
        if self.model.num_timesteps:
            raise JudgeError("The score's judge failed.")
        evaluate(self, episodes)

    with monkeypatch.context() as patch:
        patch.setattr(recording.MetricsCallback, "_evaluate", evaluate)
        cli("train --steps 64 --out run --task", task, status=1)
    assert not Run.open("run").finished
    cli("train --resume run")
    assert [row["step"] for row in Run.open("run").evaluations()] == [0, 64]


@pytest.mark.parametrize("out", ["disputes.csv", "disputes.jsonl"])
def test_disputes_keep_the_prompts_other_columns(cli, model, classifier, out):
    columns = {"answers": ["good", "=fine"], "chosen": "a", "rejected": "b"}
    tiny.write_rows("rows.jsonl", [{"question": text} | columns for text in tiny.PROMPTS])
    Path("reward.toml").write_text(
        'members = [{judge = "reference"}, {judge = "length"}, {judge = "regex", pattern = "a"}]'
    )
    cli(f"train {JOB.replace('base', model)} --steps 1 --eval-every 0 --out run")
    cli(f"disputes run --count 30 --out {out}")
    lines = Path(out).read_text("utf-8-sig").splitlines()
    rows = list(csv.DictReader(lines) if out.endswith("csv") else map(json.loads, lines))
    for row in rows:
        row["preferred"] = "a" if {"good", "fine"} & set(row["response_a"].split()) else "b"
    tiny.write_rows("labelled.jsonl", rows)
    flags = f"--judges reward.toml --model {classifier} --out fitted --json"
    weights = json.loads(cli(f"fit-reward --pairs labelled.jsonl {flags}"))["weights"]
    assert max(weights, key=weights.get) == "reference"


def test_a_run_keeps_its_job_whatever_the_defaults_become(cli, model, monkeypatch):
    cli("train --turn-env tiny:Echo --steps 1 --eval-every 0 --out run --model", model)
    before = cli("evaluate run --json --episodes 8")
    monkeypatch.setattr("collab_rlhf.envs.factory.CONTINUATION_TOKENS", 1)
    assert cli("evaluate run --json --episodes 8") == before
