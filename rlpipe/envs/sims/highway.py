"""highway-env, with a crash as the only terminal on an open road."""

from typing import Any

import gymnasium

from rlpipe.errors import import_extra

_ROADS = ("highway", "merge", "roundabout", "intersection", "exit", "two-way", "u-turn", "racetrack", "parking")
IDS = ("highway_env:", *(f"{road}-" for road in _ROADS))


def make(name: str, **options: Any) -> gymnasium.Env:
    import_extra("highway_env", "highway")
    return Highway(gymnasium.make(name, **options))


class Highway(gymnasium.Wrapper):
    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminal, timeout, info = self.env.step(action)
        crashed = bool(info.get("crashed"))
        # Merging has no clock: it stops where the road does, and calls that the end of the task.
        if type(self.unwrapped).__module__.endswith("merge_env") and terminal and not crashed:
            terminal, timeout = False, True
        return observation, reward, bool(terminal) or crashed, bool(timeout), info
