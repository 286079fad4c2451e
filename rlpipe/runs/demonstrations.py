"""Record scripted demonstrations into a folder."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveInt

from rlpipe.config.settings import Section, Seed, explained
from rlpipe.envs.make import EnvSpec, make_env
from rlpipe.envs.observing import robot_in
from rlpipe.envs.sims.aloha import Aloha
from rlpipe.envs.sims.aloha_script import SUCCESS, Script
from rlpipe.errors import RlpipeError
from rlpipe.formats import aloha
from rlpipe.images import choose_cameras
from rlpipe.progress import progress_bar
from rlpipe.runs.folder import locked
from rlpipe.tasks.table import ALOHA_ENVS

_JOBS = {f"aloha_sim_{job}_scripted": job for job in ALOHA_ENVS}
_MOST_FAILURES_IN_A_ROW = 50


class DemonstrationSettings(Section):
    task: str
    out: str
    episodes: PositiveInt = 50
    seed: Seed = 0
    cameras: list[str] = ["top"]  # noqa: RUF012
    image_size: Annotated[list[PositiveInt], Field(min_length=2, max_length=2)] = [480, 640]  # noqa: RUF012


def demonstrate(overrides: Mapping[str, Any]) -> tuple[DemonstrationSettings, int]:
    """Record successes until there are enough. Return the settings, and the number of tries."""
    with explained():
        request = DemonstrationSettings.model_validate(overrides)
    if request.task not in _JOBS:
        raise RlpipeError(f"there is no script for task={request.task}. These have one: {', '.join(_JOBS)}")
    job, folder = _JOBS[request.task], Path(request.out).expanduser()
    if folder.suffix in (".hdf5", ".h5"):
        raise RlpipeError(f"out={folder} must name a folder: ALOHA keeps one file per episode")
    with ExitStack() as stack:
        robot = robot_in(stack.enter_context(make_env(EnvSpec(ALOHA_ENVS[job]))))
        assert isinstance(robot, Aloha)
        for camera in choose_cameras(robot.cameras, request.cameras, request.task):
            robot.render_camera(camera, _size(request))  # refuse before the folder is made
        stack.enter_context(locked(folder))
        if any(folder.glob("*.hdf5")):
            raise RlpipeError(f"{folder} already holds episodes. Choose another out")
        successes = _successes(robot, Script(job), request.seed)
        for number in progress_bar("Collecting", iterable=range(request.episodes), unit="episode"):
            tries, seed, actions = next(successes)
            aloha.write(folder / f"episode_{number}.hdf5", actions, _replay(robot, seed, actions, request))
    return request, tries


def _successes(robot: Aloha, script: Script, seed: int) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield the tries so far, the start's seed and the actions. Nothing is rendered, so a failure costs little."""
    # Another stream than evaluation's, so that a policy is never scored on the starts that it was shown.
    starts = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(1,)))
    tries = failures = 0
    while failures < _MOST_FAILURES_IN_A_ROW:
        start, tries = int(starts.integers(2**32)), tries + 1
        actions = script.actions(robot.reset(seed=start)[0]["environment_state"])
        # The last reward decides: a finger that brushes the object can score for a moment.
        if [robot.step(action)[1] for action in actions][-1] == SUCCESS:
            failures = 0
            yield tries, start, actions
        else:
            failures += 1
    raise RlpipeError(f"the script failed {failures} times in a row. It is made for MuJoCo 3.8 and gym-aloha 0.1.5")


def _replay(
    robot: Aloha, seed: int, actions: np.ndarray, request: DemonstrationSettings
) -> Iterator[dict[str, np.ndarray]]:
    observation, _ = robot.reset(seed=seed)
    for action in actions:
        yield {
            "qpos": observation["state"],
            "qvel": robot.task.get_qvel(robot.physics),
            "env_state": observation["environment_state"],
            **{f"images/{camera}": robot.render_camera(camera, _size(request)) for camera in request.cameras},
        }
        observation = robot.step(action)[0]


def _size(request: DemonstrationSettings) -> tuple[int, int]:
    return request.image_size[0], request.image_size[1]
