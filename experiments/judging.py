"""Judging text outside training: scoring a file's rows, and exporting disputes to label."""

import csv
import dataclasses
import io
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from collab_rlhf import ENV_ID, files
from collab_rlhf.agents.checkpoint import read_checkpoint
from collab_rlhf.agents.replay import reward_wrapper
from collab_rlhf.envs import make_env
from collab_rlhf.envs.tasks import REWARD_NAMES
from collab_rlhf.errors import InputError
from collab_rlhf.experiments.building import env_arguments
from collab_rlhf.experiments.runs import Run, is_run
from collab_rlhf.experiments.terminal import status
from collab_rlhf.experiments.trained import load_policy
from collab_rlhf.progress import tracked
from collab_rlhf.rewards import Classifier, Committee, Sample, Verdict, load_reward
from collab_rlhf.rewards.preferences import LABEL_COLUMNS
from collab_rlhf.rewards.reward import Reward, Unscaled
from collab_rlhf.tables import PROMPT_COLUMNS, read_table
from collab_rlhf.text import to_cell

RESPONSE_COLUMNS = ("response", "completion", "output", "answer", "reply")
BATCH = 256
RESPONSES_PER_PROMPT = 4
PROMPTS_PER_DISPUTE = 3  # sampled, for each pair that is kept


def read_samples(
    file: str, encoding: str, prompt_column: str | None, response_column: str | None
) -> list[Sample]:
    table = read_table(file, [prompt_column] if prompt_column else PROMPT_COLUMNS, encoding)
    prompt = table.require(PROMPT_COLUMNS, prompt_column, "--prompt-column")
    response = table.require(RESPONSE_COLUMNS, response_column, "--response-column")
    samples = []
    for number, row in enumerate(table.rows, 1):
        rest = {key: value for key, value in row.items() if key not in (prompt, response)}
        texts = [str(v) if type(v) in (int, float) else v for v in map(row.get, (prompt, response))]
        try:
            samples.append(Sample.of(*texts, columns=rest))  # type: ignore[arg-type]
        except InputError as error:
            raise InputError(f"{table.name}, row {number}: {error}") from None
    return samples


def reward_of_run(run: Run, device: str) -> Any:
    """The run's environment, with its reward as training left it."""
    arguments: dict[str, Any] = env_arguments(run.settings, run) | {"device": device}
    wrapper = reward_wrapper(gym.make(ENV_ID, **arguments))
    wrapper.scorer.load_state(read_checkpoint(run.checkpoint, "none")[1]["rewards"][0])
    return wrapper


def reward_for(name: str, task: str | None, device: str, samples: Sequence[Sample]) -> Reward:
    """On the scale that training would use, where a task or a run says what that is."""
    if name not in REWARD_NAMES and is_run(name):
        return reward_of_run(Run.open(name), device).scorer
    if task is None and name in REWARD_NAMES:
        status.print(
            f"The reward {name!r} is that of the task 'reviews', which pays for a positive review. "
            "Name your own with --reward, or another --task."
        )
    if task is not None or name in REWARD_NAMES:
        return make_env(task, reward=name, device=device).scorer
    reward = load_reward(name, device)
    if isinstance(reward, Committee) and not all(seat.calibrated for seat in reward.seats()):
        if [type(judge) for judge in reward.judges()] == [Classifier]:
            return Unscaled(reward.judges()[0])  # a lone reward model has a scale of its own
        status.print("The committee has no stored scales, so it takes them from this file's rows.")
        reward.calibrate(samples)
    return reward


def scored(reward: Reward, samples: Sequence[Sample]) -> Iterator[tuple[Sample, Verdict]]:
    for start in range(0, len(samples), BATCH):
        batch = samples[start : start + BATCH]
        yield from zip(batch, reward.judge(batch), strict=True)


def as_record(sample: Sample, verdict: Verdict) -> dict[str, Any]:
    return {
        "prompt": sample.messages or sample.prompt,
        "response": sample.response,
        "reward": verdict.score,
        "reason": verdict.reason,
        "disagreement": verdict.disagreement,
        "members": {
            name: {key: value for key, value in vars(part).items() if key != "spans"}
            for name, part in verdict.parts.items()
        },
    }


def dispute(first: Verdict, second: Verdict) -> float:
    """Where members order two responses differently, how strongly the weaker side holds out."""
    gaps = np.array(
        [
            (ours.scaled - theirs.scaled) * ours.weight
            for name, ours in first.parts.items()
            if ours.scaled is not None
            and (theirs := second.parts.get(name))
            and theirs.scaled is not None
        ]
    )
    return float(min(gaps[gaps > 0].sum(), -gaps[gaps < 0].sum()))


def export_disputes(run: Run, out: Path, count: int, seed: int, device: str) -> int:
    """Write the pairs of the policy's responses that its committee is most divided on."""
    if out.suffix.lower() not in (".csv", ".jsonl") or count < 1:
        raise InputError("Disputes go to a .csv or a .jsonl file, and --count is 1 or more.")
    files.require_vacant(out)
    policy, wrapper = load_policy(run, device), reward_of_run(run, device)
    if not isinstance(wrapper.scorer, Committee) or len(wrapper.scorer.members) < 2:
        raise InputError(f"{run.folder} was not trained with a committee, so nothing is disputed.")
    committee = dataclasses.replace(
        wrapper.scorer, senior=None
    )  # members alone, at no senior's cost
    env, generator = wrapper.text_env, torch.Generator(policy.device).manual_seed(seed)
    order = np.random.default_rng(seed).permutation(len(env.prompts.train))
    order = order[: count * PROMPTS_PER_DISPUTE]
    found = []
    for indices in tracked(np.array_split(order, -(-len(order) // 16)), "Sampling"):
        openings = [
            env.codec.open(env.prompts.train[i]) for i in indices.repeat(RESPONSES_PER_PROMPT)
        ]
        judged = list(
            scored(committee, env.codec.respond(policy.snapshot(), openings, generator)[1])
        )
        for start in range(0, len(judged), RESPONSES_PER_PROMPT):
            pairs = itertools.combinations(judged[start : start + RESPONSES_PER_PROMPT], 2)
            ranked = ((dispute(a[1], b[1]), a[0], b[0]) for a, b in pairs)
            found.append(max(ranked, key=lambda entry: entry[0]))
    kept = [entry[1:] for entry in sorted(found, key=lambda e: -e[0])[:count] if entry[0] > 0]
    _write_disputes(out, kept)
    return len(kept)


def _write_disputes(out: Path, pairs: Sequence[tuple[Sample, Sample]]) -> None:
    header = ["prompt", *LABEL_COLUMNS]
    text = io.StringIO()
    if out.suffix.lower() == ".csv":
        rows = [map(to_cell, (a.lead, a.response, b.response, "")) for a, b in pairs]
        text.write("\ufeff")  # or a spreadsheet misreads UTF-8
        csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows([header, *rows])
    else:
        for a, b in pairs:
            cells = [a.messages or to_cell(a.prompt), to_cell(a.response), to_cell(b.response), ""]
            text.write(json.dumps(dict(zip(header, cells, strict=True))) + "\n")
    out.parent.mkdir(parents=True, exist_ok=True)
    files.write_text(out, text.getvalue())
