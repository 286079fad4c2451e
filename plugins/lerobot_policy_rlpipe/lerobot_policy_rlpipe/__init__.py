"""Lets `lerobot-rollout` drive a robot with a policy that rlpipe trained. Importing this registers the type."""

from lerobot_policy_rlpipe.configuration_rlpipe import RlpipeConfig

__all__ = ["RlpipeConfig"]
