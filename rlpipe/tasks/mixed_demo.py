"""The `walker2d-mixed-demo` data set. Most of its episodes end in a fall, so imitating them does poorly."""

from pathlib import Path

from rlpipe.tasks.demo import record

# Another recipe needs a new name, so that runs on the old file can still resume.
FILE_NAME = "walker2d-mixed-demo-1.hdf5"
ROWS_BY_POLICY = (50_000, 30_000, 10_000, 10_000)


def collect(target: Path) -> None:
    record(target, "walker2d-mixed-demo", ROWS_BY_POLICY)
