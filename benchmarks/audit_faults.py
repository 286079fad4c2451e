"""Plant one fault at a time in real recordings, and count how many the audit finds.

A fault counts as found if a finding of its kind names a planted row that the untouched data's findings do not.
"""

import argparse
import logging
import os
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import rlpipe
from rlpipe.analysis.audit.scan import Audit, audit

Data = dict[str, np.ndarray]
"""Arrays under D4RL's names, and `frames` where there is a camera."""
Planted = list[int] | None
"""The rows that a finding should name. None if the data has no place for the fault."""
Source = tuple[str, Path | rlpipe.Recording]

PATTERNS = (
    "d4rl/*.hdf5",
    "minari/*/*/*-v*",
    "rllib/*/*",
    "lerobot/v1_*/*",
    "lerobot/v2.1*",
    "lerobot/v3*",
    "pusht/*.zarr",
    "robomimic/*.hdf5",
    "d3rlpy/*.h5",
)
MOST_FRAMES = 800


def arrays_of(path: Path | rlpipe.Recording, report: Audit) -> Data:
    """Return the rows as `load` gives them, with all of the state in one vector, and one camera."""
    cameras = [key[-1] for key in report.ranges if key[:2] == ("observation", "images")]
    cameras = cameras[: int(report.table.lengths.sum() <= MOST_FRAMES)]
    rows = rlpipe.load(path, cameras=cameras, image_size=120, skip_damaged=True)[:]

    def state(observation: Any) -> np.ndarray:
        if not hasattr(observation, "exclude"):
            return observation.numpy()
        parts = observation.exclude("images").flatten_keys()
        return np.concatenate([parts[name].reshape(len(rows), -1) for name in sorted(parts.keys())], axis=1)

    data = {"observations": state(rows["observation"]), "actions": rows["action"].numpy()}
    data |= {f"{name}s": rows["next", name][:, 0].numpy() for name in ("terminal", "timeout")}
    data["rewards"] = rows.get(("next", "reward"), torch.zeros(len(rows), 1))[:, 0].numpy()
    if rows["next", "known"].all():
        data["next_observations"] = state(rows["next", "observation"])
    if cameras:
        data["frames"] = rows["observation", "images", cameras[0]].numpy()
    data["last"] = np.diff(rows["episode"], append=-1) != 0
    return {name: np.array(array) for name, array in data.items()}


def audit_of(data: Data) -> Audit:
    observations = data["observations"]
    return audit(
        rlpipe.Recording(
            source="planted",
            observations={"state": observations, "images/camera": data["frames"]} if "frames" in data else observations,
            terminal_resets=not (data["terminals"] & ~data["last"]).any(),
            **{name: data.get(name) for name in ("actions", "rewards", "terminals", "timeouts", "next_observations")},
        )
    )


def pick(rng: np.random.Generator, mask: np.ndarray) -> int | None:
    return int(rng.choice(np.flatnonzero(mask))) if mask.any() else None


def inner_row(data: Data, rng: np.random.Generator, room: int = 3) -> int | None:
    """Return a row with no flag among the `room` rows to either side."""
    flags = np.pad(data["last"] | data["terminals"], room, constant_values=True)
    return pick(rng, np.convolve(flags, np.ones(2 * room + 1), "valid") == 0)


def followed_ends(data: Data) -> np.ndarray:
    return np.append(data["last"][:-1], False)


def episodes_of(data: Data) -> list[np.ndarray]:
    return np.split(np.arange(len(data["last"])), np.flatnonzero(followed_ends(data)) + 1)


def take(data: Data, rows: np.ndarray) -> None:
    data.update({name: array[rows] for name, array in data.items()})


def unflagged_reset(data: Data, rng: np.random.Generator, report: Audit) -> Planted:
    """Clear an end's flag. A recorder that misses a reset stores the new start as the successor."""
    ends = followed_ends(data)
    ends[named(report, "flag_without_reset") + named(report, "terminal_run")] = False
    if (row := pick(rng, ends)) is None:
        return None
    data["terminals"][row] = data["timeouts"][row] = False
    if "next_observations" in data:
        data["next_observations"][row] = data["observations"][row + 1]
    return [row]


