"""A run's responses as JSON lines, which `datasets` opens."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from collab_rlhf.agents.monitoring.responses import Response
from collab_rlhf.data import files
from collab_rlhf.experiments.runs.folder import Run

MEGABYTE = 10**6


def as_lines(rows: Iterable[Mapping[str, Any]]) -> bytes:
    text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    return text.encode(errors="replace")


class RolloutLog:
    """Where it would pass its limit, every other rollout is dropped, so it spans the whole run."""

    def __init__(self, run: Run, names: Sequence[str], step: int) -> None:
        """Every row has each of the judges' `names`. What was logged after `step` is dropped."""
        self.run, self.names, self.path = run, names, run.folder / "rollouts.jsonl"
        self.limit = run.settings.rollout_log_mb * MEGABYTE
        self._keep(lambda row: row["step"] <= step)

    @property
    def _stride(self) -> int:
        return self.run.record.get("rollout_stride", 1)

    def add(self, rollout: int, step: int, responses: Sequence[Response]) -> None:
        """Rollouts count from 1."""
        if not self.limit or rollout % self._stride:
            return
        lines = as_lines({"rollout": rollout, "step": step} | self._whole(r) for r in responses)
        if len(lines) > self.limit:  # one rollout must fit
            lines = lines[: lines.rfind(b"\n", 0, int(self.limit)) + 1]
        while self.path.exists() and self.path.stat().st_size + len(lines) > self.limit:
            self.run.update(rollout_stride=2 * self._stride)
            self._keep(lambda row: row["rollout"] % self._stride == 0)
            if rollout % self._stride:
                return
        with self.path.open("ab") as file:
            file.write(lines)

    def _whole(self, response: Response) -> dict[str, Any]:
        return dict(response) | {
            "scores": dict.fromkeys(self.names) | response["scores"],
            "reasons": dict.fromkeys(self.names, "") | response["reasons"],
        }

    def _keep(self, wanted: Callable[[dict[str, Any]], bool]) -> None:
        if self.path.exists():
            with (
                files.replacing(self.path) as draft,
                self.path.open("rb") as lines,
                draft.open("wb") as kept,
            ):
                # A killed run may have left half a line.
                kept.writelines(x for x in lines if x.endswith(b"\n") and wanted(json.loads(x)))
