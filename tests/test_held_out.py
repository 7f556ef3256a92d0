"""Whether a model got better: held-out rewards, win rates, the best checkpoint and the logs."""

import json
import math
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from collab_rlhf.agents import GRPO
from collab_rlhf.experiments.reports import verdicts, win_rates
from collab_rlhf.experiments.runs.folder import Run
from collab_rlhf.rewards import Committee, Regex

MINE = """
    import tiny
    from collab_rlhf.rewards import Verdict

    def good(prompts, responses):
        return [Verdict(r.count("good"), f"it says {r!r}") for r in responses]

    def short(prompts, responses):
        return [float(len(r) < 12) for r in responses]

    def not_bad(prompts, responses):
        return [r.count("good") - r.count("bad") for r in responses]

    def unsure(prompts, responses):
        return [None if p.startswith("the") else len(r) for p, r in zip(prompts, responses)]

    calls = []

    def fickle(prompts, responses):
        calls.append(len(prompts))
        late = sum(size == 16 for size in calls) > 2
        return [r.count("good") - 50 * late for r in responses]
"""


@pytest.fixture
def own(model, module):
    """The flags of a job of the user's own."""
    module("mine", MINE)
    Path("prompts.txt").write_text("\n".join(tiny.PROMPTS))
    job = f"--model {model} --prompts prompts.txt --eval-prompts prompts.txt --max-new-tokens 5"
    return f"{job} --n-episodes 16 --batch-size 8 --learning-rate 3e-3"


@pytest.fixture
def train(cli, own):
    def run(flags="", reward="mine:good mine:short"):
        return cli(f"train {own} --agent grpo --steps 400 --out run --reward {reward} {flags}")

    return run


def test_an_own_job_says_everywhere_that_its_reward_rose(cli, train):
    said = train()
    first, *_, last = Run.open("run").evaluations()
    assert last["members"]["good"] > first["members"]["good"] + 2
    assert last["reward"] == pytest.approx(sum(last["members"].values()))
    assert f"held out: reward {first['reward']:.3g}" in cli.notes
    assert "the model got better" in said and "Rose: the reward from" in said
    assert "Fell: short from" in said and said.endswith("collab-rlhf export run my-model\n")
    events = EventAccumulator("run").Reload()
    assert events.Scalars("eval/reward")[0].value == pytest.approx(first["reward"])
    assert events.Scalars("eval_reward/good")[-1].value == pytest.approx(last["members"]["good"])

    figures = json.loads(cli("evaluate run --json"))
    assert figures["members"] == pytest.approx(last["members"], abs=0.3)
    assert "None" not in cli("evaluate run")
    assert f"{last['members']['good']:.3f}" in cli("report run")
    assert Path("run/comparison.png").exists()


def test_an_agent_evaluates_as_the_command_does(cli, make_agent, make_env, model):
    Path("prompts.txt").write_text("\n".join(tiny.PROMPTS))
    agent = make_agent(make_env(prompts="prompts.txt", eval_prompts="prompts.txt"))
    flags = "--json --prompts prompts.txt --max-new-tokens 6 --reward tiny:goodness --model"
    theirs, ours = json.loads(cli("evaluate", model, *flags.split(), model)), agent.evaluate()
    assert ours.pop("members") == pytest.approx(theirs.pop("members"))
    assert ours == pytest.approx(theirs, abs=1e-5)


def test_evaluation_leaves_a_rewards_state_alone(make_agent, make_env):
    env = make_env(reward=Committee([tiny.goodness, Regex("good good")]))
    agent, reward = make_agent(env).learn(1), env.get_wrapper_attr("scorer")
    before = reward.state()
    assert agent.learn(1).evaluate()["reward"] is not None
    assert reward.state()["joined"] == before["joined"]


