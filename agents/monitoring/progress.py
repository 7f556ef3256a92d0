"""Progress, with the held-out figures so far: a bar in a terminal or a notebook, or lines."""

import sys
import time
from collections.abc import Callable

from stable_baselines3.common.callbacks import BaseCallback
from tqdm import tqdm

from collab_rlhf import processes
from collab_rlhf.agents.monitoring.budget import ENDLESS
from collab_rlhf.agents.monitoring.metrics import MetricsCallback
from collab_rlhf.data.text import printable

SECONDS_BETWEEN_LINES = 60


class Progress(BaseCallback):
    """With `tell`, it gives lines to that, as for a log file. The bar is text, and no widget."""

    def __init__(
        self, metrics: MetricsCallback, name: str = "", tell: Callable[[str], None] | None = None
    ) -> None:
        super().__init__()
        self.metrics, self.name, self.tell = metrics, name, tell

    def _on_training_start(self) -> None:
        self._started, self._first_step = time.monotonic(), self.model.num_timesteps
        self._told_at = self._started - SECONDS_BETWEEN_LINES
        self._bar = tqdm(
            desc=self.name,
            initial=self._first_step,
            unit="step",
            unit_scale=True,
            file=sys.stderr,
            disable=bool(self.tell) or not processes.is_main(),
            smoothing=0,
        )

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        self._show(self.model.num_timesteps, self.model._total_timesteps)

    def _show(self, step: int, total: int) -> None:
        is_evaluated = step in self.metrics.evaluations
        if not self.tell:
            self._bar.total = max(total, step) if total < ENDLESS else None
            self._bar.update(step - self._bar.n)
            self._bar.set_postfix_str(self._rollout_figures())
            if is_evaluated and processes.is_main():
                self._bar.write(f"Step {step:,}  {self._held_out_figures()}", sys.stderr)
            return
        done, now = step - self._first_step, time.monotonic()
        if is_evaluated or (
            done and (now - self._told_at >= SECONDS_BETWEEN_LINES or step >= total)
        ):
            self._told_at, line = now, f"{self.name}: step {step:,}"
            if done and step < total < ENDLESS:
                left = (now - self._started) / done * (total - step)
                line += f" of {total:,}, about {left / 60:.1f} min left"
            figures = self._held_out_figures() if is_evaluated else self._rollout_figures()
            self.tell(f"{line}  {figures}".rstrip())

    def _on_training_end(self) -> None:
        self._show(self.model.num_timesteps, self.model.num_timesteps)
        self.close()

    def close(self) -> None:
        if hasattr(self, "_bar"):
            self._bar.close()

    def _rollout_figures(self) -> str:
        return _listed(self.metrics.members)

    def _held_out_figures(self) -> str:
        figures = self.metrics.evaluations[self.model.num_timesteps].metrics()
        totals = {name: figures[name] for name in ("score", "reward")}
        listed = filter(None, map(_listed, (totals, figures["members"])))
        return f"held out: {'  '.join(listed)}  KL {figures['kl']:z.1f}"


def _listed(figures: dict[str, float]) -> str:
    return "  ".join(
        f"{printable(n)} {mean:.3g}" for n, mean in figures.items() if mean is not None
    )
