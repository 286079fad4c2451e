"""The presets for D4RL's tasks, against the values in CORL's `configs/offline/` and in the code of IQL's authors."""

from fnmatch import filter as matching
from itertools import product

import pytest
import yaml

from helpers import ALGORITHMS, compose_once
from rlpipe.config.compose import CONFIG_FOLDER, FINETUNING, TABLE, compose, defaults, dotted
from rlpipe.tasks import TASKS

ROBOTS, HANDS = ("halfcheetah", "hopper", "walker2d"), ("pen", "door", "hammer", "relocate")
QUALITIES = ("random", "medium", "expert", "medium-replay", "medium-expert", "full-replay")
MAZES = ("umaze", "umaze-diverse", "medium-play", "medium-diverse", "large-play", "large-diverse")
LOCOMOTION = [f"{robot}-{quality}-v2" for robot, quality in product(ROBOTS, QUALITIES)]
ANTMAZE = [f"antmaze-{maze}-v2" for maze in MAZES]
MAZE2D = [f"maze2d-{maze}-v1" for maze in ("umaze", "medium", "large")]
ADROIT = [f"{hand}-{quality}-v1" for hand, quality in product(HANDS, ("human", "cloned", "expert"))]
EVERY = LOCOMOTION + ANTMAZE + MAZE2D + ADROIT


def by_family(locomotion, antmaze, maze2d, adroit, **exceptions):
    families = [(LOCOMOTION, locomotion), (ANTMAZE, antmaze), (MAZE2D, maze2d), (ADROIT, adroit)]
    values = {task: value for tasks, value in families for task in tasks}
    return values | {f"{task.replace('_', '-')}-v2": value for task, value in exceptions.items()}


def everywhere(value):
    return dict.fromkeys(EVERY, value)


def settings(algo, names):
    """Return the values on each task. A name without a section is one of the algorithm's."""
    keys = [name if "." in name else f"algo.{name}" for name in names.split()]
    return {task: tuple(map(defaults(algo, task).__getitem__, keys)) for task in EVERY}


REBRAC_WEIGHTS = [
    *[(0.001, 0.1), (0.001, 0.01), (0.01, 0.01), (0.01, 0.001), (0.01, 0.1), (0.001, 0.1)],  # halfcheetah
    *[(0.001, 0.01), (0.01, 0.01), (0.1, 0.1), (0.05, 0.5), (0.1, 0.01), (0.01, 0.01)],  # hopper
    *[(0.01, 0), (0.05, 0.1), (0.01, 0.5), (0.05, 0.01), (0.01, 0.01), (0.01, 0.01)],  # walker2d
    *[(0.003, 0.002), (0.003, 0.001), (0.001, 0.0005), (0.001, 0), (0.002, 0.001), (0.002, 0.002)],  # antmaze
    *[(0.003, 0.001)] * 3,  # maze2d
    *[(0.1, 0.5), (0.05, 0.5), (0.01, 0.01)],  # pen
    *[(0.1, 0.1), (0.01, 0.1), (0.05, 0.01)],  # door
    *[(0.01, 0.5), (0.1, 0.5), (0.01, 0.01)],  # hammer
    *[(0.1, 0.01), (0.1, 0.01), (0.05, 0.01)],  # relocate
]
DT_RETURNS = dict(zip((*ROBOTS, "antmaze", "maze2d"), (12000, 3600, 5000, 1, 280), strict=True))
DT_RETURNS |= dict(zip(HANDS, (3100, 2900, 12800, 4300), strict=True))

