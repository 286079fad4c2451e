"""The steps that SAC needs to swing up Pendulum, and those that RLPD needs with five of that SAC's episodes."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import rlpipe

COMMON = ("task=custom", "env.id=Pendulum-v1", "train.steps=0", "algo.hidden=[64,64]", "train.batch_size=64")
COMMON += (
    "online.warmup=200",
    "eval.every=100",
    "eval.episodes=20",
    "eval.seed=0",
    "eval.video=false",
    "compile=false",
)


def curve(folder: Path, *settings: str) -> dict[int, float]:
    rlpipe.fit(*COMMON, "log.every=100", f"out={folder}", *settings)
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {line["env_steps"]: line["eval/return_mean"] for line in lines if "eval/return_mean" in line}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--wanted", type=float, default=-200, help="the return at which each run stops")
    given = parser.parse_args()
    stop = (f"seed={given.seed}", "stop.metric=eval.return_mean", f"stop.at_least={given.wanted}", "online.steps=15000")
    curves = {"SAC": curve(given.out / "sac", "algo=sac", *stop)}
    recording = [f"run={given.out / 'sac'}", f"out={given.out / 'demonstrations.hdf5'}", "episodes=5"]
    subprocess.run([sys.executable, "-m", "rlpipe.collect", *recording], check=True)
    curves["RLPD"] = curve(given.out / "rlpd", "algo=rlpd", f"data.path={given.out / 'demonstrations.hdf5'}", *stop)
    for name, returns in curves.items():
        print(f"{name} returns {returns[max(returns)]:.0f} after {max(returns):,} steps")
