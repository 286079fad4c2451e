"""Record scripted demonstrations into a folder."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveInt

from rlpipe.config.settings import Section, Seed, explained
from rlpipe.envs.make import make_env, simulator_versions
from rlpipe.envs.observing import robot_in
from rlpipe.envs.robot import Robot
from rlpipe.errors import RlpipeError
from rlpipe.formats import aloha
from rlpipe.images import choose_cameras
from rlpipe.progress import progress_bar
from rlpipe.runs.folder import locked
from rlpipe.schema import Size
from rlpipe.tasks import TASKS

_MOST_FAILURES_IN_A_ROW = 50


class DemonstrationSettings(Section):
    task: str
    out: str
    episodes: PositiveInt = 50
    seed: Seed = 0
    cameras: list[str] | None = None
    image_size: Annotated[list[PositiveInt], Field(min_length=2, max_length=2)] | None = None


def demonstrate(overrides: Mapping[str, Any]) -> tuple[DemonstrationSettings, int]:
    """Record successes until there are enough. Return the settings, and the number of tries."""
    with explained():
        settings = DemonstrationSettings.model_validate(overrides)
    specs = {name: task.env for name, task in TASKS.items() if task.env and task.has_script}
    if settings.task not in specs:
        raise RlpipeError(f"there is no script for task={settings.task}. These have one: {', '.join(specs)}")
    if (folder := Path(settings.out).expanduser()).suffix in (".hdf5", ".h5"):
        raise RlpipeError(f"out={folder} must name a folder: ALOHA keeps one file per episode")
    with ExitStack() as stack:
        robot = robot_in(stack.enter_context(make_env(specs[settings.task])))
        assert robot is not None
        height, width = settings.image_size or robot.image_size
        wanted = [robot.main_camera] if settings.cameras is None else settings.cameras
        cameras = dict.fromkeys(choose_cameras(robot.cameras, wanted, settings.task), (height, width))
        for camera, size in cameras.items():
            robot.render_camera(camera, size)  # fail before the folder is made
        stack.enter_context(locked(folder))
        if any(folder.glob("*.hdf5")):
            raise RlpipeError(f"{folder} already holds episodes. Choose another out")
        successes = _successes(robot, settings.seed)
        for number in progress_bar("Collecting", iterable=range(settings.episodes), unit="episode"):
            tries, seed, actions = next(successes)
            aloha.write(folder / f"episode_{number}.hdf5", actions, _replay(robot, seed, actions, cameras))
    return settings, tries


def _successes(robot: Robot, seed: int) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield the tries so far, the start's seed and the actions. Nothing is rendered, so a failure costs little."""
    # Another stream than evaluation's, so that a policy is never scored on the starts that it was shown.
    starts = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(1,)))
    tries = failures = 0
    while failures < _MOST_FAILURES_IN_A_ROW:
        start, tries, failures = int(starts.integers(2**32)), tries + 1, failures + 1
        if (actions := robot.run_script(start)) is not None:
            failures = 0
            yield tries, start, actions
    raise RlpipeError(f"the script failed {failures} times in a row, with the versions {simulator_versions(robot)}")


def _replay(robot: Robot, seed: int, actions: np.ndarray, cameras: Mapping[str, Size]) -> Iterator[dict[str, Any]]:
    observation, _ = robot.reset(seed=seed)
    for action in actions:
        frames = {f"images/{camera}": robot.render_camera(camera, size) for camera, size in cameras.items()}
        yield (
            {"qpos": observation["state"], "env_state": observation["environment_state"]}
            | robot.extra_columns()
            | frames
        )
        observation = robot.step(action)[0]
