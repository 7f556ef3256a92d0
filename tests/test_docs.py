"""Every code block of the README and the tutorial runs, on tiny models and for few steps."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import tiny
from test_preferences import worded_pairs

from collab_rlhf.envs import tasks
from collab_rlhf.experiments.cli import main
from collab_rlhf.rewards.preferences import fitting

ROOT = Path(__file__).parents[1]


def run_blocks(page, smaller):
    text, names = (ROOT / page).read_text(), {}
    for large, small in smaller.items():
        assert large in text
        text = text.replace(large, small)
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "json":
            assert "prompt" in json.loads(code)
        elif language == "python":
            exec(code, names)
        else:
            assert language == "bash"
            run_commands(code)


def run_commands(code):
    """Ours run in this process, which has the tiny defaults. The rest go to a shell."""
    parts = re.split(
        r"^(?:collab-rlhf|\./run) (.*)\n", code.replace("\\\n", ""), flags=re.MULTILINE
    )
    for shell, ours in zip(parts[::2], [*parts[1::2], ""], strict=True):
        subprocess.run(["bash", "-euc", shell], check=True)
        if (arguments := shlex.split(ours, comments=True)) not in ([], ["test"]):  # that is this
            assert main(arguments) == 0


@pytest.fixture
def tiny_reviews(task, tmp_path, monkeypatch):
    Path(task).rename(tmp_path / "reviews.toml")
    monkeypatch.setattr(tasks, "DATA", tmp_path)


@pytest.mark.usefixtures("tiny_reviews")
def test_the_readme(chat_model):
    smaller = {
        "minutes=5": "minutes=1e-6",
        "25_000": "64",
        "HuggingFaceTB/SmolLM2-135M-Instruct": chat_model,
    }
    run_blocks("README.md", smaller | {"./run compare ": "./run compare --steps 64 "})
    assert Path("guesser/model.safetensors").exists()
    assert Path("tensorboard_logs/compare_1/comparison.png").exists()
    assert Path("my-model/model.safetensors").exists()
    assert list(Path("tensorboard_logs/GRPO_1").glob("events*"))


@pytest.mark.usefixtures("tiny_reviews")
def test_the_tutorial(tmp_path, chat_model, classifier, monkeypatch, capsys):
    tokenizer = tiny.word_tokenizer(chat_template=tiny.CHAT_TEMPLATE)
    model = tiny.save_language_model(tmp_path / "chat", "llama", tokenizer)
    monkeypatch.setattr(fitting, "BACKBONES", [classifier])
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in worded_pairs()))
    smaller = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": model,
        "--minutes 5": "--steps 64",
        "google/flan-t5-base": chat_model,
    }
    run_blocks("docs/tutorial.md", smaller)
    assert Path("my-run/report.html").exists()
    said = capsys.readouterr().out
    assert "the longer answer" in said and "with a win rate of" in said
    assert "trained against" not in said


def test_every_link_between_pages_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if anchor:
                headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
                assert anchor in slugs, (page, name, anchor)
