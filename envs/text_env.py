"""Text generation as a Gymnasium environment, which advances episodes a turn at a time."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from collab_rlhf.data.chats import Messages
from collab_rlhf.data.text import printable
from collab_rlhf.envs.codec import Codec, assistant
from collab_rlhf.envs.prompts import FIRST_TRAINING_SEED, Prompts
from collab_rlhf.envs.scores import Factor
from collab_rlhf.envs.spaces import TextSpec, TokenSpace
from collab_rlhf.envs.tasks import Task
from collab_rlhf.envs.turns.call_formats import Call
from collab_rlhf.envs.turns.replies import reply_to
from collab_rlhf.envs.turns.turn_env import TurnEnv
from collab_rlhf.episode import Episode, Prompt
from collab_rlhf.errors import InputError, unknown
from collab_rlhf.progress import printing_to_stderr
from collab_rlhf.sampling.sampler import Sampler
from collab_rlhf.tokens import PAD

RESET_OPTIONS = ("prompt", "split", "episode")


class TextEnv(gym.Env[np.ndarray, int]):
    """Respond to a prompt, one token a step, in one turn or in several.

    **Actions.** `Discrete(vocabulary)`: the next token.

    **Observations.** An int64 `Box` of token ids: the prompt, padded on the left with −1, then all
    that has followed it, padded on the right. A reply appears with the last token of a turn.

    **Reward.** A `turn_env`'s, on each turn's last token. `RewardWrapper` adds the judges'.

    **Ending.** `terminated` is set when a turn gets no reply. `truncated` is never set, since SB3
    would add a value to a scored episode.

    **Reset.** A training prompt is drawn at random. `options={"prompt": text or messages}` uses
    that one, and `options={"split": "test"}` draws from another split. A fast agent passes an
    `episode` that it has played, to step through it again.
    """

    metadata = {"render_modes": ["ansi", "human"], "render_fps": 10}  # noqa: RUF012

    def __init__(
        self, task: Task, text: TextSpec, prompts: Prompts, render_mode: str | None = None
    ) -> None:
        self.task, self.text, self.prompts, self.codec = task, text, prompts, Codec(text)
        self.toolbox, self.make_turn_env = task.toolbox(), task.turn_env_maker()
        self.render_mode = render_mode
        self.action_space = TokenSpace(text)  # type: ignore[assignment]
        self.observation_space = text.observation_space()
        self.reset_options: dict[str, Any] = {}
        self.episode: Episode | None = None
        self.steps = 0  # taken in it
        self._factors: dict[str, list[Factor]] = {}
        self.in_4bit = False  # as its agent holds the model, which then is not loaded a second time

    def factors(self, device: str) -> list[Factor]:
        """Of the task's score, built once."""
        if device not in self._factors:
            self._factors[device] = self.task.factors(device)
        return self._factors[device]

    def draw(self, random: np.random.Generator, split: str = "train") -> Prompt:
        prompts = self.prompts.split(split)
        return self.with_seed(prompts[random.integers(len(prompts))], random)

    def with_seed(self, prompt: Prompt, random: np.random.Generator) -> Prompt:
        if self.make_turn_env is None or prompt.seed is not None:
            return prompt
        return prompt._replace(seed=int(random.integers(FIRST_TRAINING_SEED, 2**31)))

    def start(self, prompt: Prompt, count: int = 1) -> list[Episode]:
        """A group of episodes. They share a seed, so that they meet the same problem."""
        if self.make_turn_env is None:
            tokenized = self.codec.tokenize(prompt)
            return [Episode(tokenized, dict(prompt.columns)) for _ in range(count)]
        with printing_to_stderr():
            games = [TurnEnv(self.make_turn_env, prompt.seed or 0) for _ in range(count)]
            problems = [game.reset(prompt) for game in games]
        return [
            Episode(self.codec.tokenize(own), dict(own.columns), turn_env=game, turn_reward=0.0)
            for game, own in zip(games, problems, strict=True)
        ]

    def advance(self, episodes: Sequence[Episode]) -> None:
        """Answer the turn that each has just ended, or end the episode."""
        calls = list(map(self._end_turn, episodes))
        made = [own if self._may_go_on(e) else [] for e, own in zip(episodes, calls, strict=True)]
        results = iter(self.toolbox.run([*itertools.chain(*made)]) if any(made) else ())
        for episode, own, run in zip(episodes, calls, made, strict=True):
            replies = []
            for call, result in zip(run, results, strict=False):
                episode.counts.update(filter(None, ("tool_calls", result.fault)))
                named = {"name": call.name, "tool_call_id": call.as_message_part()["id"]}
                replies.append({"role": "tool", "content": result.text} | named)
            if own:
                self._reply(episode, replies)
            elif episode.turn_env:
                self._step_turn_env(episode)
            else:
                episode.done = True
            if episode.done and episode.turn_env:
                episode.turn_env = episode.turn_env.close()

    def _may_go_on(self, episode: Episode) -> bool:
        return len(episode.turn_starts) < self.text.max_turns

    def _end_turn(self, episode: Episode) -> list[Call]:
        """Note its message, and give its tool calls."""
        text, turn, calls = self.text, episode.turn, []
        episode.messages.append(message := assistant(self.codec.text(episode)))
        episode.finished = self.codec.has_ended(turn) or text.min_new_tokens == text.max_new_tokens
        episode.counts["turns_cut_off"] += not episode.finished
        if self.codec.call_format:
            calls = self.codec.call_format.calls(self.codec.after_reasoning(turn))
        if sound := [call.as_message_part() for call in calls if not call.fault]:
            message["tool_calls"] = sound
        return calls

    def _step_turn_env(self, episode: Episode) -> None:
        with printing_to_stderr():
            outcome = episode.turn_env.step(episode.messages[-1]["content"])
        episode.rewards[-1] += outcome.reward
        episode.turn_reward += outcome.reward
        episode.columns |= outcome.info
        if outcome.terminated or outcome.truncated:
            episode.done = episode.finished = True
        else:
            self._reply(episode, outcome.replies)

    def _reply(self, episode: Episode, messages: Messages) -> None:
        if self._may_go_on(episode) and (reply := reply_to(episode, messages, self.codec)):
            episode.reply(reply.tokens, list(map(dict, reply.messages)))
            episode.counts["replies_cut"] += reply.cut
        else:
            episode.counts["out_of_room" if self._may_go_on(episode) else "out_of_turns"] += 1
            episode.done, episode.finished = True, False

    def play(self, prompts: Sequence[Prompt], sampler: Sampler) -> list[Episode]:
        """A whole episode for each prompt."""
        episodes = [episode for prompt in prompts for episode in self.start(prompt)]
        play(dict.fromkeys(episodes, self), sampler)
        return episodes

    def observation(self, episode: Episode, steps: int) -> np.ndarray:
        """As it is once the policy has written `steps` tokens."""
        tokens, start = self._blank.copy(), self.text.max_prompt_tokens
        end = episode.positions[steps] if steps < len(episode.positions) else len(episode.tokens)
        tokens[start - len(episode.prompt.ids) : start + end] = (
            episode.prompt.ids + episode.tokens[:end]
        )
        return tokens

    @functools.cached_property
    def _blank(self) -> np.ndarray:
        return np.full(self.text.max_prompt_tokens + self.text.room, PAD, dtype=np.int64)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.reset_options = options = options or {}
        for key in options.keys() - set(RESET_OPTIONS):
            raise unknown("reset option", key, RESET_OPTIONS)
        self.close()
        episode = options.get("episode")
        if options.get("prompt") is not None:
            (episode,) = self.start(self.with_seed(Prompt(options["prompt"]), self.np_random))
        elif episode is None:
            (episode,) = self.start(self.draw(self.np_random, options.get("split", "train")))
        self.episode, self.steps = episode, 0
        self._tokens = self.observation(episode, 0)
        return self._tokens.copy(), {
            "prompt": episode.prompt.text,
            "prompt_cut": episode.prompt.cut,
        }

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        token, text, episode = int(action), self.text, self.episode
        if episode is None or (episode.done and self.steps == len(episode.actions)):
            raise gym.error.ResetNeeded("The episode has ended. Call reset().")
        if not 0 <= token < text.vocabulary:
            raise InputError(f"The action {token} is not a token from 0 to {text.vocabulary - 1}.")
        if not episode.done:
            episode.write([token])
            if len(turn := episode.turn) == text.max_new_tokens or self.codec.has_ended(turn):
                self.advance([episode])
        position, self.steps = episode.positions[self.steps], self.steps + 1
        if self.steps in episode.turn_starts:
            self._tokens = self.observation(episode, self.steps)
        self._tokens[text.max_prompt_tokens + position] = token
        ended = episode.done and self.steps == len(episode.actions)
        if ended and self.render_mode == "human":
            self.render()
        return self._tokens.copy(), episode.rewards[self.steps - 1], ended, False, {}

    def close(self) -> None:
        if self.episode and self.episode.turn_env:
            self.episode.turn_env = self.episode.turn_env.close()

    def render(self) -> Any:
        if self.render_mode is None or self.episode is None:
            return None
        text = printable(self.codec.sample(self.episode).text)
        if self.render_mode == "ansi":
            return text
        print(text)
        return None


def play(owners: dict[Episode, TextEnv], sampler: Sampler) -> None:
    """Sample a turn of every episode that goes on, and have its environment answer, to the end."""
    codec = next(iter(owners.values())).codec
    text = codec.spec
    stops = codec.stops if text.stop or text.tools else None
    for turn in range(1, text.max_turns + 1):
        if not (going := [episode for episode in owners if not episode.done]):
            break
        sequences: Any = {episode: episode.prompt.ids + episode.tokens for episode in going}
        more = turn < text.max_turns
        completions = sampler.complete(sequences, text.max_new_tokens, stops, more_turns=more)
        for episode, completion in zip(going, completions, strict=True):
            episode.write(*completion)
        for env in dict.fromkeys(owners.values()):
            env.advance([episode for episode in going if owners[episode] is env])
    sampler.forget_pasts()
