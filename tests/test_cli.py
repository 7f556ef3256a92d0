import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers as hf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_preferences import worded_pairs
from tiny import write_rows

from collab_rlhf.experiments.runs.folder import Run
from collab_rlhf.experiments.runs.policies import load_policy


@pytest.fixture
def run(cli, task):
    cli("train --steps 640 --out run --task", task)
    return Run.open("run")


def test_compare_leaves_runs_figures_and_a_table(cli, task):
    printed = cli("compare --steps 640 --eval-every 320 --seeds 0 1 --task", task)
    folder = Path("tensorboard_logs/compare_1")
    assert len(list(folder.glob("*/events.out.tfevents.*"))) == 4
    assert all(
        (folder / name).read_bytes().startswith(b"\x89PNG")
        for name in ("comparison.png", "overlay.png")
    )
    assert "Before" in printed
    run = Run.open(folder / "ppo-single-seed1")
    first, _, last = run.evaluations()
    assert (last["step"], run.settings.seed, run.record["agent"]["n_episodes"]) == (640, 1, 16)
    assert last["score"] > first["score"] + 0.3
    assert torch.__version__.startswith(run.record["versions"]["torch"])

    cli(
        "compare --steps 64 --task", task
    )  # a second one overwrites nothing, and is not averaged in
    cli("report tensorboard_logs")
    arms = Path("tensorboard_logs/report.md").read_text().split("\n\n")[0].splitlines()[2:]
    assert sorted(line.split(" | ")[1:3] for line in arms) == [["1", "64"]] * 2 + [["2", "640"]] * 2


def test_compare_takes_any_agent(cli, task):
    agents = "grpo sb3-a2c stable_baselines3:PPO"
    cli(f"compare --steps 1 --rewards single --agents {agents} --out c --task", task)
    report = Path("c/report.md").read_text()
    assert all(f"| {name}-RLHF | 1 |" in report for name in ("GRPO", "SB3-A2C", "PPO"))


def test_evaluate_generate_and_export_agree(cli, run, task, model):
    trained = json.loads(cli("evaluate run --json"))
    base = json.loads(cli("evaluate --json", model, "--task", task))
    assert (base["kl"], trained["episodes"]) == (0, 6 * 43)
    assert trained["score"] > base["score"] + 0.3
    assert "good" in cli("generate run", "the [red]film", "--samples", 4, "--seed", 0)

    cli("export run exported")
    exported = json.loads(cli("evaluate exported --json --reward committee --task", task))
    assert exported.pop("members") == pytest.approx(trained.pop("members"), abs=1e-3)
    del exported["reward"], exported["reward_error"], trained["reward"], trained["reward_error"]
    assert exported == pytest.approx(trained, abs=1e-3)
    tokens = hf.AutoTokenizer.from_pretrained("exported")("the film", return_tensors="pt").input_ids
    theirs = hf.AutoModelForCausalLM.from_pretrained("exported")(tokens).logits[0, -1]
    backbone = load_policy(run, "cpu").snapshot()
    ours = backbone.head.logits_of(backbone.hidden(tokens, tokens[:, :1])[:, 0], torch.arange(24))[
        0
    ]
    torch.testing.assert_close(ours.log_softmax(0), theirs.log_softmax(0), atol=1e-4, rtol=0)


def test_a_resumed_run_equals_an_unbroken_one(cli, task):
    Path("senior.toml").write_text("""
        members = [{judge = "function", function = "tiny:goodness"}, {judge = "repetition"}]
        senior = {judge = "function", function = "tiny:fineness", refit_every = 16, budget = 0.9}
    """)
    flags = f"train --task {task} --reward senior.toml --kl-target 0.1 --eval-every 128"
    cli(flags, "--steps", 256, "--out", "whole")
    cli(flags, "--steps", 128, "--out", "halves")
    cli("train --resume halves --steps 256")
    whole, halves = (Run.open(name) for name in ("whole", "halves"))
    torch.testing.assert_close(
        *(safetensors.torch.load_file(r.checkpoint) for r in (whole, halves)), atol=0, rtol=0
    )
    assert whole.evaluations() == halves.evaluations()
    steps = [event.step for event in EventAccumulator("halves").Reload().Scalars("train/loss")]
    assert steps == [64, 128, 192, 256]


