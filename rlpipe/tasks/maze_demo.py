"""The `maze2d-demo` data set: a ball that wanders through a maze, with no regard to the goal."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.envs.make import make_env
from rlpipe.formats import d4rl
from rlpipe.progress import progress_bar
from rlpipe.tasks.demo import COLUMNS
from rlpipe.tasks.table import TASKS

# Another recipe needs a new name, so that runs on the old file can still resume.
FILE_NAME = "maze2d-demo-1.hdf5"
EPISODES = 200

_NEIGHBOURS = np.array([(1, 0), (-1, 0), (0, 1), (0, -1)])

Row = tuple[np.ndarray, np.ndarray, float, np.ndarray, bool]


def collect(target: Path) -> None:
    task, rng, rows = TASKS["maze2d-demo"], np.random.default_rng(0), list[tuple[object, ...]]()
    assert task.env and task.step_limit
    limit = task.step_limit
    with make_env(task.env) as env:
        for seed in progress_bar("Collecting", iterable=range(EPISODES), unit="episode"):
            steps = islice(wander(env.unwrapped, env.reset(seed=seed)[0], limit, rng), limit)
            rows += [(*row[:4], False, number == limit) for number, row in enumerate(steps, start=1)]
    columns = zip(COLUMNS, zip(*rows, strict=True), strict=True)
    d4rl.write(
        target, [{name: np.array(column, bool if name in COLUMNS[4:] else np.float32) for name, column in columns}], {}
    )


def wander(maze: Any, observation: np.ndarray, patience: int, rng: np.random.Generator) -> Iterator[Row]:
    """Drive to one random cell after another, as D4RL's noisy controller does. The flag marks each trip's last row."""
    while True:
        target = rng.choice(np.argwhere(~maze.walls))
        path = _shortest_path(maze.walls, observation[:2].round().astype(int), target)
        waypoints = [cell - rng.uniform(0, 0.2, 2) for cell in path[1:-1]] + [target]
        for step in range(1, patience + 1):
            offset = waypoints[0] - observation[:2]
            action = ((10 * offset - observation[2:]).clip(-1, 1) + rng.normal(0, 0.5, 2)).clip(-1, 1)
            waypoints = waypoints[int(np.linalg.norm(offset) < 0.1) :]
            successor, reward, *_ = maze.step(action)
            yield observation, action, reward, successor, not waypoints or step == patience
            observation = successor
            if not waypoints:
                break


def _shortest_path(walls: np.ndarray, start: np.ndarray, target: np.ndarray) -> list[np.ndarray]:
    paths, seen = [[start]], {tuple(start)}
    while ((path := paths.pop(0))[-1] != target).any():
        for cell in path[-1] + _NEIGHBOURS:
            if not walls[tuple(cell)] and tuple(cell) not in seen:
                seen.add(tuple(cell))
                paths.append([*path, cell])
    return path
