"""Eight stacked IQL seeds against eight single runs, two at a time: whole commands, on made rows. Linux only."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
from made_data import made_data

SEEDS, AT_A_TIME, ROWS = 8, 2, 1_000_000


def train(data: Path, out: Path, steps: int, job: str, threads: int) -> int:
    """Return the command's peak resident memory."""
    settings = f"task=custom algo=iql compile=true train.steps={steps} {job}".split()
    command = [sys.executable, "-m", "rlpipe.train", *settings, f"data.path={data}", f"out={out}"]
    variables = os.environ | {"OMP_NUM_THREADS": str(threads)}
    job = subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(job.pid, 0)
    assert status == 0, command
    return usage.ru_maxrss * 1024


def measure(data: Path, out: Path, steps: int, jobs: list[str], at_a_time: int) -> str:
    threads = max(1, len(os.sched_getaffinity(0)) // at_a_time)
    train(data, out / "fill-the-compiler's-cache", 1, jobs[0], threads)
    started = time.perf_counter()
    with ThreadPoolExecutor(at_a_time) as pool:
        peaks = list(pool.map(lambda job: train(data, out / "timed" / job, steps, job, threads), jobs))
    seconds = time.perf_counter() - started
    summaries = [json.loads(path.read_text()) for path in (out / "timed").rglob("summary.json")]
    assert [(summary["steps"], summary["compiled"]) for summary in summaries] == [(steps, True)] * SEEDS
    side_by_side = SEEDS * at_a_time // len(jobs)
    rate = side_by_side * statistics.median(summary["updates_per_second"] for summary in summaries)
    return f"{seconds:.0f} | {rate:.0f} | {sum(peaks) / 1e9:.2f} | {sum(sorted(peaks)[-at_a_time:]) / 1e9:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--width", type=int, default=256, help="of the two hidden layers")
    given = parser.parse_args()
    steps, hidden = given.steps, f"algo.hidden=[{given.width},{given.width}]"
    ways = {
        "Single runs, two at a time": ([f"seed={seed} {hidden}" for seed in range(SEEDS)], AT_A_TIME),
        "Stacked": ([f"seeds=[{','.join(map(str, range(SEEDS)))}] {hidden}"], 1),
    }
    print("| | Seconds | Updates/s, all seeds | Memory of all processes, GB | At any one time, GB |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(data := Path(folder, "made.hdf5"), "w") as file:
            file.update(made_data(ROWS))
        for name, (jobs, at_a_time) in ways.items():
            print(f"| {name} | {measure(data, Path(folder, str(at_a_time)), steps, jobs, at_a_time)}", flush=True)


if __name__ == "__main__":
    main()