def test_a_failing_judge_leaves_a_checkpoint_to_resume(cli, task):
    Path("flaky.py").write_text(
        "import pathlib\ncalls = []\ndef judge(prompts, responses):\n    calls.append(1)\n"
        "    assert len(calls) < 3 or pathlib.Path('mended').exists(), 'out of order'\n"
        "    return [len(text) for text in responses]\n"
    )
    error = cli("train --steps 640 --reward flaky:judge --out run --task", task, status=1)
    assert "'judge' failed" in error and "out of order" in error
    assert Run.open("run").checkpoint.exists()
    Path("mended").touch()
    cli("train --resume run")
    assert Run.open("run").evaluations()[-1]["step"] == 640


def test_own_prompts_get_no_score(cli, task, model):
    cli("train --prompts prompts.jsonl --reward tiny:goodness --steps 1 --out run --model", model)
    figures = json.loads(cli("evaluate run --json"))
    assert figures["score"] is None and figures["kl"] > 0


def test_score_shows_each_members_part(cli, task, run):
    Path("rows.csv").write_text("Prompt;Response\nthe film; good good a\na plot; bad bad bad\n")
    good, bad = map(json.loads, cli("score rows.csv --json --task", task).splitlines())
    assert good["reward"] > 0 > bad["reward"]
    assert good["members"]["goodness"]["score"] == 2
    assert sum(part["contribution"] for part in bad["members"].values()) == pytest.approx(
        bad["reward"]
    )
    assert json.loads(cli("score rows.csv --json --reward run").splitlines()[0]) == good
    assert "repetition" in cli("score rows.csv --task", task)


@pytest.mark.parametrize("kind", ["single", "committee"])
def test_a_fitted_reward_scores_rows(cli, classifier, kind):
    write_rows("pairs.jsonl", worded_pairs()[:300])
    write_rows("test.jsonl", worded_pairs()[300:])
    write_rows(
        "rows.jsonl",
        [
            {"prompt": "a film", "response": text}
            for text in (" it is very good", " it is very bad")
        ],
    )
    flags = (
        f"--kind {kind} --out fitted --json --epochs 4 --learning-rate 3e-3 --model {classifier}"
    )
    figures = json.loads(cli(f"fit-reward --pairs pairs.jsonl --test-pairs test.jsonl {flags}"))
    assert figures["test_pairs"] == 100 and figures["accuracy"] > 0.8
    good, bad = map(json.loads, cli("score rows.jsonl --reward fitted --json").splitlines())
    assert good["reward"] > bad["reward"]


def test_disputes_go_out_to_be_labelled_and_come_back(cli, run, classifier):
    cli("disputes run --out disputes.csv --count 20")
    with Path("disputes.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert len(rows) == 20
    for row in rows:
        (goods_a, variety_a), (goods_b, variety_b) = (
            (t.count("good"), len(set(t.split()))) for t in row[1:3]
        )
        assert (goods_a - goods_b) * (variety_a - variety_b) < 0
        row[3] = "a" if goods_a > goods_b else "B"
    rows[0][3] = ""
    with Path("labelled.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([header, *rows])
    flags = f"--judges tiny:goodness --model {classifier} --out fitted --json"
    figures = json.loads(cli(f"fit-reward --pairs labelled.csv {flags}"))
    assert figures["train_pairs"] + figures["test_pairs"] == 19
    assert figures["weights"]["goodness"] > 0.5  # the labels sided with it


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--steps 0", "--steps must be 1 or more"),
        ("--agent dpo", "grpo, module:Class, ppo"),
        ("--set gae_lamda=0.9", "Did you mean 'gae_lambda'"),
        ("--device cuda:99", "CUDA devices"),
        ("--prompts gone.csv", "no file gone.csv"),
        ("--model ./gone/model", "Cannot load the model"),
        ("--out .", "never overwritten"),
    ],
)
def test_mistakes_get_a_message_and_leave_nothing(cli, task, flags, message):
    assert message in cli(f"train {flags} --task", task, status=1)
    assert not Path("tensorboard_logs").exists()


def test_help_loads_no_torch():
    code = "import atexit, sys; from collab_rlhf.experiments.cli import main\n"
    code += "atexit.register(lambda: print('torch' in sys.modules)); main(['train', '--help'])"
    printed = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout
    assert "--max-new-tokens" in printed and printed.endswith("False\n")
