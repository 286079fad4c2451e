"""Wall time and peak memory of `python -m rlpipe.audit` on a D4RL file, and on that file repeated. Linux only."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py


def measure(*arguments: object) -> tuple[float, float, bytes]:
    """Return seconds, peak megabytes and the output of one fresh process."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "rlpipe.audit", *map(str, arguments)], stdout=subprocess.PIPE)
    output, usage = process.stdout.read(), os.wait4(process.pid, 0)[2]
    return time.perf_counter() - started, usage.ru_maxrss / 1e3, output


def repeat(source: Path, target: Path, times: int) -> Path:
    with h5py.File(source) as old, h5py.File(target, "w") as new:
        for name in old.keys() & {"observations", "next_observations", "actions", "rewards", "terminals", "timeouts"}:
            values = old[name][()]
            repeated = new.create_dataset(name, (times * len(values), *values.shape[1:]), values.dtype)
            for start in range(0, len(repeated), len(values)):
                repeated[start : start + len(values)] = values
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--times", type=int, default=5, help="how often the longer file repeats it")
    given = parser.parse_args()
    seconds, peaks, _ = zip(*(measure("--help") for _ in range(3)), strict=True)
    print(f"The imports alone: {statistics.median(seconds):.1f} s, {max(peaks):.0f} MB")
    with tempfile.TemporaryDirectory() as folder:
        longer = repeat(given.file, Path(folder, "longer.hdf5"), given.times)
        for path, *flags in ([given.file], [given.file, "--html", Path(folder, "page.html")], [longer]):
            seconds, peaks, outputs = zip(*(measure(path, "--json", *flags) for _ in range(3)), strict=True)
            report = json.loads(outputs[0])
            found = {f"{each['severity']} {each['kind']}": len(each["rows"] or ()) for each in report["findings"]}
            figures = f"{statistics.median(seconds):.1f} s, {max(peaks):.0f} MB"
            print(f"{report['rows']:,} rows{', with the page' * bool(flags)}: {figures}. Rows by finding: {found}")


if __name__ == "__main__":
    main()
