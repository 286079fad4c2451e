"""An rlpipe policy behind LeRobot's interface."""

from pathlib import Path
from typing import Any, NoReturn

import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.policies.pretrained import PreTrainedPolicy
from torch import Tensor

import rlpipe
from lerobot_policy_rlpipe.configuration_rlpipe import ONLY_ACTS, RlpipeConfig


class RlpipePolicy(PreTrainedPolicy):
    name, config_class = "rlpipe", RlpipeConfig

    def __init__(self, config: RlpipeConfig, policy: Any = None, **_: Any) -> None:
        if policy is None:
            raise NotImplementedError(ONLY_ACTS)
        super().__init__(config)
        config.validate_features()
        self.policy = policy

    @classmethod
    def from_pretrained(cls, pretrained_name_or_path: str | Path, *, config: Any = None, **_: Any) -> "RlpipePolicy":
        """Load the run in whose folder LeRobot's files stand."""
        config = config or PreTrainedConfig.from_pretrained(pretrained_name_or_path)
        policy = rlpipe.load_policy(Path(pretrained_name_or_path).resolve().parent, config.checkpoint)
        return cls(config, policy).to(config.device).eval()

    def reset(self) -> None:
        self.policy.reset()

    def select_action(self, batch: dict[str, Any], **_: Any) -> Tensor:
        return torch.from_numpy(self.policy.act(_observation(batch)))

    def supports_rtc(self) -> bool:
        return self.policy.chunk_length > 1

    def predict_action_chunk(
        self, batch: dict[str, Any], inference_delay: int = 0, prev_chunk_left_over: Tensor | None = None, **_: Any
    ) -> Tensor:
        if len(next(value for name, value in batch.items() if name.startswith("observation."))) != 1:
            raise ValueError("an rlpipe policy plans a chunk for one robot at a time")
        previous = [] if prev_chunk_left_over is None else prev_chunk_left_over.flatten(0, -2).tolist()
        while previous and not any(previous[-1]):  # LeRobot pads with zeros, which are joint positions here
            previous.pop()
        observation = {
            name: value if isinstance(value, str) else value[0] for name, value in _observation(batch).items()
        }
        delay = min(inference_delay or 0, len(previous))
        return torch.from_numpy(self.policy.predict_action_chunk(observation, previous=previous, delay=delay))[None]

    def forward(self, batch: dict[str, Tensor]) -> NoReturn:
        raise NotImplementedError(ONLY_ACTS)

    def get_optim_params(self) -> NoReturn:
        raise NotImplementedError(ONLY_ACTS)


def _observation(batch: dict[str, Any]) -> dict[str, Any]:
    """Without `--task`, LeRobot gives an empty one."""
    task = {"task": batch["task"]} if any(batch.get("task") or ()) else {}
    return {name: value for name, value in batch.items() if name.startswith("observation.")} | task
