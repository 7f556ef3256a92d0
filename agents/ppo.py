"""PPO on whole responses."""

import torch
from stable_baselines3.common.utils import explained_variance
from torch import Tensor

from collab_rlhf import processes
from collab_rlhf.agents import dense_kl, maths
from collab_rlhf.agents.base import TextAgent
from collab_rlhf.agents.replay import lanes_of
from collab_rlhf.agents.rollout import Piece, Rollout
from collab_rlhf.agents.settings import PPOSettings


class TextPPO(TextAgent):
    """PPO with token-level GAE, and the KL penalty in each token's reward."""

    settings_class = PPOSettings
    task_table = "ppo"
    judge_prefixes: int
    novelty: float
    dense_kl: bool

    @property
    def _kl_is_dense(self) -> bool:
        return self.dense_kl and self.rollout.reference_draws.shape[-1] > 1

    def targets(self, rollout: Rollout) -> dict[str, Tensor]:
        mask, expected = rollout.mask, self.expected_rewards(rollout)
        kl = rollout.log_ratios
        if self._kl_is_dense:  # the loss has a position's own KL, so a token answers for the next
            kl = torch.nn.functional.pad(dense_kl.at_sampling(rollout)[:, 1:], (0, 1))
        rewards = rollout.rewards - self.kl_coef * kl
        if self.novelty:
            rewards -= self.novelty * maths.bigram_log_counts(rollout.written.responses)
        values = expected + self.policy.values_of(rollout.written.hidden)[..., 0]
        advantages = maths.gae(rewards, values, mask, self.gamma, self.gae_lambda)
        returns = (advantages + values) * mask
        fit = explained_variance(values[mask].cpu().numpy(), returns[mask].cpu().numpy())
        self.logger.record("train/explained_variance", fit)
        advantages = maths.less_step_means(advantages, mask, self.policy.text.max_new_tokens)
        return {
            "advantages": maths.whiten(advantages, mask),
            "returns": returns,
            "expected": expected,
            "kl_price": mask * self.kl_coef / maths.spread(advantages[mask]),
        }

    def expected_rewards(self, rollout: Rollout) -> Tensor:
        """The judges' part of the critic: the reward that they expected before each token.

        It lets a token answer for its own effect on a judge. The value head learns the rest.
        """
        assert self.env is not None
        wrapper, expected = lanes_of(self.env)[0].wrapper, torch.zeros_like(rollout.rewards)
        if wrapper.credit_every:  # then the environment has paid for the prefixes itself
            return expected
        rows = [row for row, info in enumerate(rollout.endings) if "verdict" in info]
        endings = [rollout.endings[row] for row in rows]
        if not (scores := processes.gathered([info["scores"] for info in endings])):
            return expected
        if rows:
            openings = [rollout.openings[row] for row in rows]
            own = wrapper.expected(openings, endings, self.judge_prefixes, scores)
            expected[rows, : own.shape[1]] = expected.new_tensor(own)
        # A user's wrapper may have scaled the reward, or turned it over.
        judged = expected.new_tensor([info["verdict"].score for info in endings])
        slope, intercept = maths.line_through(judged, rollout.rewards[rows].sum(1))
        return slope * expected + intercept

    def extra_losses(self, piece: Piece, hidden: Tensor, log_probs: Tensor) -> dict[str, Tensor]:
        targets = self.rollout.targets
        values = piece.of(targets["expected"]) + self.policy.values_of(hidden)[..., 0]
        value_loss = (values - piece.of(targets["returns"])) ** 2
        loss = self.vf_coef * value_loss
        if self._kl_is_dense:
            view, sampling = self.policy.views.trained, self.policy.sampling
            kl = dense_kl.now(self.rollout, piece, view, hidden, sampling)
            loss = loss + piece.of(targets["kl_price"]) * kl
        return {"value_loss": value_loss, "loss": loss}
