"""What earlier releases stored still opens. `stored/N` was written with run format N."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers as hf

from collab_rlhf.agents import TextPPO
from collab_rlhf.experiments.runs import FORMAT_VERSION, Run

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


def test_an_sb3_zip_loads_and_trains_on(make_env, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    agent = TextPPO.load("1/agent", make_env(model="model", max_new_tokens=4), device="cpu")
    steps = agent.num_timesteps
    assert (len(agent.policy.blocks), agent.learning_rate) == (2, 2e-4) and steps >= 100
    assert agent.learn(1, reset_num_timesteps=False).num_timesteps > steps


@pytest.mark.real
def test_a_version_1_run_of_reviews_keeps_its_committee(tmp_path):
    from collab_rlhf.experiments.building import env_arguments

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
