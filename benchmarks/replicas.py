"""Make a replica of a D4RL data set, by D4RL's recipe and on its physics. A replica is not the official data.

python benchmarks/replicas.py walker2d-medium-replay-v2 OUT.hdf5  # SAC's replay buffer, up to a medium score
python benchmarks/replicas.py walker2d-medium-v2 OUT.hdf5 --policy FILE  # episodes of the policy in FILE
python benchmarks/replicas.py maze2d-umaze-v1 OUT.hdf5  # a controller that drives to one random cell after another
"""

import argparse
from collections.abc import Callable, Iterator
from itertools import count, islice
from pathlib import Path

import gymnasium
import h5py
import numpy as np
from tqdm import tqdm

import rlpipe
from rlpipe import schema
from rlpipe.formats import d4rl
from rlpipe.tasks import TASKS
from rlpipe.tasks.demo import COLUMNS
from rlpipe.tasks.maze_demo import wander
from rlpipe.training.checkpoints import Checkpoints

MEDIUM_RETURNS = {"walker2d": 3000, "hopper": 1400, "halfcheetah": 4750, "ant": 3050}

Policy = Callable[[np.ndarray], np.ndarray]
Rows = Iterator[tuple[object, ...]]


def replay_buffer(task: str, folder: Path, settings: list[str]) -> list[np.ndarray]:
    """Train SAC until it reaches a medium return, and return all its transitions. An interrupted run goes on."""
    if not (folder / "summary.json").exists():
        stop = ["stop.metric=eval.return_mean", f"stop.at_least={MEDIUM_RETURNS[task.partition('-')[0]]}"]
        start = [f"task={task}", "algo=sac", "train.steps=0", "online.steps=1000000", "eval.video=false", *stop]
        rlpipe.fit(*([f"resume={folder}"] if folder.exists() else [*start, f"out={folder}"]), *settings)
    rows = Checkpoints(folder).load("last")["training"]["phases"]["online"]["ring"]["rows"]
    keys = (schema.OBSERVATION, schema.ACTION, schema.REWARD, ("next", "observation"), schema.TERMINAL, schema.TIMEOUT)
    columns = [rows[key].squeeze(1).numpy() for key in keys]
    columns[-1][-1] = not columns[-2][-1]
    return columns


def behaviour_policy(path: Path, rng: np.random.Generator) -> Policy:
    """Return the tanh-Gaussian policy that one of D4RL's v2 files stores."""
    with h5py.File(path) as file:
        names = ("fc0", "fc1", "last_fc", "last_fc_log_std")
        layers = [[file[f"metadata/policy/{name}/{part}"][()] for part in ("weight", "bias")] for name in names]

    def act(hidden: np.ndarray) -> np.ndarray:
        for weight, bias in layers[:2]:
            hidden = (weight @ hidden + bias).clip(min=0)
        mean, log_std = (weight @ hidden + bias for weight, bias in layers[2:])
        return np.tanh(mean + np.exp(log_std.clip(-20, 2)) * rng.standard_normal(len(mean)))

    return act


def episodes(env: gymnasium.Env, act: Policy) -> Rows:
    for seed in count():
        observation, done = env.reset(seed=seed)[0].astype(np.float32), False
        while not done:
            successor, reward, terminal, timeout, _ = env.step(action := act(observation))
            yield observation, action, reward, successor, terminal, timeout and not terminal
            observation, done = successor.astype(np.float32), terminal or timeout


def maze_walk(env: gymnasium.Env, step_limit: int, rng: np.random.Generator) -> Rows:
    """Drive to one random cell after another, with noisy actions. Each arrival is a timeout, but no reset."""
    for *row, arrived in wander(env.unwrapped, env.unwrapped.reset(seed=0)[0], step_limit, rng):
        yield *row, False, arrived


def columns_of(rows: Rows, size: int) -> list[np.ndarray]:
    taken = list(tqdm(islice(rows, size), total=size, unit="row", disable=None))
    columns = [np.array(column, bool if n > 3 else np.float32) for n, column in enumerate(zip(*taken, strict=True))]
    columns[-1][-1] = not columns[-2][-1]
    return columns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task")
    parser.add_argument("out", type=Path)
    parser.add_argument("settings", nargs="*", help="for SAC, such as amp=bf16")
    parser.add_argument("--policy", type=Path, help="a D4RL file that stores its behaviour policy")
    parser.add_argument("--rows", type=int, default=10**6, help="for a policy or a maze")
    given, rng = parser.parse_args(), np.random.default_rng(0)
    if given.out.exists():
        parser.error(f"{given.out} exists")
    env = rlpipe.make_env(given.task)
    if given.policy:
        columns = columns_of(episodes(env, behaviour_policy(given.policy, rng)), given.rows)
    elif "medium-replay" in given.task:
        columns = replay_buffer(given.task, given.out.with_name(f"{given.out.stem}-sac"), given.settings)
    elif given.task.startswith("maze2d"):
        columns = columns_of(maze_walk(env, TASKS[given.task].step_limit, rng), given.rows)
    else:
        parser.error("give a medium-replay task, a maze2d task, or --policy")
    d4rl.write(given.out, [dict(zip(COLUMNS, columns, strict=True))], {})
    count_of_episodes = (columns[-1] | columns[-2]).sum()
    mean = columns[2].sum(dtype=float) / count_of_episodes
    print(
        f"{given.out}: {len(columns[0]):,} rows in {count_of_episodes:,} episodes, which return {mean:,.1f} on average"
    )


if __name__ == "__main__":
    main()
