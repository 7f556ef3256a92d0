"""Judges that put a yes-or-no question to a local instruction model."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from scipy.special import expit
from torch import Tensor

from collab_rlhf.errors import InputError
from collab_rlhf.models.templates import load_template, plain_ids
from collab_rlhf.rewards.judge import Sample, Verdict
from collab_rlhf.rewards.judges.llm_prompts import Case, Deliberator, notice, quoted
from collab_rlhf.rewards.judges.model_judge import ModelJudge
from collab_rlhf.tokens import padded

_SLOT = re.compile(r"\{(prompt|response)\}")


def _in_context(sample: Sample) -> Sample:
    return replace(sample, prompt=sample.context)


@dataclass(eq=False, kw_only=True)
class _YesOrNo(ModelJudge):
    """The score is the first token's logit for `yes` less that for `no`. Nothing is generated."""

    yes: str = "yes"
    no: str = "no"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._answers = [ids[0] for ids in plain_ids(self.tokenizer, [self.yes, self.no]) if ids]
        if len(set(self._answers)) < 2:
            raise InputError(f"{self.yes!r} and {self.no!r} must begin with different tokens.")

    def ask(self, cases: Sequence[Case], write: Callable[[Case], str]) -> list[float]:
        backbone = self.backbone
        device, tokenize = backbone.compute.device, self._tokenizing()
        cases = [case._replace(sample=_in_context(case.sample)) for case in cases]
        rows = [self._fitted(case, lambda shorter: tokenize(write(shorter))) for case in cases]

        def margins(batch: list[int]) -> Tensor:
            prompts = padded([rows[index] for index in batch], left=True).to(device)
            hidden = backbone.hidden(prompts, prompts.new_zeros((len(batch), 1)))[:, 0]
            logits = backbone.head.logits_of(hidden, torch.tensor(self._answers, device=device))
            return logits[:, 0] - logits[:, 1]

        return self.in_batches([len(row) for row in rows], margins).tolist()

    def _tokenizing(self) -> Callable[[str], list[int]]:
        tokenizer = self.tokenizer
        if (template := load_template(str(self.model))) is None:
            return lambda text: tokenizer(text, split_special_tokens=True, verbose=False).input_ids
        before, after = template.around_a_question()
        return lambda text: before + plain_ids(tokenizer, [text])[0] + after

    def _fitted(self, case: Case, tokenize: Callable[[Case], list[int]]) -> list[int]:
        """Tokens within the context. The prompt's start gives way, and then the response's end."""
        while (excess := len(ids := tokenize(case)) - self.limit) > 0:
            sample = case.sample
            cut = max(8, (len(sample.prompt) + len(sample.response)) * excess // len(ids))
            if sample.prompt:
                sample = replace(sample, prompt=sample.prompt[cut:])
            elif sample.response:
                sample = replace(sample, response=sample.response[:-cut])
            else:
                raise InputError(f"The question of {self.name!r} is over {self.limit} tokens long.")
            case = case._replace(sample=sample)
        return ids


@dataclass(eq=False, kw_only=True)
class Question(_YesOrNo):
    """A question in exact words: `template` has the slots `{prompt}` and `{response}`."""

    kind = "question"
    template: str

    def __post_init__(self) -> None:
        if "{response}" not in str(self.template):
            raise InputError("A question's template needs the slot {response}.")
        super().__post_init__()

    def judge(self, samples: Sequence[Sample]) -> list[float]:
        def write(case: Case) -> str:
            return _SLOT.sub(lambda slot: getattr(case.sample, slot[1]), self.template)

        return self.ask([Case(sample) for sample in samples], write)


@dataclass(eq=False, kw_only=True)
class Rubric(_YesOrNo, Deliberator):
    """Whether the response, shown as quoted data, meets a `rubric` such as "It is polite."."""

    kind = "rubric"
    rubric: str

    def judge(self, samples: Sequence[Sample]) -> list[Verdict]:
        return self.hear([Case(sample) for sample in samples])

    def hear(self, cases: Sequence[Case]) -> list[Verdict]:
        def write(case: Case) -> str:
            return (
                f"{notice(case)}\n{quoted(case, case.sample.prompt)}\nRubric: {self.rubric}\n"
                f"Does the response meet the rubric? Answer {self.yes} or {self.no}."
            )

        return [
            Verdict(score, f"{'meets' if score > 0 else 'misses'} the rubric: {self.rubric}")
            for score in self.ask(cases, write)
        ]

    def in_words(self, score: float) -> str:
        return f"{expit(score):.0%} sure that it meets the rubric"
