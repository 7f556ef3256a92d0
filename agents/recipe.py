"""The defaults that suit a job, from its model and its reward. docs/defaults.md measures them."""

import math
from collections.abc import Mapping
from typing import Any

from collab_rlhf import processes
from collab_rlhf.envs import RewardWrapper
from collab_rlhf.models import loading
from collab_rlhf.models.backbone import find_blocks
from collab_rlhf.models.quantization import is_quantized
from collab_rlhf.rewards import Committee
from collab_rlhf.settings import setting_names

Settings = dict[str, Any]

MIN_BLOCKS = 4
MAX_WEIGHTS = 250_000_000  # trained in full, which takes 16 bytes each
LORA_RANK = 16
SAMPLED_SOFTMAX_FROM = 4096  # tokens in the vocabulary

# A reward that checks an answer cannot be fooled, so no KL target holds the policy back. It takes
# one step a rollout, since a policy that settles early on a wrong answer never tries another.
VERIFIABLE: Settings = {"batch_size": 64, "rate_scale": 0.6}
LEARNT: Settings = {"rate_scale": 0.7, "decay_episodes": 3000, "kl_coef": 0.05, "kl_target": 17.0}
CRITIC: Settings = {"gae_lambda": 0.88, "judge_prefixes": 6, "dense_kl": True}
DIVERSITY_TARGET = 0.65
# The default on the left gives way to any of the settings on the right.
GIVES_WAY = {
    "kl_target": ["kl_coef"],
    "diversity_target": ["novelty"],
    "decay_episodes": ["learning_rate", "decay_steps"],
}


def agent_settings(wrapper: RewardWrapper, algorithm: Any, given: Mapping[str, Any]) -> Settings:
    """The recipe, and over it what a task and the user have `given`."""
    settings_class, text = algorithm.settings_class, wrapper.text_env.text
    is_scaled = isinstance(wrapper.scorer, Committee)
    if wrapper.is_verifiable:
        recipe = VERIFIABLE | {"kl_coef": algorithm.exploring_kl_coef}
        # The user's units say how far a rare success outweighs a near miss.
        recipe["scale_rewards"] = "group" if is_scaled else "batch"
    else:
        recipe = LEARNT | CRITIC
        # Unless a guard asks for it, not under a lone model, which lets variety buy nonsense.
        if is_scaled and (len(wrapper.scorer.judges()) > 1 or wrapper.text_env.task.guards):
            recipe["diversity_target"] = DIVERSITY_TARGET
    if text.vocabulary >= SAMPLED_SOFTMAX_FROM:
        recipe["softmax_samples"] = 64
    if given.get("kl_target") is not None:
        recipe["kl_coef"] = LEARNT["kl_coef"]
    known = setting_names(settings_class)
    settings = {
        name: value
        for name, value in recipe.items()
        if name in known
        and not any(given.get(other) is not None for other in GIVES_WAY.get(name, ()))
    }
    group = given.get("group_size", settings_class.group_size)
    if isinstance(group, int) and group > 0:  # any other is refused with the rest
        unit = group * processes.count()
        settings["n_episodes"] = unit * math.ceil(settings_class.n_episodes / unit)
    return settings | dict(given)


def policy_settings(model: str, given: Mapping[str, Any]) -> Settings:
    """The top third of the blocks or, where that is large, LoRA on them all."""
    model = loading.canonical(given.get("model") or model)
    if given.get("lora_rank"):
        return dict(given)
    if given.get("load_in_4bit") or is_quantized(loading.load_config(model)):
        return {"lora_rank": LORA_RANK} | dict(given)
    if given.get("train_blocks"):
        return dict(given)
    blocks = list(find_blocks(loading.load_outline(model)))
    top = blocks[-max(MIN_BLOCKS, len(blocks) // 3) :]
    is_large = sum(weight.numel() for block in top for weight in block.parameters()) > MAX_WEIGHTS
    if is_large and "lora_rank" not in given and not processes.are_sharded():
        return dict(given) | {"lora_rank": LORA_RANK}
    return dict(given) | {"train_blocks": len(top)}
