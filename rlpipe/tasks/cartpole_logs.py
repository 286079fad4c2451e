"""The `cartpole-multi-agent` data set: one scripted agent's episodes, saved as RLlib's JSON lines."""

import json
from pathlib import Path

import numpy as np

from rlpipe.envs.make import EnvSpec, make_env
from rlpipe.files import write_text
from rlpipe.tasks.table import Task

# Another recipe needs a new name, so that runs on the old file can still resume.
FILE_NAME = "cartpole-demo-1.json"

_EPISODES, _STEP_LIMIT = 20, 200
_WEIGHTS, _RANDOM_SHARE = (0.1, 0.5, 10.0, 2.0), 0.2
_COLUMNS = ("obs", "actions", "new_obs", "rewards", "terminateds", "truncateds", "eps_id", "t")


def collect(task: Task, target: Path) -> None:
    rng, lines = np.random.default_rng(0), []
    with make_env(EnvSpec("CartPole-v1"), max_steps=_STEP_LIMIT) as env:
        for episode in range(_EPISODES):
            observation, over = env.reset(seed=episode)[0], False
            rows: list[tuple[object, ...]] = []
            while not over:
                action = int(rng.integers(2) if rng.random() < _RANDOM_SHARE else observation @ _WEIGHTS > 0)
                successor, reward, terminal, timeout, _ = env.step(action)
                rows.append(
                    (observation.tolist(), action, successor.tolist(), reward, terminal, timeout, episode, len(rows))
                )
                observation, over = successor, terminal or timeout
            lines.append(
                json.dumps({"type": "SampleBatch", **dict(zip(_COLUMNS, zip(*rows, strict=True), strict=True))})
            )
    write_text(target, "\n".join(lines) + "\n")
