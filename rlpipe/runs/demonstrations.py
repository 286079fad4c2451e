"""Record scripted demonstrations into a folder."""

import json
import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from typing import Annotated, Any

import h5py
import numpy as np
from pydantic import Field, PositiveInt

from rlpipe.config.settings import Section, Seed, explained
from rlpipe.envs.make import make_env, simulator_versions
from rlpipe.envs.observing import robot_in
from rlpipe.envs.robot import Robot
from rlpipe.errors import RlpipeError
from rlpipe.files import new_output
from rlpipe.formats import aloha
from rlpipe.progress import progress_bar
from rlpipe.schema import Size
from rlpipe.tasks import TASKS

log = logging.getLogger(__name__)

_MOST_FAILURES = 50
_MARK = "rlpipe_collect"
"""The attribute in which each file says how it was made."""


class DemonstrationSettings(Section):
    task: str
    out: str
    episodes: Annotated[int, Field(gt=0, le=10**6)] = 50
    seed: Seed = 0
    cameras: list[str] | None = None
    image_size: Annotated[list[PositiveInt], Field(min_length=2, max_length=2)] | None = None


def demonstrate(overrides: Mapping[str, Any]) -> tuple[DemonstrationSettings, int, int]:
    """Record the script's successes until there are enough. Return the settings, and the numbers of episodes and tries.

    A task's environments take turns, and each gets `episodes`.

    Episodes that the folder has from the same settings are kept, so a collection that was stopped continues.
    """
    with explained():
        settings = DemonstrationSettings.model_validate(overrides)
    if not (task := TASKS.get(settings.task)) or not task.has_script:
        names = [name for name, each in TASKS.items() if each.has_script and name.startswith("aloha")]
        known = f"{', '.join(names)}, metaworld-*, pointmaze-*, cube-single-play-* and cube-double-play-*"
        raise RlpipeError(f"there is no script for task={settings.task}. These have one: {known}")
    if (folder := Path(settings.out).expanduser()).suffix in (".hdf5", ".h5"):
        raise RlpipeError(f"out={folder} must name a folder: ALOHA keeps one file per episode")
    with ExitStack() as exits:
        envs = [exits.enter_context(make_env(spec)) for spec in ([task.env] if task.env else task.envs)]
        robots = [found for env in envs if (found := robot_in(env))]
        robot = robots[0]
        cameras = robot.frame_sizes(settings.cameras, settings.image_size)
        for camera, size in cameras.items():
            robot.render_camera(camera, size)  # fail before the folder is made
        recipe = {"task": settings.task, "seed": settings.seed, "cameras": cameras, **simulator_versions(robot)}
        paths, tries = [folder / f"episode_{number}.hdf5" for number in range(settings.episodes * len(robots))], 0
        with new_output(folder / "episodes"):  # a lock that leaves no file
            kept = _kept_episodes(folder, paths, recipe)
            for partial in folder.glob(".episode_*.hdf5.part"):
                partial.unlink()
            for path, robot in zip(progress_bar("Collecting", iterable=paths, unit="episode"), cycle(robots)):
                if path in kept:
                    tries = kept[path]
                    continue
                tries, seed, actions = _next_success(robot, settings.seed, tries)
                mark = {_MARK: np.bytes_(json.dumps(recipe | {"tries": tries}))}
                aloha.write(path, actions, _replay(robot, seed, actions, cameras), mark | robot.attributes())
    return settings, len(paths), tries


def _kept_episodes(folder: Path, wanted: Collection[Path], recipe: dict[str, Any]) -> dict[Path, int]:
    """Return the number of tries up to each episode in the folder. Refuse any that this collection would not make."""
    kept, refusal = {}, f"{folder} already holds episodes"
    for path in sorted([*folder.glob("*.hdf5"), *folder.glob("*.h5")]):
        try:
            with h5py.File(path, "r", locking=False) as file:
                made = json.loads(file.attrs[_MARK])
            kept[path] = int(made["tries"])
        except (OSError, KeyError, TypeError, ValueError) as error:
            raise RlpipeError(f"{refusal}, and {path.name} is not from this command. Choose another out") from error
        for name, value in json.loads(json.dumps(recipe)).items():
            if made.get(name) != value:
                raise RlpipeError(f"{refusal} made with {name}={made.get(name)}, not {value}. Choose another out")
    if extra := [path.name for path in kept if path not in wanted]:
        raise RlpipeError(f"{refusal} beyond the {len(wanted)} that are wanted, such as {extra[0]}. Choose another out")
    if kept:
        log.info("Continuing: %s has %d of the %d episodes", folder, len(kept), len(wanted))
    return kept


def _next_success(robot: Robot, seed: int, tries: int) -> tuple[int, int, np.ndarray]:
    """Go on after `tries` tries, without rendering. Return the tries until a success, its start's seed and actions."""
    # Another stream than evaluation's, so that a policy is never scored on the starts that it was shown.
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(1,)))
    starts = rng.integers(2**32, size=tries + _MOST_FAILURES)[tries:].tolist()
    for number, start in enumerate(starts, start=tries + 1):
        if (actions := robot.run_script(start)) is not None:
            return number, start, actions
    raise RlpipeError(f"the script failed {_MOST_FAILURES} times in a row, with {simulator_versions(robot)}")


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
