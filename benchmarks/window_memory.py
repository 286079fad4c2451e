"""Peak memory of training runs that rotate through every window of made ComDe files. Linux only."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from rlpipe.formats import comde

STEPS, WIDTH = 500, 140
CASES = [(300, 100), (3000, 100), (3000, 300), (3000, 1000), (3000, None)]


def write(folder: Path, files: int) -> None:
    rng, order = np.random.default_rng(0), np.arange(STEPS) * 4 // STEPS
    (folder / "0").mkdir(parents=True)
    for number in range(files):
        values = {
            "observations": rng.random((STEPS, WIDTH), np.float32),
            "actions": rng.random((STEPS, 4), np.float32),
            "skills_idxs": order,
            "skills_order": order,
            "skills_done": np.diff(order, append=4),
            "target_skills": range(4),
            "source_skills/video1": range(4),
            "sequential_requirement": "sequential",
            "non_functionality": "speed",
            "parameter": str(dict.fromkeys(range(4), 1.0)),
        }
        comde.write(folder / f"0/data{number}.hdf5", values)


def peak_bytes(data: Path, window: int | None, out: Path) -> int:
    settings = f"task=custom algo=comde device=cpu train.steps=120 data.window={window or 'null'}".split()
    command = [sys.executable, "-m", "rlpipe.train", *settings, f"data.path={data}", f"out={out}"]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).pid, 0)
    assert status == 0, command
    shutil.rmtree(out)
    return usage.ru_maxrss * 1024


def main() -> None:
    print("| Files | `data.window` | Peak memory, GB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for files, window in CASES:
            if not (data := Path(folder, str(files))).exists():
                write(data, files)
            print(
                f"| {files:,} | {window or 'all'} | {peak_bytes(data, window, Path(folder, 'run')) / 1e9:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