def flag_without_reset(data: Data, rng: np.random.Generator, report: Audit) -> Planted:
    if (row := inner_row(data, rng)) is None:
        return None
    walks_on = (data["terminals"] & ~data["last"]).any()
    data["timeouts" if walks_on else rng.choice(["terminals", "timeouts"])][row] = data["last"][row] = True
    return [row]


def terminal_at_time_limit(data: Data, rng: np.random.Generator, report: Audit) -> Planted:
    table = report.table
    rows = table.ends[~table.terminal & (table.lengths == table.time_limit)]
    data["terminals"][rows], data["timeouts"][rows] = True, False
    return rows.tolist() if len(rows) > 1 else None


def foreign_successor(data: Data, rng: np.random.Generator, report: Audit) -> Planted:
    ends = followed_ends(data)
    ends[named(report, "foreign_successor") + named(report, "flag_without_reset")] = False
    if "next_observations" not in data or (row := pick(rng, ends)) is None:
        return None
    data["next_observations"][row] = data["observations"][row + 1]
    return [row]


def terminal_run(data: Data, rng: np.random.Generator, report: Audit) -> Planted:
    if (row := inner_row(data, rng, 5)) is None:
        return None
    rows = np.arange(row, row + rng.integers(2, 5))
    data["terminals"][rows] = True
    return rows.tolist()


