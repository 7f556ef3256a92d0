"""Run us and the peers in turn on the same work, each in a process of its own."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import jobs
import materials
import torch
import tyro
from long_work import LongWork
from work import Work

from collab_rlhf.experiments.runs.terminal import print_figures, print_table, status
from collab_rlhf.settings import setting_names

HERE = Path(__file__).resolve().parent
PEERS = HERE.parent / ".peers"
PPO_RELEASE, TODAY = "1.12.0", "1.21.0"  # TRL dropped PPO after 1.12
CUDA = torch.cuda.is_available()
LONG_HEADER = ["Work", "Trainer", "Tokens/s", "Our lead", "Peak GB", "Shortest/median/longest"]


def peer(release: str) -> Path:
    """TRL in a folder of its own. It runs on our PyTorch and Transformers, so only it differs."""
    folder = PEERS / f"trl-{release}"
    if not folder.exists():
        install = ["install", "--quiet", "--no-deps", "--target", folder, f"trl=={release}"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return folder


def measure(script: str, *arguments: Any, trl: str | None = None) -> dict[str, Any]:
    texts = [
        json.dumps(dataclasses.asdict(a) if isinstance(a, Work | LongWork) else a)
        for a in arguments
    ]
    environment = os.environ | ({"PYTHONPATH": str(peer(trl))} if trl else {})
    command = [sys.executable, HERE / script, *texts]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{script} failed:\n{done.stderr[-3000:]}")
    status.print(f"{script}: {(last := done.stdout.splitlines()[-1])}")
    return json.loads(last)


def _long_rows(name: str, work: LongWork) -> list[list[str]]:
    """TRL runs with and without continuous batching. On a CPU it is fastest a row at a time."""
    settings = {"micro_batch": 8 if CUDA else 1}
    batching = settings | {"use_transformers_continuous_batching": True}
    figures = {"ours": measure("long_ours.py", work)} | {
        trainer: measure("long_trl.py", replace(work, peer=own), trl=TODAY)
        for trainer, own in (("TRL", settings), ("TRL, continuous batching", batching))
    }
    ours = figures["ours"]["tokens_per_second"]
    rows = []
    for trainer, own in figures.items():
        rate, lengths = own["tokens_per_second"], "/".join(map(str, own["lengths"]))
        shown = f"{rate:.0f}", f"{ours / rate:.1f}x", f"{own['peak_gb']:.1f}"
        rows.append([name, trainer, *shown, lengths])
    return rows


def long(questions: Path, /, works: tuple[str, ...] = ()) -> None:
    """GRPO with LoRA on an instruction model, against TRL. QUESTIONS is GSM8K, as JSON lines."""
    with tempfile.TemporaryDirectory() as scratch:
        every = materials.gsm8k_works(Path(scratch), questions)
        rows = [row for name in works or every for row in _long_rows(name, every[name])]
    print_table(LONG_HEADER, rows)


def sampler(questions: Path, /, work: str = "gsm8k") -> None:
    """Tokens a second of our sampler alone, and of Transformers' `generate_batch`."""
    with tempfile.TemporaryDirectory() as scratch:
        chosen = materials.gsm8k_works(Path(scratch), questions)[work]
        print_figures(measure("long_sampler.py", chosen))


