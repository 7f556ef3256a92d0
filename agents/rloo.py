"""RLOO: REINFORCE, with the other episodes on the same problem as its baseline."""

from torch import Tensor

from collab_rlhf.agents import advantages, diversity
from collab_rlhf.agents.base import TextAgent
from collab_rlhf.agents.batch import Batch
from collab_rlhf.agents.settings import GroupSettings


class RLOO(TextAgent):
    """A = return − the mean of the group's other returns. KL is part of each return."""

    settings_class = GroupSettings
    task_table = "rloo"

    def targets(self, batch: Batch) -> dict[str, Tensor]:
        rewards = diversity.less_repeats(batch, self.novelty)
        rewards = rewards - (self.kl_coef and self.kl_coef * batch.log_ratios)
        returns = advantages.returns_by_turn(rewards, batch.turns, batch.mask)
        groups = returns.view(len(returns), -1, self.group_size)
        leads = advantages.less_group_mean(groups) * self.group_size / (self.group_size - 1)
        return {"advantages": advantages.per_token(leads.flatten(1), batch.turns, batch.mask)}
