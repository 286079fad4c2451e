"""Check a data set that rlpipe converted with LeRobot's own reader, statistics and editing tools.

LeRobot needs other versions of torch than rlpipe does, so run this with the Python of an environment that has it:

    python scripts/check_lerobot_output.py FOLDER

It prints what LeRobot reads as JSON. `test/data/test_lerobot_output.py` compares that with the source.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

os.environ["HF_HUB_OFFLINE"] = "1"


def check(root: Path) -> dict[str, Any]:
    from lerobot.datasets.dataset_tools import delete_episodes
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    data = LeRobotDataset("local/converted", root=root, video_backend="pyav")
    rows = [data[index] for index in range(len(data))]
    vectors = [name for name in ("observation.state", "action") if name in data.features]
    for name in vectors:
        _require_statistics(data.meta.stats[name], np.stack([row[name].reshape(-1) for row in rows]), name)
    for name in data.meta.camera_keys:
        mean = np.mean([row[name].mean((1, 2), keepdim=True) for row in rows], axis=0)
        np.testing.assert_allclose(data.meta.stats[name]["mean"], mean, atol=0.02, err_msg=name)
    if data.num_episodes > 1:  # the statistics of what is left come from those of each episode
        with tempfile.TemporaryDirectory() as folder:
            rest = delete_episodes(data, [0], output_dir=Path(folder) / "rest", repo_id="local/rest")
            left = np.stack([row["action"].reshape(-1) for row in rows if row["episode_index"] > 0])
            _require_statistics(rest.meta.stats["action"], left, "action, without episode 0", quantiles=False)
    return {
        "fps": data.fps,
        "names": {name: data.features[name]["names"] for name in vectors},
        **{name: [row[name].tolist() for row in rows] for name in (*vectors, "episode_index")},
        "task": [row["task"] for row in rows],
        "colours": {name: [row[name].mean((1, 2)).tolist() for row in rows] for name in data.meta.camera_keys},
    }


def _require_statistics(stored: dict[str, Any], values: np.ndarray, name: str, *, quantiles: bool = True) -> None:
    values = values.astype(np.float64)
    wanted = {"min": values.min(0), "max": values.max(0), "mean": values.mean(0), "std": values.std(0)}
    if quantiles:
        wanted |= {"q01": np.quantile(values, 0.01, axis=0), "q99": np.quantile(values, 0.99, axis=0)}
    for kind, value in wanted.items():
        np.testing.assert_allclose(stored[kind], value, rtol=1e-4, atol=1e-5, err_msg=f"{kind} of {name}")


if __name__ == "__main__":
    print(json.dumps(check(Path(sys.argv[1]))))
