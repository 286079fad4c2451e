"""Measure the time and peak memory of `rlpipe audit` on a D4RL file, and on that file repeated. Linux only."""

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


def measure(*arguments: object) -> tuple[float, float, float, bytes]:
    """Return seconds, CPU seconds, peak megabytes and the output of one fresh process."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "rlpipe.audit", *map(str, arguments)], stdout=subprocess.PIPE)
    output, usage = process.stdout.read(), os.wait4(process.pid, 0)[2]
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3, output


def figures(*arguments: object) -> tuple[str, bytes]:
    """Return the median figures of three runs as text, and the first run's output."""
    seconds, cpu, peaks, outputs = zip(*(measure(*arguments) for _ in range(3)), strict=True)
    return f"{statistics.median(seconds):.1f} s, {statistics.median(cpu):.1f} s of CPU, {max(peaks):.0f} MB", outputs[0]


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
    print(f"--help: {figures('--help')[0]}")
    with tempfile.TemporaryDirectory() as folder:
        longer = repeat(given.file, Path(folder, "longer.hdf5"), given.times)
        for path, *flags in ([given.file], [given.file, "--html", Path(folder, "page.html")], [longer]):
            text, output = figures(path, "--json", *flags)
            report = json.loads(output)
            found = {f"{each['severity']} {each['kind']}": len(each["rows"] or ()) for each in report["findings"]}
            print(f"{report['rows']:,} rows{', with the page' * bool(flags)}: {text}. Rows by finding: {found}")


if __name__ == "__main__":
    main()
