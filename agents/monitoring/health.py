"""Noticing a run that has nothing to learn from, or whose reward rises as something gives way."""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence

import numpy as np

from collab_rlhf.agents.monitoring.responses import Ending, paid
from collab_rlhf.envs import TextEnv

WINDOW = 3  # rollouts averaged, at the start and now
ENOUGH_EPISODES = 64  # to speak before the window is full
MEMBER_FALL = 1.5  # standard deviations
MIN_GROUPS = 8


class Health:
    def __init__(self, env: TextEnv) -> None:
        self.env = env
        self.first: list[dict[str, float]] = []
        self.recent: deque[dict[str, float]] = deque(maxlen=WINDOW)
        self.endings: deque[Sequence[Ending]] = deque(maxlen=WINDOW)
        self.has_varied = False
        self.reported: set[str] = set()

    def check(
        self, endings: Sequence[Ending], diversity: float, members: Mapping[str, float]
    ) -> list[str]:
        """Warnings not given before, from one more rollout. `members` are mean scaled scores."""
        reward = float(np.mean([ending["verdict"].score for ending in endings]))
        metrics = {"reward": reward, "diversity": diversity}
        metrics |= {f"member {name!r}": score for name, score in members.items()}
        (self.first if len(self.first) < WINDOW else self.recent).append(metrics)
        self.endings.append(endings)
        pooled = [ending for rollout in self.endings for ending in rollout]
        found = self._given_way(metrics)
        if len(self.endings) == WINDOW or len(pooled) >= ENOUGH_EPISODES:
            checks = (self._flat_reward, self._empty, self._all_alike, self._cut_off)
            found |= {check.__name__: text for check in checks if (text := check(pooled))}
        new = [text for topic, text in found.items() if topic not in self.reported]
        self.reported.update(found)
        return new

    def _flat_reward(self, endings: Sequence[Ending]) -> str | None:
        by_prompt = defaultdict(list)
        for ending in endings:
            by_prompt[ending["prompt"]].append(ending)
        groups = [own for own in by_prompt.values() if len({e["response"] for e in own}) > 1]
        self.has_varied |= any(len(set(map(paid, own))) > 1 for own in groups)
        is_constant = len(set(map(paid, endings))) == 1
        self.has_varied |= not is_constant and len(groups) < MIN_GROUPS
        if self.has_varied:
            return None
        if not is_constant:
            return (
                "The responses to each prompt have all had the same reward, so there is nothing to "
                "learn from. The reward may be reading the prompt, and not the response."
            )
        last = endings[-1]
        reasons = [last["verdict"].reason, *(p.reason for p in last["verdict"].parts.values())]
        reason = next(filter(None, reasons), "")
        return (
            f"Every response has had the same reward, {paid(last):g}, so there is nothing to "
            "learn from. The model may never write what the reward looks for. It wrote "
            f"{last['response'][-120:]!r}" + (f" ({reason:.80})." if reason else ".")
        )

    def _empty(self, endings: Sequence[Ending]) -> str | None:
        if 2 * (count := sum(not e["response"].strip() for e in endings)) <= len(endings):
            return None
        env, cause = self.env, "The model takes the prompt as complete, or the reward pays for that"
        if (
            env.codec.template
            and not env.text.chat
            and isinstance(env.prompts.train[0].content, str)
        ):
            cause = "An instruction model ends at once without its template: try chat=True"
        return f"{count} of the last {len(endings)} responses were empty. {cause}."

    def _all_alike(self, endings: Sequence[Ending]) -> str | None:
        ((text, count),) = Counter(ending["response"].strip() for ending in endings).most_common(1)
        if not text or count <= 0.9 * len(endings) or len({e["prompt"] for e in endings}) == 1:
            return None
        return f"Nearly every response is now {text[:120]!r}, whatever the prompt."

    def _cut_off(self, endings: Sequence[Ending]) -> str | None:
        if 2 * (count := sum(not ending["finished"] for ending in endings)) <= len(endings):
            return None
        if 2 * sum(e.get("counts", {}).get("out_of_turns", 0) for e in endings) > count:
            limit = self.env.text.max_turns
            return f"{count} of the last {len(endings)} episodes were ended by max_turns, {limit}."
        return (
            f"{count} of the last {len(endings)} responses were cut off at max_new_tokens, "
            f"{self.env.text.max_new_tokens}, so the reward saw only their start. Raise it, or ask "
            "for shorter ones."
        )

    def _given_way(self, metrics: Mapping[str, float]) -> dict[str, str]:
        if len(self.recent) < WINDOW:
            return {}
        then, now = (
            {name: np.mean([row.get(name, np.nan) for row in rows]) for name in metrics}
            for rows in (self.first, self.recent)
        )
        fallen = [n for n in metrics if n.startswith("member") and now[n] < then[n] - MEMBER_FALL]
        # Right answers are alike, so only a task can say that diversity matters.
        guards = self.env.task.guards
        if guards and now["diversity"] < min(guards.min_distinct_2, 0.8 * then["diversity"]):
            fallen.append("diversity")
        return {
            name: f"The reward rose from {then['reward']:.2f} to {now['reward']:.2f} while {name} "
            f"fell from {then[name]:.2f} to {now[name]:.2f}. The policy may be gaming the reward."
            for name in fallen
            if now["reward"] > then["reward"]
        }