def test_greedy_evaluation_is_transformers_greedy_search(make_agent, make_env, model):
    seen = []
    env = make_env(eval_prompts=["the film"], reward=lambda p, r: [seen.append(t) or 0 for t in r])
    assert make_agent(env).evaluate(greedy=True)["episodes"] == 1
    tokenizer, plain = (
        hf.AutoTokenizer.from_pretrained(model),
        hf.AutoModelForCausalLM.from_pretrained(model),
    )
    ids = plain.generate(
        **tokenizer("the film", return_tensors="pt"), max_new_tokens=6, do_sample=False
    )
    assert [text.split() for text in seen] == [
        tokenizer.decode(ids[0, 2:], skip_special_tokens=True).split()
    ]


def test_pass_at_k_is_the_chance_that_one_of_k_passes(make_agent, make_env):
    env = make_env(
        eval_prompts=["the film"], reward=[Regex("good"), lambda p, r: list(map(len, r))]
    )
    figures = make_agent(env).evaluate(episodes=40, pass_at=3)
    failures = round(40 * (1 - figures["members"]["regex"]))
    assert 3 < failures < 40
    assert figures["pass@3"] == {
        "regex": pytest.approx(1 - math.comb(failures, 3) / math.comb(40, 3))
    }


def test_a_win_rate_against_the_base_model_a_run_and_an_export(cli, train):
    train()
    figures = json.loads(cli("evaluate run --json --against base --judge mine:not_bad"))
    low, high = figures["win_rate_interval"]
    assert 0.8 < low < figures["win_rate"] <= high and figures["trained_against"] == []
    assert figures["wins"] + figures["ties"] + figures["losses"] == figures["episodes"]
    assert figures["score"] > figures["opponent_score"] and figures["length"] > 15
    assert "It beats the untrained model" in cli.notes and "trained against" not in cli.notes

    assert "trained against this judge (good)" in cli(
        "evaluate run --against base --judge mine:good"
    )
    assert "trained against this judge (good, short)" in cli("evaluate run --against base")
    cli("export run exported")
    for same in ("run", "exported"):
        figures = json.loads(cli("evaluate run --json --judge mine:not_bad --against", same))
        assert (figures["win_rate"], figures["ties"]) == (0.5, figures["episodes"])
    figures = json.loads(cli("evaluate run --json --against base --judge mine:unsure --greedy"))
    assert figures["unjudged"] == sum(prompt.startswith("the") for prompt in tiny.PROMPTS)
    assert "Give --judge" in cli("evaluate exported --prompts prompts.txt --against base", status=1)


def test_a_run_is_evaluated_without_its_reward(cli, train, module):
    train("--steps 1")
    module("mine", MINE + "\n    edited = True\n")
    assert json.loads(cli("evaluate run --json"))["reward"] is None
    assert "mine.py changed" in cli.notes


@given(st.integers(1, 200), st.floats(0, 1))
def test_with_one_pair_a_prompt_the_interval_is_wilsons(count, share):
    wins = round(count * share)
    rate, interval = win_rates.rate_and_interval((np.arange(count) < wins) * 1.0, np.arange(count))
    expected = stats.binomtest(wins, count).proportion_ci(method="wilson")
    assert (rate, *interval) == pytest.approx((wins / count, *expected))


def test_pairs_that_share_a_prompts_outcome_count_as_one():
    outcomes, prompts = np.array([1.0, 1, 1, 0] * 5), np.arange(20)
    once = win_rates.rate_and_interval(outcomes, prompts)
    again = win_rates.rate_and_interval(outcomes.repeat(8), prompts.repeat(8))
    assert again[1] == pytest.approx(once[1])


def test_a_lead_that_is_only_length_is_gone_at_equal_length():
    random = np.random.default_rng(0)
    gaps = random.normal(40, 40, 2000)
    by_length = (gaps + random.normal(0, 30, 2000) > 0) * 1.0
    on_merit = (random.random(2000) < 0.8) * 1.0
    assert by_length.mean() > 0.75
    assert win_rates.at_equal_length(by_length, gaps) == pytest.approx(0.5, abs=0.06)
    assert win_rates.at_equal_length(on_merit, gaps) == pytest.approx(0.8, abs=0.04)
    assert win_rates.at_equal_length(on_merit, gaps + 1000) is None


