"""D4RL's environments, with the dynamics, rewards and episode ends that its data was recorded with."""

from typing import Any

import gymnasium

from rlpipe.envs.sims.robotics import import_robotics

_PREFIX = "rlpipe/D4RL-"
IDS = (_PREFIX,)

ORIGINALS: dict[str, str] = {}
"""For an id here, the environment of another package that it corrects."""


def _register(name: str, entry_point: str, limit: int, *, corrects: str | None = None, **kwargs: Any) -> str:
    env_id = f"{_PREFIX}{name}-v0"
    gymnasium.register(env_id, f"{__name__}.{entry_point}", max_episode_steps=limit, kwargs=kwargs)
    if corrects:
        ORIGINALS[env_id] = corrects
    return env_id


LOCOMOTION = {
    robot.lower(): _register(robot, f"locomotion:{robot}", 1000, corrects=f"{robot}-v4")
    for robot in ("HalfCheetah", "Hopper", "Walker2d", "Ant")
}
ADROIT = {
    thing.lower(): _register(f"Adroit{thing}", "adroit:make", limit, corrects=f"AdroitHand{thing}-v1", thing=thing)
    for thing, limit in {"Pen": 100, "Hammer": 200, "Door": 200, "Relocate": 200}.items()
}
ANTMAZE = {
    maze.lower(): _register(f"AntMaze-{maze}", "mazes:AntMaze", limit, maze=maze.lower())
    for maze, limit in {"UMaze": 700, "Medium": 1000, "Large": 1000}.items()
}
MAZE2D = {
    f"{maze}{kind}".lower(): _register(
        f"Maze2D-{maze}{kind}", "mazes:Maze2D", limit, maze=maze.lower(), dense=bool(kind)
    )
    for maze, limit in {"Open": 150, "UMaze": 300, "Medium": 600, "Large": 800}.items()
    for kind in ("", "-Dense")
}


def make(name: str, **options: Any) -> gymnasium.Env:
    if name in ADROIT.values():
        import_robotics("adroit")
    return gymnasium.make(name, **options)
