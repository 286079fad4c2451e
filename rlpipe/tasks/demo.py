"""The `walker2d-demo` data set, collected by the small policies in `demo_policies.npz`."""

from collections.abc import Iterator, Mapping
from itertools import accumulate, count
from pathlib import Path

import gymnasium
import numpy as np

from rlpipe.envs.make import make_env
from rlpipe.formats import d4rl
from rlpipe.progress import progress_bar
from rlpipe.tasks.table import TASKS

# New policies or another recipe need a new name, so that runs on the old file can still resume.
FILE_NAME = "walker2d-demo-1.hdf5"
ROWS_BY_POLICY = (10_000, 15_000, 25_000, 50_000)

COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")


def collect(target: Path) -> None:
    """Record whole episodes from each policy, worst first, in D4RL's layout."""
    spec = TASKS["walker2d-demo"].env
    assert spec is not None
    with np.load(Path(__file__).with_name("demo_policies.npz")) as file:
        policies = [{name: file[name][number] for name in file} for number in range(len(file["mean"]))]
    rng, seeds = np.random.default_rng(0), count()
    rows: list[tuple[object, ...]] = []
    total = sum(ROWS_BY_POLICY)
    with make_env(spec) as env, progress_bar("Collecting", total=total, unit="row") as progress:
        for policy, enough in zip(policies, accumulate(ROWS_BY_POLICY), strict=True):
            while len(rows) < enough:
                rows.extend(_episode(env, policy, next(seeds), rng))
                progress.update(min(len(rows), total) - progress.n)
    arrays = {name: np.array(column) for name, column in zip(COLUMNS, zip(*rows, strict=True), strict=True)}
    d4rl.write(target, [arrays], {})


def _episode(
    env: gymnasium.Env, policy: Mapping[str, np.ndarray], seed: int, rng: np.random.Generator
) -> Iterator[tuple[object, ...]]:
    observation, done = env.reset(seed=seed)[0].astype(np.float32), False
    while not done:
        hidden = ((observation - policy["mean"]) / policy["std"]).clip(-10, 10)
        for layer in (0, 1):
            hidden = np.tanh(policy[f"weight{layer}"] @ hidden + policy[f"bias{layer}"])
        mean = policy["weight2"] @ hidden + policy["bias2"]
        action = rng.normal(mean, policy["noise"]).clip(-1, 1).astype(np.float32)
        successor, reward, terminal, timeout, _ = env.step(action)
        successor = successor.astype(np.float32)
        yield observation, action, np.float32(reward), successor, terminal, timeout
        observation, done = successor, terminal or timeout