PUBLISHED = {
    "bc: hidden lr train.batch_size train.steps": everywhere(([256, 256], 3e-4, 256, 10**6)),
    "bc: eval.episodes": by_family((10,), (100,), (100,), (10,)),
    "bc_best: data.best_fraction data.best_discount": everywhere((0.1, 1)),
    "iql: hidden actor_lr critic_lr value_lr discount max_weight": everywhere(([256] * 2, 3e-4, 3e-4, 3e-4, 0.99, 100)),
    "iql: expectile beta tau deterministic return_span reward_shift actor_dropout": by_family(
        (0.7, 3, 0.005, False, None, 0, 0),
        (0.9, 10, 0.005, False, None, -1, 0),
        (0.7, 3, 0.005, False, None, 0, 0),
        (0.8, 3, 0.005, False, None, 0, 0.1),
        hopper_medium=(0.7, 3, 0.001, True, 1000, 0, 0),
        hopper_medium_replay=(0.7, 3, 0.001, True, 1000, 0, 0),
        hopper_medium_expert=(0.5, 6, 0.005, False, None, 0, 0),
    ),
    "td3_bc: alpha policy_noise noise_clip policy_delay tau return_span": everywhere((2.5, 0.2, 0.5, 2, 0.005, None)),
    "td3_bc: reward_shift": by_family((0,), (-1,), (0,), (0,)),
    "awac: hidden actor_lr critic_lr tau max_weight": everywhere(([256] * 3, 3e-4, 3e-4, 0.005, 100)),
    "awac: temperature reward_shift": by_family((0.3333, 0), (0.1, -1), (0.1, 0), (0.1, 0)),
    "cql: alpha actor_lr target_gap return_span": by_family(
        (10, 3e-5, None, None),
        (5, 1e-4, 0.8, None),
        (10, 3e-5, 5, None),
        (1, 1e-4, None, None),
        hopper_medium=(10, 3e-5, None, 1000),
    ),
    "cql: hidden backup_samples gap_floor normalize reward_scale reward_shift": (
        everywhere(([256] * 3, 1, None, True, 1, 0)) | dict.fromkeys(ANTMAZE, ([256] * 5, 10, -200, False, 10, -5))
    ),
    "rebrac: actor_beta critic_beta": dict(zip(EVERY, REBRAC_WEIGHTS, strict=True)),
    "rebrac: actor_lr critic_lr train.batch_size discount reward_scale": by_family(
        (1e-3, 1e-3, 1024, 0.99, 1), (3e-4, 5e-5, 256, 0.999, 100), *[(3e-4, 3e-4, 256, 0.99, 1)] * 2
    ),
    "dt: lr train.batch_size reward_scale": by_family((8e-4, 4096, 0.001), (1e-4, 64, 1), *[(8e-4, 4096, 1)] * 2),
    "dt: train.steps warmup clip context eval.episodes": everywhere((100_000, 10_000, 0.25, 20, 100)),
    "dt: target_return": {task: (DT_RETURNS[task.partition("-")[0]],) for task in EVERY},
}


@pytest.mark.parametrize("row", PUBLISHED)
def test_the_presets_are_the_published_settings(row):
    assert settings(*row.split(":")) == PUBLISHED[row]


def test_iql_has_its_authors_settings_in_the_kitchen():
    found = defaults("iql", "kitchen-mixed-v0")
    assert (found["algo.expectile"], found["algo.beta"], found["algo.actor_dropout"]) == (0.7, 0.5, 0.1)


@pytest.mark.parametrize(("algo", "task"), [("rebrac", "door-human-v1"), ("dt", "maze2d-large-v1")])
def test_hydra_gives_a_run_those_settings(algo, task):
    composed = dotted(compose([f"algo={algo}", f"task={task}"]).model_dump())
    differing = {key for key, value in defaults(algo, task).items() if composed[key] != value}
    assert differing <= {"task", "env.id", "eval.max_steps", "online.max_steps"}


@pytest.mark.heavy
def test_every_preset_reaches_a_task_and_sets_known_settings():
    for algo_pattern, entries in yaml.safe_load((CONFIG_FOLDER / "presets.yaml").read_text()).items():
        algo = "iql" if algo_pattern == "*" else matching(ALGORITHMS, algo_pattern)[0]
        known = dotted(compose_once(["task=custom", f"algo={algo}"]).model_dump()).keys()
        for task_pattern, changes in entries.items():
            tasks = matching(TASKS, task_pattern) or [name for name in TASKS if TASKS[name].family == task_pattern]
            tasks = [task_pattern] if task_pattern in ("*", TABLE, FINETUNING) else tasks
            assert any(dotted(changes).items() <= defaults(algo, task).items() for task in reversed(tasks))
            assert dotted(changes).keys() <= known
