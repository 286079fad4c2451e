"""The `skills-demo` data set: a noisy script lights lamps, and its trajectories are saved in ComDe's layout."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.envs.sims import lamps
from rlpipe.files import atomic
from rlpipe.formats import comde
from rlpipe.progress import progress_bar

# Another recipe needs a new name, so that runs on the old files can still resume.
FILE_NAME = "skills-demo-1"
FILES = 2500

_FILES_PER_FOLDER = 1000
_GAIN, _NOISE = 3.0, 0.15
_LINGER = 3  # steps at a lit lamp, in which the termination model can see that the skill is done


def collect(target: Path) -> None:
    with atomic(target) as partial:
        trajectories = successes()
        for number in progress_bar("Collecting", iterable=range(FILES), unit="file"):
            (folder := partial / str(number // _FILES_PER_FOLDER)).mkdir(parents=True, exist_ok=True)
            comde.write(folder / f"data{number}.hdf5", next(trajectories))


def successes() -> Iterator[dict[str, Any]]:
    env, rng = lamps.Lamps(unseen=False), np.random.default_rng(0)
    while True:
        if trajectory := _attempt(env, rng):
            yield trajectory


def _attempt(env: lamps.Lamps, rng: np.random.Generator) -> dict[str, Any] | None:
    observation, rows = env.reset(seed=int(rng.integers(2**32)))[0], []
    for order, skill in enumerate(env.target):
        lingered = 0
        while lingered < _LINGER:
            lingered += int(env.lit[skill])
            way = lamps.PLACES[skill] - env.position
            velocity = _GAIN * way - [env.winds[skill], 0] + rng.normal(0, _NOISE, 2)
            press = 1 if np.linalg.norm(way) < lamps.REACH and not env.lit[skill] else -1
            action = np.append(velocity, press).clip(-1, 1).astype(np.float32)
            successor, reward, *_ = env.step(action)
            rows.append((observation, action, reward, skill, order, int(lingered == _LINGER)))
            observation = successor
            if len(rows) > lamps.STEP_LIMIT:
                return None
    names = ("observations", "actions", "rewards", "skills_idxs", "skills_order", "skills_done")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)) | {
        "target_skills": env.target,
        "source_skills/video1": env.source,
        "sequential_requirement": env.phrase,
        "non_functionality": "wind",
        "parameter": str(dict(enumerate(env.winds.tolist()))),
    }
