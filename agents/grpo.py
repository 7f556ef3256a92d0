"""GRPO: no critic, and each episode is weighed against the others on its problem."""

from torch import Tensor

from collab_rlhf.agents import advantages, diversity, kl
from collab_rlhf.agents.base import TextAgent
from collab_rlhf.agents.batch import Batch, MicroBatch
from collab_rlhf.agents.settings import GRPOSettings


class GRPO(TextAgent):
    """A = (return − the group's mean) / the group's or batch's deviation. KL is in the loss."""

    settings_class = GRPOSettings
    task_table = "grpo"
    scale_rewards: str
    # Where a group's rewards are all equal, this term alone is left, and it brings back variety.
    exploring_kl_coef = 0.03

    def targets(self, batch: Batch) -> dict[str, Tensor]:
        rewards = diversity.less_repeats(batch, self.novelty)
        returns = advantages.returns_by_turn(rewards, batch.turns, batch.mask)
        groups = returns.view(len(returns), -1, self.group_size)
        leads = advantages.less_group_mean(groups)
        if self.scale_rewards == "batch":
            normalised = leads / advantages.spread(leads)
        else:
            normalised = leads / (groups.std(2, keepdim=True) + 1e-4)
        return {"advantages": advantages.per_token(normalised.flatten(1), batch.turns, batch.mask)}

    @property
    def has_extra_loss(self) -> bool:
        """While idle, KL's gradient is only rounding, which Adam would make a full step of."""
        return (
            bool(self.kl_coef and not self.is_idle)
            or type(self).extra_losses is not GRPO.extra_losses
        )

    def extra_losses(
        self, micro: MicroBatch, hidden: Tensor, log_probs: Tensor
    ) -> dict[str, Tensor]:
        if not self.kl_coef:
            return {}
        log_ratios = log_probs - micro.of(micro.batch.reference_log_probs)
        # The estimate grows exponentially on a token that the policy has all but dropped.
        return {"loss": self.kl_coef * kl.k3(log_ratios.clamp(min=-10))}
