"""Judging text outside training: a file's rows, under any reward or a run's."""

from collections.abc import Iterator, Sequence
from typing import Any

from collab_rlhf.data.tables import PROMPT_HEADERS, columns_of, other_cells, prompt_of, read_table
from collab_rlhf.envs.factory import job_of, make_text_env
from collab_rlhf.envs.tasks import REWARD_NAMES
from collab_rlhf.envs.typical import TypicalResponses
from collab_rlhf.errors import InputError
from collab_rlhf.experiments.runs.folder import Run, is_run
from collab_rlhf.experiments.runs.terminal import status
from collab_rlhf.rewards import Classifier, Committee, Sample, Verdict, load_reward
from collab_rlhf.rewards.committee.committee import MIN_CALIBRATION_SAMPLES
from collab_rlhf.rewards.reward import Reward, Unscaled
from collab_rlhf.rewards.sums import WeightedSum

RESPONSE_COLUMNS = ("response", "completion", "output", "reply", "answer")
FLAG = "--response-column"
BATCH = 256


def read_samples(
    file: str, encoding: str, prompt_column: str | None, response_column: str | None
) -> list[Sample]:
    table = read_table(file, [prompt_column] if prompt_column else PROMPT_HEADERS, encoding)
    prompt = table.require_prompt_column(prompt_column)
    # Beside a response, `answer` is the right one.
    response = None if response_column else table.find(RESPONSE_COLUMNS[:-1], None, FLAG)
    response = response or table.require(RESPONSE_COLUMNS, response_column, FLAG)
    context, samples = table.context_column(prompt), []
    for number, row in enumerate(table.rows, 1):
        try:
            texts = prompt_of(row, prompt, context), prompt_of(row, response, None)
            samples.append(Sample.of(*texts, columns=other_cells(row, prompt, response)))
        except InputError as error:
            raise InputError(f"{table.name}, row {number}: {error}") from None
    return samples


def reward_for(
    names: Sequence[str],
    weights: Sequence[float] | None,
    reads: str | None,
    task: str | None,
    device: str,
    samples: Sequence[Sample],
) -> Reward:
    """On the scale that training would use, where a task or a run says what that is."""
    named = [name for name in names if name in REWARD_NAMES]
    if not named and any(map(is_run, names)):
        if names[1:] or weights or reads:
            raise InputError("A run's reward is used alone, and as it was.")
        # Only a run needs SB3, which takes a second to import.
        from collab_rlhf.experiments.runs.subjects import reward_of_run

        return reward_of_run(Run.open(names[0]), device).scorer.frozen()
    if task is None and named:
        status.print(
            f"The reward {named[0]!r} is that of the task 'reviews', which pays for a positive "
            "review. Name your own with --reward, or another --task."
        )
    given = names[0] if len(names) == 1 else list(names)
    if task is not None or named:
        reward = (job := job_of(task, False)).reward(given, device, weights, reads)
        reward.typical = TypicalResponses(make_text_env(job), device)
    else:
        reward = _on_its_own_scale(
            load_reward(given, device, weights=weights, reads=reads), samples
        )
    reward.check(columns_of(sample.columns for sample in samples))
    return reward


def _on_its_own_scale(reward: Reward, samples: Sequence[Sample]) -> Reward:
    if isinstance(reward, WeightedSum):
        terms = [_on_its_own_scale(term, samples) for term in reward.terms]
        return WeightedSum(terms, reward.reward_weights)
    if isinstance(reward, Committee) and not all(seat.calibrated for seat in reward.seats()):
        judge, too_few = reward.lone_judge, len(samples) < MIN_CALIBRATION_SAMPLES
        if judge and (too_few or isinstance(judge, Classifier)):  # which has a scale of its own
            return Unscaled(judge)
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
