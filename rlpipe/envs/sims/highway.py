"""highway-env, with a crash as the only terminal on an open road."""

from typing import Any

import gymnasium

IDS = ("highway-", "merge-", "roundabout-", "intersection-", "exit-", "two-way-", "u-turn-", "racetrack-", "parking-")


class Highway(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        # Merging has no clock: it stops where the road does, and calls that the end of the task.
        self.road_runs_out = type(env.unwrapped).__module__.endswith("merge_env")

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminal, timeout, info = self.env.step(action)
        crashed = bool(info.get("crashed"))
        if self.road_runs_out and terminal and not crashed:
            terminal, timeout = False, True
        return observation, reward, bool(terminal) or crashed, bool(timeout), info
