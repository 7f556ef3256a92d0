"""The environment, its reward wrapper, and tasks with their prompts and scores."""

from collab_rlhf.envs.factory import make_env
from collab_rlhf.envs.reward_wrapper import RewardWrapper
from collab_rlhf.envs.spaces import TextSpec, TokenSpace
from collab_rlhf.envs.tasks import Task, load_task
from collab_rlhf.envs.text_env import TextEnv

__all__ = ["RewardWrapper", "Task", "TextEnv", "TextSpec", "TokenSpace", "load_task", "make_env"]
