"""The names of OGBench's state-based tasks, and the rewards of its single-task ones."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from rlpipe.envs.make import EnvSpec, build_env
from rlpipe.envs.sims.ogbench import GOALS, IDS
from rlpipe.errors import DataError, import_extra
from rlpipe.schema import Recording
from rlpipe.tasks.task import Task

_ADDRESS = "https://rail.eecs.berkeley.edu/datasets/ogbench"
_MAZE, _ARM = ("navigate", "stitch"), ("play", "noisy")
# Each family's step limits by variant, and its kinds of data.
_FAMILIES = {
    "pointmaze": (dict.fromkeys(("medium", "large", "giant", "teleport"), 1000), _MAZE),
    "antmaze": (dict.fromkeys(("medium", "large", "giant", "teleport"), 1000), (*_MAZE, "explore")),
    "humanoidmaze": ({"medium": 2000, "large": 2000, "giant": 4000}, _MAZE),
    "antsoccer": ({"arena": 1000, "medium": 1000}, _MAZE),
    "cube": ({"single": 200, "double": 500, "triple": 1000, "quadruple": 1000}, _ARM),
    "scene": ({"": 750}, _ARM),
    "puzzle": ({"3x3": 500, "4x4": 500, "4x5": 1000, "4x6": 1000}, _ARM),
}


def tasks() -> Iterator[Task]:
    for family, (limits, kinds) in _FAMILIES.items():
        for (variant, limit), kind in product(limits.items(), kinds):
            if (variant, kind) != ("giant", "explore"):
                yield from _of_data_set(f"{family}-{variant}".rstrip("-"), kind, limit)


def _of_data_set(env: str, kind: str, limit: int) -> Iterator[Task]:
    def spec(suffix: str) -> EnvSpec:
        return EnvSpec(f"{IDS[0]}{env}{suffix}-v0")

    task = Task(
        name=f"{env}-{kind}-v0",
        family="ogbench",
        urls=(f"{_ADDRESS}/{env}-{kind}-v0.npz",),
        env=spec(""),
        step_limit=limit,
        terminal_resets=False,
        has_script=env.startswith("pointmaze") or (env in ("cube-single", "cube-double") and kind == "play"),
    )
    yield replace(
        task, envs=tuple(spec(f"-goal{goal}") for goal in GOALS), algo="hiql" if kind not in _ARM else "gciql"
    )
    for suffix in ("-singletask", *(f"-singletask-task{goal}" for goal in GOALS)):
        yield replace(task, name=f"{env}-{kind}{suffix}-v0", env=spec(suffix), relabel=_relabelled, algo="fql")


def _relabelled(task: Task, recording: Recording) -> Recording:
    """Give the rows the task's rewards. Success is a terminal, and the episode goes on after it."""
    if recording.rewards is not None:
        return recording
    assert task.env is not None
    rows = {name: np.asarray(info) for name, info in dict(recording.infos).items()}
    with build_env(task.env) as env:
        env.reset(seed=0)
        simulator = env.get_wrapper_attr("simulator")
        for name in ("qpos", *["button_states"] * hasattr(simulator, "_num_buttons")):
            if name not in rows:
                raise DataError(f"{recording.source} has no {name!r}, from which the rewards of {task.name} follow")
        if rows["qpos"].shape[1:] != (simulator.model.nq,):
            found = f"its 'qpos' has the shape {rows['qpos'].shape}, and the simulator {simulator.model.nq} values"
            raise DataError(f"{recording.source} does not fit {task.name}: {found}")
        import_extra("ogbench.relabel_utils", "ogbench").relabel_dataset(task.env.id, env, rows)
    return replace(recording, rewards=rows["rewards"], terminals=rows["masks"] == 0)
