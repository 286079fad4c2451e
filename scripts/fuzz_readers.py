"""Cut and alter small files of every layout, and check that each gives rows or a DataError. Needs the dev extra.

A case is named by its layout and its seed: `--layouts xarm --first 17 --cases 1 --keep FOLDER` makes it again.
"""

import argparse
import importlib
import json
import logging
import multiprocessing
import os
import pickle
import pkgutil
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import rlpipe
from rlpipe.buffers.table_layout import build_table
from rlpipe.data.sources import LoadOptions, Sources
from rlpipe.formats.io.tfrecord import records
from rlpipe.schema import LazyFrames

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "test"))
from formats.layouts import LAYOUTS, random_episodes, table, tfrecord

CPU_SECONDS = 5
WALL_SECONDS = 60
MOST_GROWTH = 2**30
MEMORY_CAP = 6 * 2**30  # above what the process has mapped; it only protects the machine
GOOD = ("rows", "DataError")

# Where HDF5, MP4, zip, NumPy, PNG and JPEG keep sizes and offsets.
MARKS = re.compile(rb"GCOL|HEAP|TREE|SNOD|st(?:sz|ts|sc|co|sd|ss)|avcC|elst|mdhd|PK\x01\x02|NUMPY|IHDR|\xff\xc0")
NUMBERS = [0, 1, -1, 2, 255, 2**16, 2**24, 2**31 - 1, 2**32 - 1, 2**40, 2**63 - 1]
VALUES = [*NUMBERS, 10**30, 0.5, 1e300, float("nan"), None, True, "", "text", "../x", "{0}", [], [[]], [1, "a"], {}]


def altered_bytes(data: bytes, rng: random.Random) -> bytes:
    if rng.random() < 0.15:
        return data[: rng.randrange(len(data) + 1)]
    changed = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        near = int(rng.expovariate(1 / 600)) % (len(changed) + 1)  # headers and footers matter most
        marks = [mark.start() + rng.randrange(80) for mark in MARKS.finditer(changed)] or [near]
        place = rng.choice([near, len(changed) - near, rng.randint(0, len(changed)), rng.choice(marks)])
        size = rng.choice([1, 2, 4, 8])
        number = (rng.choice([*NUMBERS, *range(8, 72, 8)]) % 256**size).to_bytes(size, rng.choice(["little", "big"]))
        flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in changed[place : place + 1])
        new, gone = rng.choice(
            [(number, size), (flipped, 1), (rng.randbytes(size), size)] * 3 + [(b"", size), (number, 0)]
        )
        changed[place : place + gone] = new
    return bytes(changed)


def altered_array(array: np.ndarray, rng: random.Random) -> np.ndarray:
    rows = np.atleast_1d(array)
    choices = [rows[1:], rows[:0], rows[..., :0], rows[..., :1], rows[None], rows[..., None], rows.T, rows.ravel()[:1]]
    choices += [np.array(1.0), np.zeros(rows.shape, rng.choice(["S2", "c8", "?", "g", "u8", "i4,f4"]))]
    choices += [np.full(rows.shape, rng.choice([*NUMBERS, np.nan, np.inf, 1e300]))]
    return rng.choice(choices)


def altered_value(value: Any, rng: random.Random) -> Any:
    """Replace, remove or rename one part."""
    if isinstance(value, np.ndarray) and rng.random() < 0.8:
        return altered_array(value, rng)
    if isinstance(value, str) and value.startswith('{"') and rng.random() < 0.9:
        return json.dumps(altered_value(json.loads(value), rng))
    if not (value := value.copy() if isinstance(value, dict | list) else None) or rng.random() < 0.05:
        return rng.choice(VALUES)
    key, draw = rng.choice(list(value) if isinstance(value, dict) else range(len(value))), rng.random()
    if draw < 0.1:
        del value[key]
    elif draw < 0.25 and isinstance(value, dict):
        value[rng.choice([f"{key}/a", f"{key}/", f"infos/{key}", f"metadata/{key}", "infos", "t", "next", ""])] = value[
            key
        ]
    else:
        value[key] = altered_value(value[key], rng)
    return value


