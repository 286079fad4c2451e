"""gymnasium-robotics: the Adroit hand, the mazes, the kitchen and Fetch."""

import io
import sys
from contextlib import ExitStack, redirect_stderr
from typing import Any

import gymnasium

from rlpipe.errors import import_extra

_FETCH = ("FetchReach", "FetchPush", "FetchSlide", "FetchPickAndPlace")
IDS = ("AdroitHand", "AntMaze_", "PointMaze_", "FrankaKitchen", *_FETCH)


def import_robotics(extra: str) -> None:
    with redirect_stderr(io.StringIO()):  # it prints a notice about Adroit's rewards, whatever is made
        import_extra("gymnasium_robotics", extra)


def make(name: str, **options: Any) -> gymnasium.Env:
    import_robotics("adroit")
    with ExitStack() as exits:
        # The d4rl package installs mujoco-py, whose import fails without MuJoCo 2.1. Only Fetch's v1 uses it.
        if not name.endswith("-v1") and "mujoco_py" not in sys.modules:
            sys.modules["mujoco_py"] = None  # type: ignore[assignment]
            exits.callback(sys.modules.pop, "mujoco_py")
        return gymnasium.make(name, **options)