def cut_episode(data: Data, rng: np.random.Generator, report: Audit) -> Planted:
    """Stop an episode in its first half, with a timeout, in data that has another whole one."""
    whole = [rows for rows, cut in zip(episodes_of(data), report.table.cut, strict=True) if not cut and len(rows) > 5]
    if len(whole) < 2:
        return None
    rows = whole[rng.integers(len(whole))]
    row = rows[rng.integers(1, len(rows) // 2)]
    data["timeouts"][row] = data["last"][row] = True
    take(data, np.r_[: row + 1, rows[-1] + 1 : len(data["last"])])
    return [row]


def duplicate_episode(data: Data, rng: np.random.Generator, report: Audit) -> Planted:
    episodes, count = [rows for rows in episodes_of(data) if len(rows) > 1], len(data["last"])
    take(data, np.r_[:count, episodes[rng.integers(len(episodes))]])
    return [count]


def filler_rows(data: Data, rng: np.random.Generator, report: Audit) -> Planted:
    if (row := inner_row(data, rng, 5)) is None:
        return None
    rows = np.arange(row, row + rng.integers(1, 5))
    for name in data.keys() - {"frames"}:
        data[name][rows] = 0
    return rows.tolist()


def non_finite(data: Data, rng: np.random.Generator, report: Audit) -> Planted:
    name = rng.choice([name for name in ("observations", "actions", "rewards") if data[name].dtype.kind == "f"])
    place = tuple(rng.integers(data[name].shape))
    data[name][place] = rng.choice([np.nan, np.inf, -np.inf])
    return [place[0]]


def constant_column(data: Data, rng: np.random.Generator, report: Audit) -> Planted:
    column = pick(rng, np.ptp(data["observations"], axis=0) > 0)
    for name in data.keys() & {"observations", "next_observations"}:
        data[name][:, column] = data["observations"][0, column]
    return []


def action_out_of_bounds(data: Data, rng: np.random.Generator, report: Audit) -> Planted:
    """Put one value above the greatest, by between a quarter of the actions' range and twice it."""
    if (actions := data["actions"]).dtype.kind != "f":
        return None
    place = tuple(rng.integers(actions.shape))
    actions[place] = actions.max() + np.ptp(actions) * rng.uniform(0.25, 2)
    return [place[0]]


def frozen_frames(data: Data, rng: np.random.Generator, report: Audit) -> Planted:
    if "frames" not in data or (row := inner_row(data, rng, 10)) is None:
        return None
    data["frames"][row : row + 10] = data["frames"][row - 1]
    return list(range(row, row + 10))


def black_frames(data: Data, rng: np.random.Generator, report: Audit) -> Planted:
    if "frames" not in data:
        return None
    data["frames"][row := rng.integers(len(data["frames"]))] = 0
    return [row]


FAULTS: list[Callable[[Data, np.random.Generator, Audit], Planted]] = [
    unflagged_reset,
    flag_without_reset,
    terminal_at_time_limit,
    foreign_successor,
    terminal_run,
    cut_episode,
    duplicate_episode,
    filler_rows,
    non_finite,
    constant_column,
    action_out_of_bounds,
    frozen_frames,
    black_frames,
]


def finds_missing_frames(path: Path, rng: np.random.Generator) -> bool:
    """Cut a video short, in a copy of the data set."""
    with tempfile.TemporaryDirectory() as folder:
        videos = sorted(shutil.copytree(path, Path(folder, "copy"), copy_function=shutil.copyfile).rglob("*.mp4"))
        video = videos[rng.integers(len(videos))]
        os.truncate(video, int(video.stat().st_size * rng.uniform(0.1, 0.9)))
        return bool(named(audit(Path(folder, "copy")), "missing_frames"))


def named(report: Audit, kind: str) -> list[int]:
    found = [finding.rows for finding in report.findings if finding.fault.kind == kind]
    return [row for rows in found for row in rows.tolist()]


def is_found(kind: str, rows: list[int], before: Audit, after: Audit) -> bool:
    if rows:
        return bool(set(rows) & set(named(after, kind)))
    old, new = ({each.headline for each in report.findings if each.fault.kind == kind} for report in (before, after))
    return bool(new - old)


def arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder of real files that the tests read")
    parser.add_argument("--trials", type=int, default=10, help="per file and kind of fault")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kinds", nargs="+", default=[*(fault.__name__ for fault in FAULTS), "missing_frames"])
    logging.getLogger("rlpipe").addHandler(logging.NullHandler())
    return parser.parse_args()


def measure(sources: list[Source], given: argparse.Namespace) -> None:
    planted, missed = Counter(), defaultdict(Counter)
    print("Errors and warnings on the untouched files:")
    for number, (name, path) in enumerate(sources):
        untouched = audit(path)
        print(name)
        for finding in untouched.findings:
            if finding.fault.severity != "info":
                print(f"    {finding.fault.severity}: {finding.headline[:150]}", flush=True)
        if "missing_frames" in given.kinds and isinstance(path, Path) and any(path.rglob("*.mp4")):
            found = [finds_missing_frames(path, np.random.default_rng([given.seed, number, n])) for n in range(3)]
            planted["missing_frames"] += len(found)
            missed["missing_frames"] += Counter({name: found.count(False)})
        clean = arrays_of(path, untouched)
        before = audit_of(clean)
        for index, fault in enumerate(FAULTS):
            kind, rng, seen = fault.__name__, np.random.default_rng([given.seed, number, index]), set()
            for _ in range(given.trials * (kind in given.kinds)):
                wanted = [name for name in clean if name != "frames" or "frames" in kind]
                data = {name: clean[name].copy() for name in wanted}
                rows = fault(data, rng, before)
                if rows is None or (rows and (tuple(rows) in seen or set(rows) & set(named(before, kind)))):
                    continue
                seen.add(tuple(rows))
                planted[kind] += 1
                if not is_found(kind, rows, before, audit_of(data)):
                    missed[kind][name] += 1
    print("\n| Fault | Planted | Found | Missed in |\n|---|---|---|---|")
    for kind in filter(planted.get, given.kinds):
        where = ", ".join(f"{name} ({count})" for name, count in missed[kind].items())
        print(f"| {kind} | {planted[kind]} | {1 - missed[kind].total() / planted[kind]:.1%} | {where} |")
    print(f"| all | {planted.total()} | {1 - sum(map(Counter.total, missed.values())) / planted.total():.1%} | |")


def main() -> None:
    given = arguments(__doc__)
    paths = [path for pattern in PATTERNS for path in sorted(given.data.glob(pattern))]
    measure([(str(path.relative_to(given.data)), path) for path in paths], given)


if __name__ == "__main__":
    main()