def alter_hdf5(path: Path, rng: random.Random) -> None:
    with h5py.File(path, "a") as file:
        names: list[str] = []
        file.visit(names.append)
        item = file[name := rng.choice(names)]
        old = np.asarray(item[()]) if isinstance(item, h5py.Dataset) else np.zeros((3, 2))
        del file[name]
        draw = rng.randrange(8)
        if draw == 0:
            shape = [rng.choice([side, 10**4, 10**8]) for side in old.shape[:2] or (1,)]
            file.create_dataset(name, (*shape, *old.shape[2:]), "u1", chunks=rng.choice([None, True]))
        elif draw == 1:
            file[name] = rng.choice(
                [h5py.SoftLink(f"/{rng.choice(names)}"), file["/"], h5py.Empty("f4"), np.dtype("f4")]
            )
        elif draw == 2:
            file[f"{name}/{rng.choice(['a', 'images', 'images/a', 'state'])}"] = old
        elif draw > 3:
            file[name] = altered_array(old, rng)


def alter_table(path: Path, rng: random.Random) -> None:
    rows = (
        pq.read_table(path)
        if path.suffix == ".parquet"
        else pa.ipc.open_stream(path.read_bytes().removeprefix(b"ARROW1\0\0")).read_all()
    )
    columns: dict[str, Any] = {name: rows[name].combine_chunks() for name in rows.column_names}
    cells, row = columns.pop(name := rng.choice(list(columns))).to_pylist(), rng.randrange(len(rows))
    cells[row] = altered_value(cells[row], rng) if not isinstance(cells[row], bytes) else altered_bytes(cells[row], rng)
    table(path, columns | rng.choice([{}, {name: cells}, {name: cells}, {name: [cells[row]] * len(rows)}]))


def alter_content(path: Path, rng: random.Random) -> None:
    """Leave a well-formed file with the wrong things in it. Checksums would stop changed bytes early."""
    if path.suffix in (".hdf5", ".h5"):
        alter_hdf5(path, rng)
    elif path.suffix in (".parquet", ".arrow"):
        alter_table(path, rng)
    elif path.suffix.startswith(".tfrecord"):
        payloads = [record.read()[0] for record in records(path)]
        payloads[number] = altered_bytes(payloads[number := rng.randrange(len(payloads))], rng)
        path.write_bytes(tfrecord(payloads))
    elif path.suffix == ".pkl":
        path.write_bytes(pickle.dumps(altered_value(pickle.loads(path.read_bytes()), rng)))
    elif path.suffix == ".npz" and rng.random() < 0.5:
        np.savez(path, **altered_value(dict(np.load(path)), rng))
    elif path.suffix in (".npz", ".zip"):
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        chosen = rng.choice(list(members))
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in members.items():
                is_header = name.endswith(".zarray") and rng.random() < 0.7
                if name == chosen:
                    data = json.dumps(altered_value(json.loads(data), rng)) if is_header else altered_bytes(data, rng)
                archive.writestr(name, data)
    else:
        lines = path.read_text().splitlines()
        lines[number] = json.dumps(altered_value(json.loads(lines[number := rng.randrange(len(lines))]), rng))
        path.write_text("\n".join(lines))


def alter(folder: Path, rng: random.Random) -> None:
    path = rng.choice(sorted(path for path in folder.rglob("*") if path.is_file()))
    whole = path.read_bytes()
    if (draw := rng.random()) < 0.02:
        return path.unlink()
    if draw < 0.5:
        try:
            return alter_content(path, rng)
        except Exception:  # it is a video, say, or the format cannot hold that value
            pass
    path.write_bytes(altered_bytes(whole, rng))