def test_the_best_checkpoint_is_kept_and_exported(cli, train):
    said = train("--eval-every 1", "mine:fickle")
    run = Run.open("run")
    best = max(run.evaluations(), key=lambda row: row["reward"])
    assert 0 < run.record["best"]["step"] == best["step"] < run.last_step
    assert "got worse" in said and said.endswith("--checkpoint best\n")
    for name, path in (("best", run.best), ("last", run.checkpoint)):
        cli(f"export run {name} --checkpoint {name}")
        block = hf.AutoModelForCausalLM.from_pretrained(name).transformer.h[0]
        saved = safetensors.torch.load_file(path)["policy/blocks.0.mlp.c_fc.weight"]
        assert torch.equal(block.mlp.c_fc.weight, saved)
    assert (
        Path("best/model.safetensors").read_bytes() != Path("last/model.safetensors").read_bytes()
    )


def test_compare_scores_any_job_by_a_judge_and_test_prompts_choose_no_checkpoint(cli, own):
    said = cli(
        f"compare {own} --steps 700 --rewards mine:good mine:short --judge mine:not_bad --out both"
    )
    good, short = (Run.open(f"both/ppo-{name}-seed0") for name in ("good", "short"))
    assert good.evaluations()[-1]["score"] > short.evaluations()[-1]["score"] + 0.3
    assert "comparison.png" in said
    assert "has no best checkpoint" in cli(f"export {good.folder} out --checkpoint best", status=1)
    again = json.loads(cli(f"evaluate {good.folder} --json"))["score"]
    assert again == pytest.approx(good.evaluations()[-1]["score"], abs=0.2)


def logged(folder="run"):
    file = f"{folder}/rollouts.jsonl"
    return datasets.load_dataset(
        "json", data_files=file, split="train", cache_dir=f"{folder}-cache"
    )