def cuda(size: Literal["tiny", "124M", "1B"] = "1B", groups: int = 32, tokens: int = 1024) -> None:
    """The CUDA tests, then `long` and `sampler` on random weights. No model is downloaded."""
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # or the peers would download some
    tests = [sys.executable, "-m", "pytest", "-q", "tests/test_cuda.py", "-m", "not real", "-n4"]
    failed = subprocess.run(tests, cwd=HERE.parent, check=False).returncode
    with tempfile.TemporaryDirectory() as scratch:
        work = materials.random_long_work(Path(scratch), size, groups, tokens)
        print_table(LONG_HEADER, _long_rows(size, replace(work, warm_up_tokens=tokens // 8)))
        print_figures(measure("long_sampler.py", work))
    sys.exit(failed)


def suite(trials: Path, /, log: Path = HERE.parent / "study/defaults.jsonl") -> None:
    """Run each of TRIALS, JSON lines of `jobs.Trial`, that LOG lacks; then show LOG by job."""

    def read(path: Path) -> list[dict[str, Any]]:
        return list(map(json.loads, path.read_bytes().splitlines())) if path.exists() else []

    def trial_of(row: dict[str, Any]) -> jobs.Trial:
        return jobs.Trial(**{key: row[key] for key in setting_names(jobs.Trial) if key in row})

    with tempfile.TemporaryDirectory() as scratch:
        for trial in map(trial_of, read(trials)):
            if trial not in map(trial_of, read(log)):
                script, peer = (
                    ("trial_trl.py", TODAY) if trial.agent == "trl" else ("trial.py", None)
                )
                result = measure(script, dataclasses.asdict(trial), scratch, trl=peer)
                with log.open("a", encoding="utf-8") as file:
                    print(json.dumps(result), file=file)
    rows = [
        [r["job"], r["agent"], r["settings"] or "defaults", r["split"], *r["curve"][-1]]
        for r in sorted(read(log), key=lambda row: row["job"])
    ]
    print_table(["Job", "Agent", "Settings", "Split", "Seconds", "Steps", "Result"], rows)


def training(random_weights: Literal["tiny", "124M", "1B"] | None = None) -> None:
    """Tokens a second against TRL. With random weights, no model is downloaded."""
    with tempfile.TemporaryDirectory() as scratch:
        if random_weights:
            equal, reward = materials.random_work(Path(scratch), random_weights), {}
        else:
            equal, reward = materials.pretrained_work(Path(scratch)), {"reward": "single"}
        top = replace(equal, top_blocks=2)
        whole = {"softmax_samples": 0}
        ours = {
            "TextPPO, top 2 blocks": (top, reward | {"count_operations": True}),
            "TextPPO, equal work": (equal, whole | {"count_operations": True}),
            "GRPO, equal work": (equal, whole | {"agent": "GRPO"}),
        }
        if CUDA:
            ours["TextPPO, equal work, no graphs"] = (equal, whole | {"cuda_graphs": False})
        quick, slow = ({"rollouts": 12 if CUDA else count} for count in (5, 3))
        figures = {n: measure("ours.py", replace(w, **quick), o) for n, (w, o) in ours.items()}
        # On a CPU, PPO is fastest with eager attention, and GRPO with SDPA.
        for_ppo = slow | {"attention": "sdpa" if CUDA else "eager"}
        peers = {
            "TRL PPO": measure("trl_ppo.py", replace(equal, **for_ppo), trl=PPO_RELEASE),
            "TRL PPO, LoRA": measure("trl_ppo.py", replace(top, **for_ppo), trl=PPO_RELEASE),
            "TRL GRPO": measure("trl_grpo.py", replace(equal, **slow), trl=TODAY),
        }
    rows = [
        [name, f"{own['tokens_per_second']:.0f}", f"{own['peak_gb']:.1f}"]
        + [
            f"{own['tokens_per_second'] / peer['tokens_per_second']:.1f}x"
            for peer in peers.values()
        ]
        for name, own in (figures | peers).items()
    ]
    print_table(["Trainer", "Tokens/s", "Peak GB", *(f"vs {name}" for name in peers)], rows)


def shapes() -> None:
    """Our trainer on other models, and at ten times the batch and the length."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, model = Path(scratch), materials.DISTILGPT2
        usual = Work(model, "single", materials.review_prompts(folder, model, 12))
        usual = replace(usual, top_blocks=2, rollouts=2)
        small = replace(usual, responses=16)
        long_prompts = materials.review_prompts(folder, model, 256, 64)
        ragged = replace(usual, model=materials.sentence_model(folder), new_tokens=96, rollouts=3)
        cases = {
            "16 responses of 24 tokens": (replace(small, rollouts=5), {}),
            "160 responses": (replace(small, responses=160), {}),
            "16 responses of 240 tokens": (replace(small, new_tokens=240), {}),
            "16 prompts of 256 tokens": (
                replace(small, prompts=long_prompts, prompt_tokens=256),
                {},
            ),
            "64 prompts of 12 or 256 tokens": (
                replace(
                    usual,
                    prompts=materials.mixed(folder, usual.prompts, long_prompts),
                    prompt_tokens=256,
                ),
                {},
            ),
            "responses of 1 to 96 tokens": (
                ragged,
                {"fixed_length": False, "reward": materials.SENTIMENT},
            ),
            "gpt2": (replace(usual, model="openai-community/gpt2"), {}),
            "SmolLM2-135M": (replace(usual, model=materials.SMOL), {}),
        }
        figures = {name: measure("ours.py", *case) for name, case in cases.items()}
    rows = [[n, f"{f['tokens_per_second']:.0f}", f"{f['peak_gb']:.1f}"] for n, f in figures.items()]
    print_table(["Work", "Tokens/s", "Peak GB"], rows)


def commands(reviews: Path, /) -> None:
    """Start-up, `evaluate` and `score`, each against a peer. REVIEWS has a `text` in each line."""
    figures = measure("commands.py", str(reviews.resolve()), trl=TODAY)
    print_figures({name: json.dumps(own) for name, own in figures.items()})


def interfaces() -> None:
    """env.step, stock SB3, evaluation, and a committee against pipelines."""
    print_figures(measure("interfaces.py"))


def turns() -> None:
    """Seconds for ten turns against one of as many tokens, and for 64 tool calls of a second."""
    print_figures(measure("turns.py"))


def _race(script: str, ours: Any, theirs: Any) -> None:
    figures = {"ours": measure(script, ours), "TRL": measure(script, theirs, trl=TODAY)}
    ratio = figures["TRL"]["seconds"] / figures["ours"]["seconds"]
    print_figures({name: json.dumps(own) for name, own in figures.items()} | {"ratio": ratio})


def target(max_steps: int = 70_000) -> None:
    """Training time to a score of 0.5 under the committee, against TRL's GRPO."""
    _race("to_target.py", *({"trl": trl, "max_steps": max_steps} for trl in (False, True)))


def reward_model(pairs: Path, /) -> None:
    """`fit-reward --kind single` against TRL's RewardTrainer, on the same pairs."""
    _race("reward_model.py", *({"trl": trl, "pairs": str(pairs)} for trl in (False, True)))


if __name__ == "__main__":
    suites = (
        suite,
        long,
        sampler,
        cuda,
        training,
        shapes,
        commands,
        interfaces,
        turns,
        target,
        reward_model,
    )
    tyro.extras.subcommand_cli_from_dict({s.__name__.replace("_", "-"): s for s in suites})
