"""Measure the audit on data that did not set its thresholds: its false alarms, and the planted faults that it finds.

The data are some real files, and recordings that this script makes in simulators, with smooth random actions.
A source whose result has led to a change in the audit belongs in audit_faults.py, and no longer here.
"""

import sys
from typing import Any

import gymnasium
import numpy as np
from audit_faults import Source, arguments, measure

import rlpipe
from rlpipe.analysis.audit.scan import audit

FILES = ("lerobot/v2.0_gr00t", "rlds/bridge_dataset", "d4rl_subsets/antmaze-umaze-v0_subset.hdf5")
ENVIRONMENTS = (
    "Pusher-v5",
    "InvertedDoublePendulum-v5",
    "Humanoid-v5",
    "MountainCar-v0",
    "FetchPickAndPlace-v4",
    "FetchSlide-v4",
    "HandManipulateBlock-v1",
    "AdroitHandHammer-v1",
    "AdroitHandRelocate-v1",
    "FrankaKitchen-v1",
    "AntMaze_UMaze-v5",
)
ROWS, MOST_STEPS, RECORDINGS = 1500, 200, 4


def record(name: str, seed: int) -> rlpipe.Recording:
    """Record whole episodes. Those of an odd seed keep their successors."""
    sys.modules["mujoco_py"] = None  # Gymnasium-Robotics would try to build it, where it is installed
    env, rng, steps = gymnasium.make(f"gymnasium_robotics:{name}"), np.random.default_rng(seed), []
    env = gymnasium.wrappers.TimeLimit(env, MOST_STEPS)
    space = env.action_space

    def state(observation: Any) -> np.ndarray:
        return observation["observation"] if isinstance(observation, dict) else observation

    while len(steps) < ROWS:
        now, done, drift = state(env.reset(seed=int(rng.integers(2**31)))[0]), False, 0.0
        while not done:
            drift = 0.9 * drift + rng.normal(0, 0.3, space.shape)
            if isinstance(space, gymnasium.spaces.Discrete):
                action = int((np.tanh(drift) + 1) / 2 * space.n)
            else:
                action = (space.low + (np.tanh(drift) + 1) / 2 * (space.high - space.low)).astype(space.dtype)
            observation, reward, terminal, timeout, _ = env.step(action)
            steps.append((now, action, reward, terminal, timeout and not terminal, state(observation)))
            now, done = state(observation), terminal or timeout
    names = ("observations", "actions", "rewards", "terminals", "timeouts", "next_observations")[: 5 + seed % 2]
    return rlpipe.Recording(source=name, **dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=False)))


def main() -> None:
    given = arguments(__doc__)
    made = {name: [record(name, given.seed + n) for n in range(RECORDINGS)] for name in ENVIRONMENTS}
    alarms = 0
    for name, recordings in made.items():
        for number, recording in enumerate(recordings):
            found = [each for each in audit(recording).findings if each.fault.severity != "info"]
            alarms += bool(found)
            for each in found:
                print(f"{name}, recording {number}: {each.fault.severity}: {each.headline[:150]}")
    print(f"{alarms} of {RECORDINGS * len(made)} sound recordings have an error or a warning\n", flush=True)
    sources: list[Source] = [(name, given.data / name) for name in FILES]
    measure(sources + [(name, each[number % 2]) for number, (name, each) in enumerate(made.items())], given)


if __name__ == "__main__":
    main()
