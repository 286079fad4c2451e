"""gymnasium-robotics' Adroit hand, with D4RL's rewards and terminals."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from rlpipe.envs.sims.robotics import import_robotics

DROPPED_BELOW = 0.075
_REACH_WEIGHT = 0.1


def make(thing: str, **options: Any) -> gymnasium.Env:
    import_robotics("adroit")
    is_corrected = f"AdroitHand{thing}-v2" in gymnasium.registry
    env = gymnasium.make(f"AdroitHand{thing}-v{2 if is_corrected else 1}", **options).unwrapped
    if thing == "Pen":
        return EndsOnDrop(env)
    return env if is_corrected or options.get("reward_type") == "sparse" else ReachingCosts(env)


class EndsOnDrop(gymnasium.Wrapper, RecordConstructorArgs):
    """Dropping the pen is a terminal."""

    def __init__(self, env: gymnasium.Env) -> None:
        RecordConstructorArgs.__init__(self)
        super().__init__(env)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, _, timeout, info = self.env.step(action)
        height = self.get_wrapper_attr("data").body("Object").xpos[2]
        return observation, reward, bool(height < DROPPED_BELOW), timeout, info


class ReachingCosts(gymnasium.RewardWrapper, RecordConstructorArgs):
    """Subtracts the palm's distance to the handle or the object, which the v1 environments add."""

    def __init__(self, env: gymnasium.Env) -> None:
        RecordConstructorArgs.__init__(self)
        super().__init__(env)

    def reward(self, reward: Any) -> Any:
        env: Any = self.unwrapped
        target = env.data.site("S_handle") if hasattr(env, "handle_site_id") else env.data.body("Object")
        return reward - 2 * _REACH_WEIGHT * np.linalg.norm(env.data.site("S_grasp").xpos - target.xpos)