def read(source: Path, rng: random.Random) -> None:
    """In one of the three ways that rlpipe has, down to the last frame."""
    way, skip = rng.choice(["load", "load", "stream", "parts"]), rng.random() < 0.3
    if way == "load":
        rlpipe.load(source, skip_damaged=skip, all_rows=True, image_size=rng.choice([None, 8]))[:]
        return
    sources = Sources(source, LoadOptions(skip_damaged=skip, non_finite=way == "stream"))
    if way == "parts":
        for part in sources.parts():
            if (episodes := sources.episodes_of([part])) is not None:
                rows = build_table(episodes, sources.options)
                rows[:]
        return
    for piece in sources.each[0].stream():
        for part in (*piece.observations.values(), *piece.final_observations.values()):
            if isinstance(part, LazyFrames):
                list(part)


def outcome(source: Path, rng: random.Random) -> str:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # either ends the process
    signal.alarm(WALL_SECONDS)
    try:
        read(source, rng)
        found = "rows"
    except rlpipe.DataError:
        found = "DataError"
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/rlpipe/" in frame.filename]
        found = f"exception: {type(error).__name__} in {Path(frames[-1].filename).name}:{frames[-1].lineno}, {error}"[
            :200
        ]
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.alarm(0)
    return "memory" if 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) > MOST_GROWTH else found


def work(layout: str, seeds: range, folder: Path, keep: Path | None, results: Connection) -> None:
    os.environ["RLPIPE_HOME"] = str(folder / "home")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # progress bars
    logging.disable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + MEMORY_CAP,) * 2)
    clean, case = folder / "clean", folder / "case"
    source = LAYOUTS[layout](clean, random_episodes(np.random.default_rng(0), [3, 1, 4]))
    for seed in seeds:
        for used in (case, folder / "home"):
            shutil.rmtree(used, ignore_errors=True)
        alter(shutil.copytree(clean, case), rng := random.Random(f"{layout} {seed}"))
        if keep:
            shutil.copytree(case, keep / f"{layout}-{seed}", dirs_exist_ok=True)
        results.send(found := outcome(case / source.relative_to(clean), rng))
        if found == "memory":
            return  # a peak cannot be measured twice


def outcomes(layout: str, seeds: range, keep: Path | None) -> Iterator[str]:
    """Yield each seed's, from a process that is replaced whenever it dies."""
    context = multiprocessing.get_context("fork")
    while seeds:
        with tempfile.TemporaryDirectory() as folder:
            results, sender = context.Pipe(duplex=False)
            process = context.Process(target=work, args=(layout, seeds, Path(folder), keep, sender))
            process.start()
            sender.close()
            try:
                while True:
                    yield results.recv()
                    seeds = seeds[1:]
            except EOFError:
                process.join()
        if process.exitcode:
            yield "hang" if -process.exitcode in (signal.SIGPROF, signal.SIGALRM) else f"crash: {process.exitcode}"
            seeds = seeds[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--cases", type=int, default=1000, help="for each layout")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--keep", type=Path, help="a folder for a copy of each case")
    arguments = parser.parse_args()
    for module in pkgutil.walk_packages(rlpipe.formats.__path__, "rlpipe.formats."):  # once, not in each process
        importlib.import_module(module.name)
    seeds, total = range(arguments.first, arguments.first + arguments.cases), Counter[str]()
    for layout in arguments.layouts:
        counts = Counter[str]()
        for seed, found in zip(seeds, outcomes(layout, seeds, arguments.keep), strict=True):
            counts[found.partition(":")[0]] += 1
            if found not in GOOD:
                print(f"  {layout}, seed {seed}: {found}", flush=True)
        print(f"{layout}: {dict(sorted(counts.items()))}", flush=True)
        total += counts
    times = os.times()
    print(f"In all: {dict(sorted(total.items()))}, in {times.children_user + times.children_system:.0f} CPU seconds")
    sys.exit(bool(total.keys() - set(GOOD)))


if __name__ == "__main__":
    main()
