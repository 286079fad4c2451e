"""LeRobot's usual steps around a policy. With no statistics, they only rename, batch and move tensors."""

from typing import Any

from lerobot.processor import make_default_pre_post_processors

from lerobot_policy_rlpipe.configuration_rlpipe import RlpipeConfig


def make_rlpipe_pre_post_processors(config: RlpipeConfig, dataset_stats: Any = None) -> tuple[Any, Any]:
    return make_default_pre_post_processors(config)
