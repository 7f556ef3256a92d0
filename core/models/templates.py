"""A tokenizer's chat template. In a message, the spelling of its own tokens is only text."""

import functools
import re
import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from collab_rlhf.data.chats import Messages, as_text
from collab_rlhf.errors import InputError, first_line
from collab_rlhf.models import loading

SLOT = uuid.uuid4().hex  # stands for a message's text
MARK = uuid.uuid4().hex  # and this for the end of a turn
QUESTION = [{"role": "user", "content": SLOT}]
OPEN_THOUGHT = re.compile(r"<think>\s*$")


def plain_tokens(tokenizer: Any, texts: Sequence[str], **options: Any) -> Any:
    """Tokens of users' text, in which the spelling of a special token is only text."""
    options |= {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    return tokenizer(list(texts), **options)


def plain_ids(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    return plain_tokens(tokenizer, texts).input_ids


def spelled_out(tokenizer: Any, token: str) -> list[int]:
    """An added token that is not special is split only if it is read in parts."""
    (whole,) = plain_ids(tokenizer, [token])
    is_one = tokenizer.convert_ids_to_tokens(whole) == [token]
    first, rest = plain_ids(tokenizer, [token[:1], token[1:]])
    return first + rest if is_one else whole


def _hidden(pattern: re.Pattern[str], text: str, spelt: list[str]) -> str:
    """With each match put in `spelt`, and its number in its place."""

    def number(found: re.Match[str]) -> str:
        spelt.append(found[0])
        return f"{SLOT}{len(spelt) - 1}{SLOT}"

    return pattern.sub(number, text)


@dataclass(eq=False)
class Template:
    tokenizer: Any

    def render(self, messages: Messages, **options: Any) -> str:
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # a template is a program, and may raise anything
            roles = ", ".join(turn["role"] for turn in messages[:8])
            raise InputError(
                f"The model's chat template refuses a chat of {roles}. {first_line(error)}"
            ) from None

    @property
    def reasons(self) -> bool:
        """Whether its model is trained to think before it answers."""
        return "<think>" in str(self.tokenizer.chat_template)

    def ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def tokens(self, messages: Messages, **options: Any) -> list[int]:
        """Where the template has no system role, that message opens the first one."""
        if messages[0]["role"] == "system" and messages[1:] and not self.has_system_role:
            messages = [{**messages[1], "content": as_text(messages[:2])}, *messages[2:]]
        spelt: list[str] = []
        safe = [
            {**turn, "content": _hidden(self._own, turn["content"], spelt)} for turn in messages
        ]
        return self._ids_with(self.render(safe, **options), spelt)

    def _ids_with(self, text: str, spelt: list[str]) -> list[int]:
        ids = []
        for index, part in enumerate(text.split(SLOT)):
            ids += spelled_out(self.tokenizer, spelt[int(part)]) if index % 2 else self.ids(part)
        return ids

    def after_a_turn(
        self, turn: Mapping[str, Any], replies: Messages, ends: Collection[str], **options: Any
    ) -> list[int]:
        """The tokens from the end of an assistant's turn to the start of its next.

        `turn` stands for it, and ends with `MARK`. The history itself is never rendered again:
        merges would differ at its seams, and some templates drop earlier reasoning.
        """
        spelt: list[str] = []
        safe = [{**m, "content": _hidden(self._markup, m["content"], spelt)} for m in replies]
        chat = [{"role": "user", "content": "?"}, turn, *safe]
        text = self.render(chat, **options | {"add_generation_prompt": True}).partition(MARK)[2]
        if turn.get("tool_calls"):  # the policy has written the rest of its call itself
            text = text[min((at for end in ends if (at := text.find(end)) >= 0), default=0) :]
        return self._ids_with(text, spelt)

    @functools.cached_property
    def _markup(self) -> re.Pattern[str]:
        """Finds every special token, and added ones such as `</tool_response>`."""
        added = self.tokenizer.added_tokens_decoder.values()
        texts = [t.content for t in added if t.special or t.content.startswith(("<", "["))]
        return re.compile("|".join(map(re.escape, texts)) or "(?!)")

    @functools.cached_property
    def _own(self) -> re.Pattern[str]:
        """Finds the special tokens that frame a chat. Others, such as `<answer>`, are content."""
        tokenizer = self.tokenizer
        frame = self.render([*QUESTION, {"role": "assistant", "content": SLOT}, *QUESTION])
        frame += "".join(filter(None, (tokenizer.bos_token, tokenizer.eos_token)))
        special = (t.content for t in tokenizer.added_tokens_decoder.values() if t.special)
        return re.compile("|".join(re.escape(text) for text in special if text in frame) or "(?!)")

    @functools.cached_property
    def has_system_role(self) -> bool:
        """Some templates raise at a system message, and some leave it out."""
        try:
            return self.render([{"role": "system", "content": SLOT}, *QUESTION]).count(SLOT) > 1
        except InputError:
            return False

    @functools.cached_property
    def _sides(self) -> list[str]:
        return self.render(QUESTION, add_generation_prompt=True).split(SLOT)

    def was_applied_to(self, text: str) -> bool:
        """It opens as the template does, or ends where the template asks for a reply."""
        opening, ending = self._sides[0].strip(), self._sides[-1].strip()
        marks = [opening, *self._own.findall(opening)[:2]]
        ends = text.rstrip().endswith(ending) and (self._own.search(ending) or "]" in ending)
        return bool(ends) or text.lstrip().startswith(tuple(filter(None, marks)))

    def require_known(self, options: Mapping[str, Any]) -> None:
        """A template passes over an argument that it does not use."""
        source = str(self.tokenizer.chat_template)
        for name in options:
            if name == "add_generation_prompt" or not re.search(rf"\b{re.escape(name)}\b", source):
                raise InputError(f"The model's chat template takes no argument {name!r}.")

    def around(self, history: Messages, role: str) -> list[list[int]]:
        """The tokens before and after a last message from `role`."""
        chat = [*history, {"role": role, "content": SLOT}]
        return [self.ids(side) for side in self.render(chat).split(SLOT)]

    def around_a_question(self) -> list[list[int]]:
        """The tokens before a user's message, and those from its end to the answer's first word."""
        asked = self.render(QUESTION, add_generation_prompt=True, enable_thinking=False)
        answered = [*QUESTION, {"role": "assistant", "content": SLOT}]
        up_to_answer = self.render(answered, enable_thinking=False).rpartition(SLOT)[0]
        if up_to_answer.startswith(asked) and up_to_answer[len(asked) :].strip():
            asked = up_to_answer  # past an empty thought, or into the channel for answers
        if OPEN_THOUGHT.search(asked):
            asked += "\n</think>\n\n"
        return [self.ids(side) for side in asked.split(SLOT)]


@loading.once_per_model
def load_template(name: str) -> Template | None:
    tokenizer = loading.load_tokenizer(name)
    return Template(tokenizer) if tokenizer.chat_template else None
