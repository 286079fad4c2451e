"""Random arrays of Walker2d's sizes, in D4RL's layout."""

import numpy as np

OBSERVATION_SIZE, ACTION_SIZE, EPISODE_LENGTH = 17, 6, 1000


def made_data(rows: int, *, successors: bool = True) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    observations = rng.standard_normal((rows, OBSERVATION_SIZE), np.float32)
    timeouts = np.arange(1, rows + 1) % EPISODE_LENGTH == 0
    data = {
        "observations": observations,
        "actions": 2 * rng.random((rows, ACTION_SIZE), np.float32) - 1,
        "rewards": rng.random(rows, np.float32),
        "terminals": np.zeros(rows, bool),
        "timeouts": timeouts,
    }
    if successors:
        data["next_observations"] = np.roll(observations, -1, axis=0) + timeouts[:, None]
    return data