def test_every_rollout_is_logged_once_with_its_judges_reasons(cli, train):
    train("--steps 150")
    with Path("run/rollouts.jsonl").open("a") as log:  # as a killed run leaves it
        log.write(json.dumps({"rollout": 9, "step": 10**6}) + '\n{"rollout": 1')
    cli("train --resume run --steps 300")
    rows = logged()
    assert list(rows["rollout"]) == sorted(list(range(1, len(rows) // 16 + 1)) * 16)
    assert sum(rows["tokens"]) == rows[-1]["step"] == Run.open("run").evaluations()[-1]["step"]
    for row in rows:
        assert row["scores"]["good"] == row["response"].count("good")
        assert row["reasons"]["good"] == f"it says {row['response']!r}"
        assert row["reward"] == sum(row["scores"].values())


def test_a_full_log_is_thinned_over_the_whole_run(train):
    train("--steps 1000 --rollout-log-mb 0.02 --eval-every 0")
    kept, stride = sorted(set(logged()["rollout"])), Run.open("run").record["rollout_stride"]
    assert Path("run/rollouts.jsonl").stat().st_size <= 20_000
    assert stride > 1 and kept == list(range(stride, kept[-1] + 1, stride)) and kept[-1] >= 10


@pytest.mark.parametrize("agent", ["grpo", "sb3-a2c"])
def test_minutes_bound_a_run_that_then_counts_as_finished(cli, own, agent):
    job = own.partition(" --n-episodes")[0]
    cli(f"train {job} --reward mine:good --agent {agent} --minutes 1e-6 --out run")
    run = Run.open("run")
    assert run.finished and run.last_step <= 400 and len(logged()) >= 64
    cli("train --resume run")
    assert "has finished" in cli.notes
    cli("train --resume run --minutes 1e-6")
    assert Run.open("run").finished and Run.open("run").last_step > run.last_step
    assert "--minutes must be above 0" in cli("train --minutes 0", status=1)


def test_a_run_with_no_length_takes_so_many_episodes(cli, own, monkeypatch):
    monkeypatch.setattr("collab_rlhf.experiments.runs.training.EPISODES", 48)
    cli(f"train {own} --reward mine:good --out run")
    assert len(logged()) == 48 and Run.open("run").finished


def test_a_stored_config_gives_the_same_run_whatever_the_defaults_become(cli, train, monkeypatch):
    train("--steps 100 --seed 3")
    shutil.copy("run/run.json", "config.json")
    monkeypatch.setattr("collab_rlhf.agents.recipe.MIN_BLOCKS", 1)
    monkeypatch.setattr("collab_rlhf.agents.recipe.LEARNT", {"kl_coef": 1.0})
    cli("train --config config.json --out again")
    assert Run.open("again").evaluations() == Run.open("run").evaluations()
    cli("train --config run --seed 0 --lora-rank 2 --steps 1 --out other")
    other = Run.open("other")
    assert (other.settings.seed, other.record["policy"]["lora_rank"]) == (0, 2)
    assert other.record["agent"] == Run.open("run").record["agent"]
    cli("train --config run --agent ppo --steps 1 --out ppo")
    assert "is not the record of a run" in cli("train --config run/evaluations.json", status=1)


@pytest.mark.parametrize(
    ("interval", "lead", "words"),
    [
        ([0.6, 0.7], [0.01, 0.1], "This reward beats"),
        ([0.6, 0.7], [-0.01, 0.1], "does not clearly beat"),
        ([0.6, 0.7], [-0.1, -0.01], "is worse than"),
        ([0.45, 0.7], [0.01, 0.1], "not clearly better than chance"),
        (None, None, "not clearly better than chance"),
    ],
)
def test_a_fit_is_held_against_the_longer_answer(interval, lead, words):
    figures = {"accuracy": 0.65, "longer_answer_accuracy": 0.6, "interval": interval}
    assert words in verdicts.of_fit(figures | {"lead_over_longer_answer_interval": lead})


@pytest.mark.parametrize(("kind", "lora"), [("SFT", False), ("SFT", True), ("DPO", True)])
def test_what_trl_trained_is_a_start_and_an_opponent(cli, own, model, kind, lora):
    import peft
    import trl

    good, bad = " good good good", " bad bad bad"
    row = {"completion": good} if kind == "SFT" else {"chosen": good, "rejected": bad}
    config = getattr(trl, f"{kind}Config")(
        "trl",
        max_steps=12,
        learning_rate=0.02,
        use_cpu=True,
        bf16=False,
        report_to="none",
        gradient_checkpointing=False,
    )
    trainer = getattr(trl, f"{kind}Trainer")(
        model,
        args=config,
        train_dataset=datasets.Dataset.from_list([{"prompt": p} | row for p in tiny.PROMPTS]),
        peft_config=peft.LoraConfig(target_modules="all-linear") if lora else None,
    )
    trainer.train()
    trainer.save_model("tuned")
    cli(f"train {own} --model tuned --reward mine:good --steps 1 --learning-rate 0 --out run")
    against = "evaluate run --json --judge mine:not_bad --against"
    assert json.loads(cli(against, "tuned"))["win_rate"] == pytest.approx(0.5, abs=0.01)
    assert json.loads(cli(against, model))["win_rate_interval"][0] > 0.5


def test_a_progress_bar_shows_held_out_figures(make_agent, capsys):
    agent = make_agent(algorithm=GRPO).learn(100, progress_bar=True)
    shown = capsys.readouterr().err
    assert "100%" in shown and shown.count("held out:") == 2
    assert f"Step {agent.num_timesteps}" in shown
