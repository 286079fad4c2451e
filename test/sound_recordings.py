"""Made recordings with no fault, each with the habits of a kind of real one."""

from itertools import pairwise

import numpy as np
from scipy.spatial.transform import Rotation

HOME = np.array([0, -98, 97, 70, 0, 2.0])
TICK = 360 / 4096


def through(rng, points, pace):
    """Move smoothly through the points, with pauses."""
    parts = []
    for start, end in pairwise(points):
        time = np.linspace(0, 1, int(pace * rng.uniform(0.6, 1.5)))[:, None]
        parts += [start + (end - start) * time**3 * (10 - 15 * time + 6 * time**2), [end] * rng.integers(1, pace // 2)]
    return np.concatenate(parts)


def arm(seed, episodes=8, *, timed=True, stalls=0.002):
    """Return each episode's states and actions, as when a follower arm is led at 30 Hz, in degrees.

    The follower lags, has a dead band and an encoder's ticks, and begins where it has stopped. Its gripper snaps, and
    an object blocks it. The recorder stalls now and then, and stops by the clock or at a key.
    """
    rng, found = np.random.default_rng(seed), []
    reach = np.array([50, 40, 40, 25, rng.choice([0.1, 40]), 0])
    state, gain, stays = HOME.copy(), rng.uniform(0.25, 0.9), rng.random() < 0.5
    for _ in range(episodes):
        homes = HOME + rng.normal(0, [3, 0.3, 0.3, 2, reach[4] / 10, 0], (2, 6))
        points = [homes[0], *([0, 0, 10, 60, 0, 2] + reach * rng.uniform(-1, 1, (4, 6))), homes[1]]
        path = through(rng, points, int(rng.uniform(30, 55)))
        opens, closes, drops = (np.array([0.15, 0.35, 0.7]) * len(path)).astype(int)
        snap = np.interp(np.arange(len(path)), [opens, opens + rng.integers(1, 6), closes, closes + 2], [0, 40, 40, 0])
        snap[drops : drops + 25] = 35
        path[:, 5] += snap
        path = np.concatenate([[path[0]] * rng.integers(1, 60), path, [path[-1]] * 600])
        length = 450 + rng.integers(-2, 2) if timed and rng.random() < 0.8 else len(path) - rng.integers(560, 610)
        state, rows, time = state if stays else homes[0] + rng.normal(0, 0.5, 6), [], 0
        for _ in range(length):
            action = (path[min(time, len(path) - 1)] / TICK + rng.normal(0, 0.3, 6)).round() * TICK
            rows.append([(state / TICK + rng.normal(0, 0.2, 6)).round() * TICK, action])
            for _ in range(rng.integers(2, 8) if rng.random() < stalls else 1):
                error = np.where(np.abs(action - state) > 0.5, action - state, 0)
                state, time = state + (gain * error).clip(-np.r_[[9] * 5, 40], np.r_[[9] * 5, 40]), time + 1
                state[5] = max(state[5], 18 * (closes < time < drops and rows[-1][0][5] > 17))
        found.append(tuple(np.array(rows, np.float32).swapaxes(0, 1)))
    return found


ROTATIONS = {
    "quaternion with w above 0": lambda turn, rng: turn.as_quat(canonical=True),
    "quaternion of either sign": lambda turn, rng: turn.as_quat() * rng.choice([-1, 1], (len(turn), 1)),
    "quaternion that flips once": lambda turn, rng: turn.as_quat() * np.sign(np.arange(len(turn)) - 70.5)[:, None],
    "rotation vector": lambda turn, rng: turn.as_rotvec(),
    "rotation vector in degrees": lambda turn, rng: turn.as_rotvec(degrees=True),
    "Euler angles": lambda turn, rng: turn.as_euler("xyz"),
    "Euler angles from 0 to 360": lambda turn, rng: turn.as_euler("xyz", degrees=True) % 360,
    "Euler angles with a first one above 0": lambda turn, rng: _first_above_zero(turn.as_euler("ZYX")),
    "yaw from -100 to 100": lambda turn, rng: (turn.as_euler("xyz")[:, 2:] / np.pi * 100 + 190) % 200 - 100,
    "yaw in an encoder's ticks": lambda turn, rng: (turn.as_euler("xyz", degrees=True)[:, 2:] / TICK).round() % 4096,
}


def _first_above_zero(angles):
    other = (angles * [1, -1, 1] + 2 * np.pi) % (2 * np.pi) - np.pi
    return np.where(angles[:, :1] < 0, other, angles)


def poses(seed, written, episodes=6):
    """Return the states and actions of a hand that points down, so that its rotation is about half a turn."""
    rng, found = np.random.default_rng(seed), []
    for _ in range(episodes):
        path = through(rng, rng.uniform(-1, 1, (9, 6)) * [0.2, 0.2, 0.1, 0.3, 0.3, 0.8], 30)[:150]
        path += rng.normal(0, 3e-4, path.shape)
        turn = Rotation.from_euler("xyz", path[:, 3:] + [np.pi, 0, 0])
        states = np.column_stack([path[:, :3] + [0.5, 0, 0.2], ROTATIONS[written](turn, rng), path[:, 2] > 0])
        ahead = np.minimum(np.arange(150) + 2, 149)
        found.append((states, states[ahead] if seed % 2 else path[ahead] - path))
    return found


CLOCKS = {
    "seconds": lambda seconds: seconds % 86400,
    "milliseconds": lambda seconds: seconds % 86400 * 1000,
    "minutes": lambda seconds: seconds // 60 % 1440,
    "hours": lambda seconds: seconds / 3600 % 24,
    "share of the day": lambda seconds: seconds / 86400 % 1,
    "HHMM": lambda seconds: seconds // 3600 % 24 * 100 + seconds // 60 % 60,
    "day, hour and minute": lambda seconds: np.c_[seconds // 86400, seconds // 3600 % 24, seconds // 60 % 60],
    "hours and a daily total": lambda seconds: np.c_[seconds / 3600 % 24, (seconds % 86400) ** 1.5 / 1e5],
}


def shifts(seed, written, episodes=5):
    """Return a plant's logs at uneven times. One or more of them pass midnight."""
    rng, found = np.random.default_rng(seed), []
    step = rng.choice([2, 60, 600])
    for number in range(episodes):
        passes = number == 1 or rng.random() < seed % 2 / 2
        start = 86400 * (number + 1) - (step * rng.uniform(20, 120) if passes else rng.uniform(40_000, 80_000))
        seconds = start + (step * rng.uniform(0.5, 1.5, 150)).cumsum()
        sensors = rng.normal(0, 5, 3) + rng.normal(0, 0.1, (150, 3)).cumsum(0)
        found.append((np.column_stack([sensors, CLOCKS[written](seconds)]), rng.uniform(-1, 1, (150, 1))))
    return found


def recording(episodes, *, apart):
    """Return the arguments of a `Recording`: episodes that are kept apart, or rows with rewards and timeouts."""
    states, actions = (np.concatenate(parts, dtype=np.float32) for parts in zip(*episodes, strict=True))
    lengths = [len(each) for each, _ in episodes]
    timeouts = np.isin(np.arange(len(states)), np.cumsum(lengths) - 1)
    ends = {"episode_lengths": lengths} if apart else {"timeouts": timeouts, "rewards": np.ones(len(states))}
    return {"source": "made", "observations": states, "actions": actions, **ends}
