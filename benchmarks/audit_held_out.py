"""Measure the audit on data that did not set its thresholds: its false alarms, and the planted faults that it finds.

The data are some real files, and recordings that this script makes: in simulators, with smooth random actions, and of
a modelled arm with the habits of a teleoperated SO-101.
A source whose result has led to a change in the audit belongs in audit_faults.py, and no longer here.
"""

import sys
from typing import Any

import gymnasium
import numpy as np
from audit_faults import Source, arguments, measure
from scipy.interpolate import PchipInterpolator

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
ARMS, ARMS_WITH_FAULTS = 100, 6
HOME, HOME_SPREAD = np.array([-3, -99, 99, 72, -50, 1]), np.array([2, 0.1, 0.1, 1, 2, 0.2])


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


def teleoperate(seed: int) -> rlpipe.Recording:
    """Model pick-and-place demonstrations. The follower lags, has a dead band, and reads its joints in ticks."""
    rng, episodes = np.random.default_rng(seed), []
    duration, timed = rng.choice([150, 300, 450, 600]), rng.choice([0, 0.6, 1])
    lag, tick, spread = rng.integers(1, 5), rng.choice([0.073, 0.088, 0.1]), rng.choice([4, 18])
    goes_home, is_put_back = rng.random(2) < 0.7
    task, first = rng.uniform([-50, -30, -30, 30, -60, 0], [50, 50, 50, 95, 20, 0], (5, 6)), HOME
    for _ in range(rng.choice([2, 3, 5, 10])):
        length = duration - rng.integers(4) if rng.random() < timed else int(duration * rng.uniform(0.55, 1))
        poses = task + rng.normal(0, spread, task.shape)
        poses[:, 5] = np.array([35, 35, 1, 1, 30]) + rng.uniform(0, 4, 5)  # the gripper
        first = rng.normal(HOME, HOME_SPREAD) if is_put_back else first
        last = rng.normal(HOME, HOME_SPREAD) if goes_home else poses[-1] - [0, 10, 0, 0, 0, 0]
        begin, end = rng.uniform([0.02, 0.6], [0.15, 0.98])
        times = np.r_[0, begin, begin + (end - begin) * (np.arange(1, 6) + rng.uniform(-0.3, 0.3, 5)) / 6, end, 1]
        path = PchipInterpolator(times, [first, first, *poses, last, last])(np.linspace(0, 1, length))
        path += (np.abs(np.gradient(path, axis=0)) > 0.02) * rng.normal(0, 0.2, path.shape)  # the hand's tremor
        states = [rng.normal(first, 0.5)]
        for step in range(length - 1):
            error = path[max(0, step - lag)] - states[-1]
            states.append(states[-1] + 0.6 * error * (np.abs(error) > 0.6))
        episodes.append((np.array([states, path]) / tick).round() * tick)
        first = last
    states, actions = np.concatenate(episodes, axis=1, dtype=np.float32)
    lengths = [each.shape[1] for each in episodes]
    return rlpipe.Recording(source="arm", observations=states, actions=actions, episode_lengths=lengths)


def count_false_alarms(made: dict[str, list[rlpipe.Recording]]) -> None:
    alarms = 0
    for name, recordings in made.items():
        for number, recording in enumerate(recordings):
            found = [each for each in audit(recording).findings if each.fault.severity != "info"]
            alarms += bool(found)
            for each in found:
                print(f"{name}, recording {number}: {each.fault.severity}: {each.headline[:150]}")
    print(f"{alarms} of {sum(map(len, made.values()))} sound recordings have an error or a warning\n", flush=True)


def main() -> None:
    given = arguments(__doc__)
    made = {name: [record(name, given.seed + n) for n in range(RECORDINGS)] for name in ENVIRONMENTS}
    arms = [teleoperate(given.seed + n) for n in range(ARMS)]
    count_false_alarms(made)
    count_false_alarms({"arm": arms})
    sources: list[Source] = [(name, given.data / name) for name in FILES]
    sources += [(name, each[number % 2]) for number, (name, each) in enumerate(made.items())]
    measure(sources + [(f"arm {number}", each) for number, each in enumerate(arms[:ARMS_WITH_FAULTS])], given)


if __name__ == "__main__":
    main()
