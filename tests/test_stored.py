"""What earlier releases stored still opens. `stored/N` was written with run format N."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import tiny
import torch
import transformers as hf

from collab_rlhf.agents import TextPPO
from collab_rlhf.experiments.runs.folder import FORMAT_VERSION, Run

STORED = Path(__file__).parent / "stored"


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path):
    for folder in (STORED, STORED / str(request.param)):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)


@pytest.mark.usefixtures("stored")
def test_a_run_exports_evaluates_and_resumes(cli):
    cli("export run exported")
    saved = safetensors.torch.load_file("run/checkpoint.safetensors")
    block = hf.AutoModelForCausalLM.from_pretrained("exported").transformer.h[-1]
    assert torch.equal(block.mlp.c_fc.weight, saved["policy/blocks.0.mlp.c_fc.weight"])
    assert json.loads(cli("evaluate run --json"))["kl"] > 0

    cli("train --resume run --steps 200")
    now = safetensors.torch.load_file("run/checkpoint.safetensors")
    assert now["optimizer/0/step"] > saved["optimizer/0/step"] > 0
    assert Run.open("run").record["version"] == FORMAT_VERSION


def test_a_version_2_run_and_its_rewards_keep_their_behaviour(cli, tmp_path):
    """`expected.json` is what the release that stored them gave."""
    shutil.copytree(STORED / "2", tmp_path, dirs_exist_ok=True)
    shutil.copytree(STORED / "model", "chat")
    Path("chat/chat_template.jinja").write_text(tiny.CHAT_TEMPLATE)
    expected = json.loads(Path("expected.json").read_text())
    for name in ("own", "saved.toml"):
        rows = map(json.loads, cli("score rows.jsonl --json --reward", name).splitlines())
        assert [row["reward"] for row in rows] == pytest.approx(expected[name], abs=1e-5)
    for steps in (200, 300):  # the second reads what the first has migrated
        cli(f"train --resume own --steps {steps}")
    bias = safetensors.torch.load_file("own/checkpoint.safetensors")[
        "policy/blocks.0.mlp.c_proj.bias"
    ]
    assert bias[:6].tolist() == pytest.approx(expected["bias"], abs=1e-4)


def test_a_version_1_task_keeps_its_judges(make_env, task):
    text = (
        Path(task).read_text().replace('"function", function = "tiny:goodness"}]', '"repetition"}]')
    )
    for version, score in ((1, 2 / 8), (2, 1)):
        Path(task).write_text(f"version = {version}\n{text}")
        info = tiny.play(make_env(task=task, reward="single", min_new_tokens=0), "was good <eos>")[
            1
        ]
        assert info["scores"] == {"repetition": score}


@pytest.mark.parametrize("name", ["1/agent", "3/agent"])
def test_an_sb3_zip_loads_and_trains_on(make_env, tmp_path, name):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    agent = TextPPO.load(name, make_env(model="model", max_new_tokens=4), device="cpu")
    steps = agent.num_timesteps
    assert (len(agent.policy.blocks), agent.learning_rate) == (2, 2e-4) and steps >= 100
    assert agent.learn(1, reset_num_timesteps=False).num_timesteps > steps


@pytest.mark.real
def test_a_version_1_run_of_reviews_keeps_its_committee(tmp_path):
    from collab_rlhf.experiments.runs.factory import env_arguments

    record = json.loads((STORED / "1/run/run.json").read_text())
    record["settings"] |= {"model": None, "prompts": None, "reward": "committee"}
    (tmp_path / "run.json").write_text(json.dumps(record))
    run = Run.open(tmp_path)
    committee = env_arguments(run.settings, run)["task"].reward("committee")
    seats = [(member.name, member.weight, member.bar) for member in committee.members]
    assert seats == [("sentiment", 2, 1), ("fluency", 1.5, 0.7), ("repetition", 1, -1)]


def test_a_later_format_is_refused_by_name(cli, tmp_path):
    record = json.loads((STORED / "1/run/run.json").read_text()) | {"version": 99}
    (tmp_path / "run").mkdir()
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    assert "format version 99" in cli("evaluate run", status=1)


def test_a_version_4_run_reports_and_exports_its_best(cli, tmp_path):
    for folder in (STORED, STORED / "4"):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    assert "0.164" in cli("report run")
    assert Path("run/report.html").read_text().count("data-after") == 4 * 3
    cli("export run exported --checkpoint best")
    assert "step 60" in cli.notes
