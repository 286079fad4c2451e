"""Record point-maze and cube data by OGBench's recipes, in its layout."""

import functools
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from rlpipe.config.settings import Section, Seed, explained
from rlpipe.envs.sims import ogbench as simulators
from rlpipe.errors import RlpipeError, import_extra
from rlpipe.files import new_output
from rlpipe.formats import ogbench
from rlpipe.progress import progress_bar
from rlpipe.tasks import TASKS

Cell = tuple[int, int]
Rows = Iterator[tuple[np.ndarray, np.ndarray, Mapping[str, Any]]]
"""An endless episode: each observation, its action, and the info of that step."""

_MAZE_NOISE, _STITCH_CELLS = 0.5, 4
_SHARE_FOR_VALIDATION = 10


class OGBenchSettings(Section):
    task: str
    out: str
    episodes: Annotated[int, Field(gt=0, le=10**5)] | None = None
    """By default, as many as the official file has."""
    seed: Seed = 0


def collect_ogbench(overrides: Mapping[str, Any]) -> dict[Path, int]:
    """Write a data set and its `-val` twin, and return the number of episodes in each."""
    with explained():
        settings = OGBenchSettings.model_validate(overrides)
    if not TASKS[settings.task].has_script:
        raise RlpipeError(
            f"there is no script for {settings.task}. Of OGBench's, these have one: "
            "pointmaze-*, cube-single-play-* and cube-double-play-*"
        )
    if (target := Path(settings.out).expanduser()).suffix != ".npz":
        raise RlpipeError(f"out={target} must name a file that ends in .npz")
    family, variant, kind, *_ = settings.task.split("-")
    length, usual = (201, 5000) if kind == "stitch" else (2001, 500) if variant == "giant" else (1001, 1000)
    count = settings.episodes or usual
    counts = {target: count, target.with_stem(f"{target.stem}-val"): max(1, count // _SHARE_FOR_VALIDATION)}
    options: dict[str, Any] = {"terminate_at_goal": False, "max_episode_steps": length}
    options |= {"mode": "data_collection"} if family == "cube" else {}
    first, second = map(new_output, counts)
    with first, second, simulators.make(f"ogbench/{family}-{variant}-v0", **options) as env:
        script = functools.partial(_play, env, stacks=variant != "single") if family == "cube" else _Maze(env, kind)
        for stream, (path, episodes) in enumerate(counts.items()):
            ogbench.write(path, _record(script, np.random.default_rng([settings.seed, stream]), episodes, length))
    return counts


def _record(
    script: Callable[[np.random.Generator], Rows], rng: np.random.Generator, episodes: int, length: int
) -> dict[str, np.ndarray]:
    parts = []
    for _ in progress_bar("Collecting", iterable=range(episodes), unit="episode"):
        steps = islice(script(rng), length)
        rows = [(observation, action, info["prev_qpos"], info["prev_qvel"]) for observation, action, info in steps]
        parts.append([np.array(column, np.float32) for column in zip(*rows, strict=True)])
    columns = zip(("observations", "actions", "qpos", "qvel"), zip(*parts, strict=True), strict=True)
    terminals = np.arange(1, episodes * length + 1) % length == 0
    return {name: np.concatenate(each) for name, each in columns} | {"terminals": terminals}


class _Maze:
    """Steers along the shortest path, with noise. `navigate` goes from goal to goal, and `stitch` to one near goal."""

    def __init__(self, env: simulators.Seeded, kind: str) -> None:
        self.env, self.maze, self.stitches = env, env.simulator, kind == "stitch"
        walls = self.maze.maze_map != 0
        self.cells: list[Cell] = [(row, column) for row, column in np.argwhere(~walls).tolist()]
        sides = [(walls[i - 1, j], walls[i + 1, j], walls[i, j - 1], walls[i, j + 1]) for i, j in self.cells]
        corridors = [(True, True, False, False), (False, False, True, True)]
        self.goals = [cell for cell, own in zip(self.cells, sides, strict=True) if own not in corridors]
        self.route = functools.cache(self._route)

    def _route(self, start: Cell, goal: Cell) -> tuple[np.ndarray, np.ndarray]:
        """Return the centre of the next cell, and every cell's distance from the goal."""
        return self.maze.get_oracle_subgoal(self.maze.ij_to_xy(start), self.maze.ij_to_xy(goal))

    def __call__(self, rng: np.random.Generator) -> Rows:
        def one_of(cells: list[Cell]) -> Cell:
            return cells[rng.integers(len(cells))]

        start, goals = one_of(self.cells), self.goals
        if self.stitches:
            goals = [cell for cell in self.cells if self.route(start, start)[1][cell] == _STITCH_CELLS] or [start]
        task = {"init_ij": start, "goal_ij": (goal := one_of(goals))}
        observation, _ = self.env.reset(seed=int(rng.integers(2**32)), options={"task_info": task})
        while True:
            offset = self.route(self.maze.xy_to_ij(observation), goal)[0] - observation
            action = rng.normal(offset / (np.linalg.norm(offset) + 1e-6), _MAZE_NOISE).clip(-1, 1)
            successor, _, _, _, info = self.env.step(action)
            yield observation, action, info
            observation = successor
            if info["success"] and not self.stitches:
                with self.env.own_random_state():
                    self.maze.set_goal(goal_xy=self.maze.add_noise(self.maze.ij_to_xy(goal := one_of(goals))))


def _play(env: simulators.Seeded, rng: np.random.Generator, *, stacks: bool) -> Rows:
    """Move one cube after another to a random place, with the package's own planner."""
    planners = import_extra("ogbench.manipspace.oracles.plan.cube_plan", "ogbench")
    planner, stacking = planners.CubePlanOracle(env=env, noise=0.1, noise_smoothing=0.5), rng.uniform(0, 0.25) * stacks
    observation, info = env.reset(seed=int(rng.integers(2**32)))
    goal = observation, info
    while True:
        with env.own_random_state():
            planner.reset(*goal)
        while not planner.done:
            action = planner.select_action(observation, info).clip(-1, 1)
            successor, _, _, _, info = env.step(action)
            yield observation, action, info
            observation = successor
        goal = env.simulator.set_new_target(p_stack=stacking)
