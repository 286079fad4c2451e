"""The settings that LeRobot reads from `config.json`."""

from dataclasses import dataclass, field
from typing import NoReturn

from lerobot.configs.policies import PreTrainedConfig
from lerobot.configs.types import NormalizationMode

FORMAT = 1
ONLY_ACTS = "this plugin only runs policies. Train them with `rlpipe train`"


@PreTrainedConfig.register_subclass("rlpipe")
@dataclass
class RlpipeConfig(PreTrainedConfig):
    rlpipe_format: int = FORMAT
    checkpoint: str = "last"
    """Which checkpoint of the run to use: last, best or a step."""
    normalization_mapping: dict[str, NormalizationMode] = field(default_factory=dict)
    """It is empty, because the policy has its own normaliser."""

    observation_delta_indices = action_delta_indices = reward_delta_indices = None

    def validate_features(self) -> None:
        if self.rlpipe_format != FORMAT:
            raise ValueError(f"this folder has format {self.rlpipe_format}, which needs a newer lerobot_policy_rlpipe")

    def get_optimizer_preset(self) -> NoReturn:
        raise NotImplementedError(ONLY_ACTS)

    def get_scheduler_preset(self) -> None:
        return None
