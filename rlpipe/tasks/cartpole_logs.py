"""The `cartpole-multi-agent` data set: one scripted agent's episodes, saved as RLlib's JSON lines."""

import json
from pathlib import Path

import numpy as np

from rlpipe.envs.make import EnvSpec, make_env
from rlpipe.files import write_text

# Another recipe needs a new name, so that runs on the old file can still resume.
FILE_NAME = "cartpole-demo-1.json"

_EPISODES, _STEP_LIMIT = 20, 200
_WEIGHTS, _RANDOM_SHARE = (0.1, 0.5, 10.0, 2.0), 0.2
_COLUMNS = ("obs", "actions", "new_obs", "rewards", "terminateds", "truncateds", "eps_id", "t")


def collect(target: Path) -> None:
    rng, lines = np.random.default_rng(0), []
    with make_env(EnvSpec("CartPole-v1"), max_steps=_STEP_LIMIT) as env:
        for episode in range(_EPISODES):
            observation, done = env.reset(seed=episode)[0].tolist(), False
            rows: list[tuple[object, ...]] = []
            while not done:
                action = int(rng.integers(2) if rng.random() < _RANDOM_SHARE else np.dot(observation, _WEIGHTS) > 0)
                successor, reward, terminal, timeout, _ = env.step(action)
                rows.append((observation, action, successor.tolist(), reward, terminal, timeout, episode, len(rows)))
                observation, done = successor.tolist(), terminal or timeout
            columns = dict(zip(_COLUMNS, zip(*rows, strict=True), strict=True))
            lines.append(json.dumps({"type": "SampleBatch", **columns}))
    write_text(target, "\n".join(lines) + "\n")
