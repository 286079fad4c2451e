"""Record a noisy script that lifts xArm's cube some of the time, as mediocre data for TD-MPC."""

import argparse
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from rlpipe import schema
from rlpipe.envs.collector import Collector
from rlpipe.envs.make import EnvSpec
from rlpipe.formats import d4rl

STEPS = 75


def scripted(seen: np.ndarray) -> np.ndarray:
    """Move over the cube, go down, close the gripper and rise."""
    to_cube, distance, distance_across, closure = -seen[19:22], seen[22], seen[23], seen[27]
    if distance < 0.03:
        return np.array([*(20 * to_cube[:2]), 1 if closure > 0.15 else 20 * to_cube[2], 1])
    hover = np.array([0, 0, 0.07 if distance_across > 0.03 else 0])
    return np.array([*(20 * (to_cube + hover)), -1])


def episodes(collector: Collector, count: int, noise: float) -> Iterator[dict[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    for _ in range(count):
        spread = rng.uniform(0, noise)
        for _ in range(STEPS):
            action = scripted(collector.inputs()[schema.ENVIRONMENT_STATE][0].numpy()).clip(-1, 1)
            yield d4rl.named(collector.step(rng.normal(action, spread).clip(-1, 1).astype(np.float32)[None]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--noise", type=float, default=2.0, help="each episode's is drawn from 0 to this")
    args = parser.parse_args()
    keys, spec = [schema.STATE, schema.ENVIRONMENT_STATE], EnvSpec("gym_xarm/XarmLift-v0")
    collector = Collector([spec], vectors=keys, cameras={}, seed=0, stream=Collector.RECORDING, max_steps=STEPS)
    with closing(collector):
        d4rl.write(args.out, episodes(collector, args.episodes, args.noise), {})
    print(f"Mean return {np.mean([reward for reward, _ in collector.finished]):.2f} over {args.episodes} episodes")
