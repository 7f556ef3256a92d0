"""Exporting the pairs of responses that a run's committee is most divided on, to be labelled."""

import csv
import dataclasses
import io
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from collab_rlhf.data import files
from collab_rlhf.data.text import to_cell
from collab_rlhf.errors import InputError
from collab_rlhf.experiments.cli.scoring import scored
from collab_rlhf.experiments.runs.folder import Run
from collab_rlhf.experiments.runs.policies import load_policy
from collab_rlhf.experiments.runs.subjects import reward_of_run
from collab_rlhf.progress import tracked
from collab_rlhf.rewards import Committee, Sample, Verdict
from collab_rlhf.rewards.preferences.pairs import JSON_COLUMN, LABEL_COLUMNS
from collab_rlhf.sampling.sampler import Sampler

RESPONSES_PER_PROMPT = 4
PROMPTS_PER_DISPUTE = 3  # sampled, for each pair that is kept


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
    if wrapper.text_env.task.has_turns:
        raise InputError("A pair is two responses to one prompt, and this run has turns.")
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
        prompts = [env.prompts.train[i] for i in indices.repeat(RESPONSES_PER_PROMPT)]
        episodes = env.play(prompts, Sampler(policy.snapshot(), env.text.sampling(), generator))
        judged = list(scored(committee, list(map(env.codec.sample, episodes))))
        for start in range(0, len(judged), RESPONSES_PER_PROMPT):
            pairs = itertools.combinations(judged[start : start + RESPONSES_PER_PROMPT], 2)
            ranked = ((dispute(a[1], b[1]), a[0], b[0]) for a, b in pairs)
            found.append(max(ranked, key=lambda entry: entry[0]))
    kept = [entry[1:] for entry in sorted(found, key=lambda e: -e[0])[:count] if entry[0] > 0]
    _write_disputes(out, kept)
    return len(kept)


def _row(a: Sample, b: Sample, as_csv: bool) -> dict[str, Any]:
    """With the prompt's other cells, which the judges will need again."""
    is_chat = a.messages and not a.wrapped
    prompt = a.lead if as_csv else a.messages if is_chat else a.prompt
    row: dict[str, Any] = {"prompt": prompt}
    row |= zip(LABEL_COLUMNS, (a.response, b.response, ""), strict=True)
    row |= {name: cell for name, cell in a.columns.items() if name.strip().lower() not in row}
    if as_csv and (coded := [name for name, cell in row.items() if not isinstance(cell, str)]):
        row[JSON_COLUMN] = coded
        row |= {name: json.dumps(row[name], default=str) for name in (*coded, JSON_COLUMN)}
    return {name: to_cell(cell) if isinstance(cell, str) else cell for name, cell in row.items()}


def _write_disputes(out: Path, pairs: Sequence[tuple[Sample, Sample]]) -> None:
    as_csv, text = out.suffix.lower() == ".csv", io.StringIO()
    rows = [_row(a, b, as_csv) for a, b in pairs]
    if as_csv:
        header = dict.fromkeys(itertools.chain(("prompt", *LABEL_COLUMNS), *rows))
        text.write("\ufeff")  # or a spreadsheet misreads UTF-8
        writer = csv.DictWriter(text, header, quoting=csv.QUOTE_ALL, lineterminator="\n")
        writer.writerows([{name: to_cell(name) for name in header}, *rows])
    else:
        text.writelines(json.dumps(row, default=str) + "\n" for row in rows)
    out.parent.mkdir(parents=True, exist_ok=True)
    files.write_text(out, text.getvalue())
