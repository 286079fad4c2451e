"""Every named task: where its data is, where it is evaluated, and how it is scored."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import PurePosixPath

from rlpipe.envs.make import EnvSpec
from rlpipe.envs.sims import d4rl, lamps, metaworld
from rlpipe.envs.sims.aloha import Aloha
from rlpipe.envs.sims.pusht import PushT
from rlpipe.envs.sims.xarm import XArm
from rlpipe.tasks import ogbench
from rlpipe.tasks.task import Task

LOCOMOTION_STEP_LIMIT = 1000

_D4RL = "http://rail.eecs.berkeley.edu/datasets/offline_rl"
_MIRROR = "https://huggingface.co/datasets/imone/D4RL/resolve/main"


def _urls(path: str) -> tuple[str, str]:
    return f"{_D4RL}/{path}.hdf5", f"{_MIRROR}/{PurePosixPath(path).name}.hdf5"


def _locomotion() -> Iterator[Task]:
    robots = {
        "halfcheetah": (-280.178953, 12135.0),
        "hopper": (-20.272305, 3234.3),
        "walker2d": (1.629008, 4592.3),
        "ant": (-325.6, 3879.7),
    }
    for robot, returns in robots.items():
        # The ant's 84 contact forces are all zero in D4RL, so a policy has never seen real ones.
        env = EnvSpec(d4rl.LOCOMOTION[robot], pad_observation=84 if robot == "ant" else 0)
        qualities = ["random", "medium", "expert", "medium_replay", "medium_expert"]
        paths = {f"{quality}-v0": f"gym_mujoco/{robot}_{quality}" for quality in qualities}
        paths["medium_replay-v0"] = f"gym_mujoco/{robot.removesuffix('2d')}_mixed"
        if robot == "ant":
            paths["random_expert-v0"] = "gym_mujoco/ant_random_expert"
        for quality, version in product([*qualities, "full_replay"], ["v1", "v2"]):
            paths[f"{quality}-{version}"] = f"gym_mujoco_{version}/{robot}_{quality}-{version}"
        for variant, path in paths.items():
            yield Task(
                name=f"{robot}-{variant.replace('_', '-')}",
                urls=_urls(path),
                env=env,
                step_limit=LOCOMOTION_STEP_LIMIT,
                reference_returns=returns,
                recorded_with_limit=True,
            )


def _adroit() -> Iterator[Task]:
    objects = {
        "pen": (100, (96.262799, 3076.8331017826877)),
        "hammer": (200, (-274.856578, 12794.134825156867)),
        "door": (200, (-56.512833, 2880.5693087298737)),
        "relocate": (200, (-6.425911, 4233.877797728884)),
    }
    v0_files = {"human": "v0_demos_clipped", "cloned": "demos-v0-bc-combined", "expert": "v0_expert_clipped"}
    for (thing, (limit, returns)), quality, version in product(objects.items(), v0_files, ["v0", "v1"]):
        name = f"{thing}-{quality}-{version}"
        yield Task(
            name=name,
            urls=_urls(f"hand_dapg_v1/{name}" if version == "v1" else f"hand_dapg/{thing}-{v0_files[quality]}"),
            env=EnvSpec(d4rl.ADROIT[thing]),
            step_limit=limit,
            reference_returns=returns,
            recorded_with_limit=quality == "expert",  # the others hold human demonstrations, which run longer
        )


def _antmaze() -> Iterator[Task]:
    mazes = {
        "umaze": ("u-maze", False, False),
        "umaze-diverse": ("u-maze", True, True),
        "medium-play": ("big-maze", True, False),
        "medium-diverse": ("big-maze", True, True),
        "large-play": ("hardest-maze", True, False),
        "large-diverse": ("hardest-maze", True, True),
    }
    for variant, (maze, multistart, multigoal) in mazes.items():
        stem = f"Ant_maze_{maze}_noisy_multistart_{multistart}_multigoal_{multigoal}_sparse"
        for version, path in {"v0": f"ant_maze_new/{stem}", "v2": f"ant_maze_v2/{stem}_fixed"}.items():
            yield Task(
                name=f"antmaze-{variant}-{version}",
                family="d4rl-antmaze",
                urls=_urls(path),
                env=EnvSpec(d4rl.ANTMAZE[variant.partition("-")[0]]),
                step_limit=700 if maze == "u-maze" else 1000,
                reference_returns=(0.0, 1.0),
                terminal_resets=False,
            )


def _maze2d() -> Iterator[Task]:
    variants = {
        "open-v0": ("open-sparse", 150, (0.01, 20.66)),
        "umaze-v1": ("umaze-sparse-v1", 300, (23.85, 161.86)),
        "medium-v1": ("medium-sparse-v1", 600, (13.13, 277.39)),
        "large-v1": ("large-sparse-v1", 800, (6.7, 273.99)),
        "open-dense-v0": ("open-dense", 150, (11.17817, 27.166538620695782)),
        "umaze-dense-v1": ("umaze-dense-v1", 300, (68.537689, 193.66285642381482)),
        "medium-dense-v1": ("medium-dense-v1", 600, (44.264742, 297.4552547777125)),
        "large-dense-v1": ("large-dense-v1", 800, (30.569041, 303.4857382709002)),
    }
    for variant, (stem, limit, returns) in variants.items():
        yield Task(
            name=f"maze2d-{variant}",
            urls=_urls(f"maze2d/maze2d-{stem}"),
            env=EnvSpec(d4rl.MAZE2D[variant.rpartition("-")[0]]),
            step_limit=limit,
            reference_returns=returns,
        )


def _kitchen() -> Iterator[Task]:
    stems = {
        "complete": "mini_kitchen_microwave_kettle_light_slider",
        "partial": "kitchen_microwave_kettle_light_slider",
        "mixed": "kitchen_microwave_kettle_bottomburner_light",
    }
    for variant, stem in stems.items():
        yield Task(
            name=f"kitchen-{variant}-v0", urls=_urls(f"kitchen/{stem}-v0"), step_limit=280, reference_returns=(0.0, 4.0)
        )


def _robots() -> Iterator[Task]:
    def task(name: str, env: str | None, step_limit: int, algo: str) -> Task:
        spec = EnvSpec(env) if env else None
        return Task(name=name, hub_id=f"lerobot/{name}", env=spec, step_limit=step_limit, algo=algo)

    aloha = {"transfer_cube": "gym_aloha/AlohaTransferCube-v0", "insertion": "gym_aloha/AlohaInsertion-v0"}
    for (job, env), author in product(aloha.items(), ["human", "scripted"]):
        limit = 500 if (job, author) == ("insertion", "human") else Aloha.time_limit  # as long as the demonstrations
        yield replace(task(f"aloha_sim_{job}_{author}", env, limit, "act"), has_script=author == "scripted")
    for job, quality in product(["lift", "push"], ["medium", "medium_replay"]):
        # gym-xarm implements lifting alone.
        yield task(f"xarm_{job}_{quality}", "gym_xarm/XarmLift-v0" if job == "lift" else None, XArm.time_limit, "tdmpc")
    yield task("pusht", "gym_pusht/PushT-v0", PushT.time_limit, "diffusion")


def _metaworld() -> Iterator[Task]:
    specs = {name: EnvSpec(metaworld.id_of(name)) for name in metaworld.INSTRUCTIONS}
    task = Task(
        name="", family="metaworld", step_limit=metaworld.MetaWorld.time_limit, has_script=True, algo="flow_small"
    )
    yield from (replace(task, name=f"metaworld-{name}", env=spec) for name, spec in specs.items())
    yield replace(task, name="metaworld-mt10", envs=tuple(specs[name] for name in metaworld.MT10))
    yield replace(task, name="metaworld-mt50", envs=tuple(specs.values()))


_FAMILIES = (_locomotion, _adroit, _antmaze, _maze2d, _kitchen, _robots, _metaworld, ogbench.tasks)
TASKS = {task.name: task for family in _FAMILIES for task in family()}
TASKS["walker2d-demo"] = replace(
    TASKS["walker2d-medium-v2"], name="walker2d-demo", urls=(), recipe="demo", env=EnvSpec("Walker2d-v4")
)
TASKS["maze2d-demo"] = replace(
    TASKS["maze2d-medium-v1"], name="maze2d-demo", urls=(), recipe="maze_demo", recorded_with_limit=True
)
TASKS["highway-multi"] = Task(name="highway-multi", algo="dqn")  # its environments are in configs/presets.yaml
TASKS["cartpole-multi-agent"] = Task(name="cartpole-multi-agent", recipe="cartpole_logs", algo="bc")  # so is this one's
TASKS["skills-demo"] = Task(
    name="skills-demo", recipe="skills_demo", env=EnvSpec(lamps.ID), step_limit=lamps.STEP_LIMIT, algo="comde"
)


def task_of_file(file_name: str) -> Task | None:
    """Return the task whose file has this name, as D4RL spells it or as the task is spelled."""
    return next((task for task in TASKS.values() if file_name in (task.file_name, f"{task.name}.hdf5")), None)
