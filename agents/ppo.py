"""PPO on whole responses."""

from stable_baselines3.common.utils import explained_variance
from torch import Tensor

from collab_rlhf.agents import maths
from collab_rlhf.agents.base import TextAgent
from collab_rlhf.agents.rollout import Piece, Rollout
from collab_rlhf.agents.settings import PPOSettings


class TextPPO(TextAgent):
    """PPO with a value head, token-level GAE, and the KL penalty in each token's reward."""

    settings_class = PPOSettings

    def targets(self, rollout: Rollout) -> dict[str, Tensor]:
        mask = rollout.mask
        rewards = rollout.rewards - self.kl_coef * rollout.log_ratios
        values = self.policy.values_of(rollout.written.hidden)[..., 0]
        advantages = maths.gae(rewards, values, mask, self.gamma, self.gae_lambda)
        returns = (advantages + values) * mask
        fit = explained_variance(values[mask].cpu().numpy(), returns[mask].cpu().numpy())
        self.logger.record("train/explained_variance", fit)
        return {"advantages": maths.whiten(advantages, mask), "returns": returns}

    def extra_losses(self, piece: Piece, hidden: Tensor, log_probs: Tensor) -> dict[str, Tensor]:
        values = self.policy.values_of(hidden)[..., 0]
        value_loss = (values - piece.of(self.rollout.targets["returns"])) ** 2
        return {"value_loss": value_loss, "loss": self.vf_coef * value_loss}
