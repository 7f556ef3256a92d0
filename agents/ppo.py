"""PPO, with a critic that is part judges and part value head."""

import math

import torch
from stable_baselines3.common.utils import explained_variance
from torch import Tensor

from collab_rlhf import processes
from collab_rlhf.agents import advantages, diversity, kl
from collab_rlhf.agents.base import TextAgent
from collab_rlhf.agents.batch import Batch, MicroBatch
from collab_rlhf.agents.micro_batches import sampled_hidden
from collab_rlhf.agents.policy import NOT_FINITE
from collab_rlhf.agents.settings import PPOSettings
from collab_rlhf.errors import CollabError
from collab_rlhf.rewards import Committee


class TextPPO(TextAgent):
    """PPO with token-level GAE, and the KL penalty in each token's reward."""

    settings_class = PPOSettings
    task_table = "ppo"
    has_critic = True
    judge_prefixes: int
    dense_kl: bool
    value_unit = 0.0  # until the first rollout

    def _kl_is_dense(self, batch: Batch) -> bool:
        return bool(self.kl_coef and self.dense_kl) and batch.reference_draws.shape[-1] > 1

    def targets(self, batch: Batch) -> dict[str, Tensor]:
        mask, as_judged = batch.mask, self._is_paid_as_judged(batch)
        expected = self.expected_rewards(batch) if as_judged else torch.zeros_like(batch.rewards)
        penalty = batch.log_ratios if self.kl_coef else 0.0
        if self._kl_is_dense(batch):  # KL at t is in the loss, so the reward at t has KL at t + 1
            penalty = torch.nn.functional.pad(kl.dense_at_sampling(batch)[:, 1:], (0, 1))
        rewards = diversity.less_repeats(batch, self.novelty) - self.kl_coef * penalty
        values = self._values(expected, sampled_hidden(batch, self.policy.snapshot()))
        gae = advantages.gae(rewards, values, mask, self.gamma, self.gae_lambda)
        returns = (gae + values) * mask
        self._fit_value_unit((returns - expected)[mask], as_judged)
        fit = explained_variance(values[mask].cpu().numpy(), returns[mask].cpu().numpy())
        self.logger.record("train/explained_variance", fit)
        text = self.policy.text
        gae = advantages.less_step_means(gae, mask, text.max_turns * text.max_new_tokens)
        return {
            "advantages": advantages.whiten(gae, mask),
            "returns": returns,
            "expected": expected,
            "kl_price": mask * self.kl_coef / advantages.spread(gae[mask]),
        }

    def _is_paid_as_judged(self, batch: Batch) -> bool:
        """If a user's wrapper has changed a reward, the judges cannot say what to expect."""
        rows = zip(batch.episodes, batch.rewards.cpu(), strict=True)
        same = all(torch.equal(torch.tensor(e.rewards), row[: len(e.rewards)]) for e, row in rows)
        return all(processes.gathered([same]))

    def expected_rewards(self, batch: Batch) -> Tensor:
        """The judges' part of V(s): the reward that they expected before each token."""
        expected = torch.zeros_like(batch.rewards)
        for index, sub_env in enumerate(self.sub_envs()):
            if not sub_env.wrapper.credit_every:  # or the prefixes have been paid for already
                rows = [row for row, owner in enumerate(self.owners) if owner == index]
                own = sub_env.wrapper.expected(
                    [batch.episodes[r] for r in rows], self.judge_prefixes
                )
                for row, values in zip(rows, own, strict=True):
                    expected[row, : len(values)] = expected.new_tensor(values)
        return expected

    def _fit_value_unit(self, residuals: Tensor, as_judged: bool) -> None:
        """The value head works in units of its largest target yet, as in PopArt."""
        wrappers = [sub_env.wrapper for sub_env in self.sub_envs()]
        scaled = (
            isinstance(w.scorer, Committee) and not w.text_env.task.turn_env for w in wrappers
        )
        if self.policy.text.rules == 1 or (as_judged and all(scaled)):  # in deviations already
            unit = self.value_unit or 1.0
        else:
            unit = max(self.value_unit, float(advantages.mean(residuals**2).sqrt()), 1e-4)
        if not math.isfinite(unit):
            raise CollabError(NOT_FINITE)
        for parameter in self.policy.value_net.parameters():
            parameter.mul_((self.value_unit or unit) / unit)
        self.value_unit = unit

    def _values(self, expected: Tensor, hidden: Tensor) -> Tensor:
        return expected + (self.value_unit or 1.0) * self.policy.values_of(hidden)[..., 0]

    def extra_losses(
        self, micro: MicroBatch, hidden: Tensor, log_probs: Tensor
    ) -> dict[str, Tensor]:
        targets = micro.batch.targets
        values = self._values(micro.of(targets["expected"]), hidden)
        value_loss = ((values - micro.of(targets["returns"])) / self.value_unit) ** 2
        loss = self.vf_coef * value_loss
        if self._kl_is_dense(micro.batch):
            dense = kl.dense(micro, self.policy.views.trained, hidden, self.policy.sampling)
            loss = loss + micro.of(targets["kl_price"]) * dense
        return {"value_loss": value_loss, "loss": loss}
