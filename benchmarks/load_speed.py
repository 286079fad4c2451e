"""Time and peak memory of `rlpipe.load`, against reading the same arrays with h5py. Linux only.

Every measurement runs in a fresh process, after its imports, with the file in the page cache.
"""

import argparse
import multiprocessing
import re
import statistics
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
from made_data import made_data

import rlpipe


def read_with_h5py(path: Path) -> object:
    with h5py.File(path) as file:
        return {name: file[name][()] for name in file}


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure(reader: str, path: Path) -> tuple[float, int]:
    """Return seconds, and the bytes by which peak memory exceeds what was in use before."""
    # A virtual machine is slow to hand out pages that were not in use just before, whichever reader gets them.
    np.ones(max(2**29, 2 * path.stat().st_size), np.uint8)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, started = memory("VmRSS"), time.perf_counter()
    _kept = rlpipe.load(path) if reader == "rlpipe" else read_with_h5py(path)
    return time.perf_counter() - started, memory("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["rlpipe"])

    print("| Rows | File | h5py, s | rlpipe, s | Time ratio | Peak over array size |\n|---|---|---|---|---|---|")
    cases = [
        (10**6, True, "gzip"),
        (10**6, True, None),
        (10**7, True, None),
        (10**6, False, None),
        (10**7, False, None),
    ]
    with tempfile.TemporaryDirectory() as folder, context.Pool(1, maxtasksperchild=1) as pool:
        path = Path(folder, "data.hdf5")
        for rows, successors, compression in cases:
            with h5py.File(path, "w") as file:
                for name, array in made_data(rows, successors=successors).items():
                    file.create_dataset(name, data=array, compression=compression)
                size = sum(file[name].nbytes for name in file)
            results = [{name: pool.apply(measure, (name, path)) for name in ("h5py", "rlpipe")} for _ in range(rounds)]
            plain, ours = (statistics.median(result[name][0] for result in results) for name in ("h5py", "rlpipe"))
            peak = max(result["rlpipe"][1] for result in results)
            kind = f"{compression or 'uncompressed'}{'' if successors else ', no `next_observations`'}"
            print(
                f"| {rows:,} | {kind} | {plain:.3f} | {ours:.3f} | {ours / plain:.2f} | {peak / size:.2f} |", flush=True
            )


if __name__ == "__main__":
    main()
