"""Updates per second of whole runs on a GPU, on made data. Sampling is included, and rates are summed over seeds."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from made_data import CAMERAS, write_aloha, write_made_data

import rlpipe

ROUNDS = 5


class Stopwatch(rlpipe.Hook):
    """Times rounds of `every` updates, after one that warms up. Hooks come after a wait for the device."""

    def __init__(self, every: int) -> None:
        self.every = every
        self.times: dict[int, float] = {}

    def after_updates(self, trainer: Any) -> None:
        self.times.setdefault(trainer.step, time.perf_counter())


def measure(name: str, updates: int, *overrides: str) -> None:
    quiet = [f"{section}.every=0" for section in ("eval", "checkpoint")]
    with tempfile.TemporaryDirectory() as out:
        # One more update, since the last step's hooks wait for the curves and the checkpoint.
        run = ("task=custom", "data.holdout=0", f"train.steps={(ROUNDS + 1) * updates + 1}", f"out={out}", *quiet)
        result = rlpipe.fit(*run, *overrides, hooks=[watch := Stopwatch(updates)])
    runs, times = result.get("runs", [result]), list(watch.times.values())
    rates = [len(runs) * updates / (times[number + 1] - times[number]) for number in range(ROUNDS)]
    figures = f"{statistics.median(rates):,.1f} | {min(rates):,.1f}-{max(rates):,.1f}"
    print(f"| {name} | {figures} | {runs[0]['precision']} | {runs[0]['compiled']} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="check the script on a CPU, with tiny sizes")
    rehearse = parser.parse_args().rehearse
    if not rehearse and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    print("A rehearsal on the CPU" if rehearse else torch.cuda.get_device_name())
    print("| | Updates/s | Range | Precision | Compiled |\n|---|---|---|---|---|")
    device, many, few = ("device=cpu", 10, 1) if rehearse else ("device=cuda", 1000, 10)
    with tempfile.TemporaryDirectory() as os.environ["RLPIPE_HOME"]:
        folder = Path(os.environ["RLPIPE_HOME"])
        iql = (device, "algo=iql", f"data.path={write_made_data(folder / 'made.hdf5', 1_000_000)}")
        graph = ("compile=true", "cuda.graph=true")
        measure("IQL, eager", many // 10, *iql, "compile=false")
        measure("IQL, compiled", many, *iql, "compile=true")
        measure("IQL, CUDA graph", many, *iql, *graph)
        measure("IQL, CUDA graph, prefetched", many, *iql, *graph, "cuda.table=host")
        measure("IQL, CUDA graph, 16 seeds", many, *iql, *graph, f"seeds={list(range(16))}")
        # The frames and batches of the two papers. Compiling either would take most of the ten minutes.
        for algo, size, cameras, batch in (("act", (480, 640), CAMERAS, 8), ("diffusion", (96, 96), CAMERAS[:1], 64)):
            (data := folder / algo).mkdir()
            write_aloha(data, 2, (64, 64) if rehearse else size, cameras)
            run = (device, f"algo={algo}{'_small' * rehearse}", f"data.path={data}", f"train.batch_size={batch}")
            for amp in ("false", "true"):
                measure(f"`{algo}`, `amp={amp}`", few, *run, "algo.pretrained=null", "compile=false", f"amp={amp}")


if __name__ == "__main__":
    main()
