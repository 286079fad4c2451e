"""gymnasium-robotics: the Adroit hand, the mazes, the kitchen and Fetch."""

from typing import Any

import gymnasium

from rlpipe.errors import import_extra

_FETCH = ("FetchReach", "FetchPush", "FetchSlide", "FetchPickAndPlace")
IDS = ("AdroitHand", "AntMaze_", "PointMaze_", "FrankaKitchen", *_FETCH)


def make(name: str, **options: Any) -> gymnasium.Env:
    import_extra("gymnasium_robotics", "adroit")
    return gymnasium.make(name, **options)
