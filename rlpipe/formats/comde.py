"""Read ComDe's layout: one trajectory per HDF5 file, with its skills and the instruction that it follows."""

import ast
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from rlpipe import comde_keys, schema
from rlpipe.comde_keys import LONGEST_TASK, NON_FUNCTIONALITIES, REQUIREMENTS
from rlpipe.errors import DataError
from rlpipe.formats.columns import plain, take_group
from rlpipe.formats.io.errors import missing_keys
from rlpipe.formats.io.hdf5 import Group, first_whole, hdf5_files, open_hdf5
from rlpipe.formats.io.paths import by_number
from rlpipe.formats.reader import NoSteps, ReadOptions
from rlpipe.schema import Recording

TITLE = "ComDe HDF5 (a file or a folder)"

_PER_STEP = ("observations", "actions", "skills_idxs", "skills_order", "skills_done")
_PER_TASK = ("target_skills", "source_skills", "sequential_requirement", "non_functionality", "parameter")
_MOST_SKILLS = 4096


def matches(path: Path) -> bool:
    def has_skills(file: Group) -> bool:
        return ("skills_idxs" in file or "target_skills" in file) and "terminals" not in file

    return first_whole(parts(path, ReadOptions()), has_skills)


def parts(path: Path, options: ReadOptions) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = hdf5_files(path, "[0-9]*/*") or hdf5_files(path)
    return [file for file in files if "_mapping" not in file.name]


def read(path: Path, options: ReadOptions) -> Iterator[Recording]:
    return options.each(options.parts or parts(path, options), _trajectory)


def write(path: Path, values: Mapping[str, Any]) -> None:
    with h5py.File(path, "w") as file:
        file.update(values)


def _trajectory(path: Path) -> Recording:
    with open_hdf5(path) as file:
        stored: dict[str, Any] = {
            name: np.asarray(item[()]) if name.partition("/")[0] in (*_PER_STEP, *_PER_TASK, "rewards") else item
            for name, item in file.arrays().items()
        }
        found = {name.partition("/")[0] for name in stored}
        if missing := [name for name in (*_PER_STEP, *_PER_TASK) if name not in found]:
            raise missing_keys(path, missing, found)
        arrays = {name: stored[name] for name in (*_PER_STEP, "rewards") if name in found}
        if not (length := len(arrays["actions"])):
            raise NoSteps(path)
        for name, array in arrays.items():
            if len(array) != length:
                raise DataError(f"{path}: {name!r} has {len(array):,} rows and 'actions' has {length:,}")
        videos = take_group(stored, "source_skills")
        source = np.concatenate([np.ravel(videos[name]) for name in sorted(videos, key=by_number)])
        per_task = {
            comde_keys.SOURCE_SKILLS: _padded(source, f"{path}: 'source_skills'"),
            comde_keys.TARGET_SKILLS: _padded(np.ravel(stored["target_skills"]), f"{path}: 'target_skills'"),
            comde_keys.REQUIREMENT: _requirement(_text(stored["sequential_requirement"]), path),
            comde_keys.NON_FUNCTIONALITY: _non_functionality(_text(stored["non_functionality"]), path),
        }
        skills = _ids(arrays["skills_idxs"].reshape(length), f"{path}: 'skills_idxs'")
        order, done = (arrays[name].reshape(length) for name in ("skills_order", "skills_done"))
        if not np.isin(done, (0, 1)).all():
            raise DataError(f"{path}: 'skills_done' must be 0 or 1")
        starts = np.append(True, (order[1:] != order[:-1]) | (skills[1:] != skills[:-1]))
        infos = {
            comde_keys.SKILL: skills,
            (schema.INFO, "skills_order"): order.astype(np.int64),
            comde_keys.SKILL_DONE: done.astype(bool),
            comde_keys.SKILL_START: arrays["observations"][starts][starts.cumsum() - 1].astype(np.float32),
            comde_keys.PARAMETER: _parameters(_text(stored["parameter"]), skills, path),
            **{key: np.broadcast_to(value, (length, *value.shape)) for key, value in per_task.items()},
        }
    return Recording(
        source=str(path),
        observations=arrays["observations"],
        actions=arrays["actions"],
        rewards=arrays.get("rewards"),
        episode_lengths=[length],
        infos={key[-1]: array for key, array in infos.items()},
    )


def _text(stored: np.ndarray) -> str:
    return str(plain(stored.reshape(()))).strip()


def _ids(values: np.ndarray, name: str) -> np.ndarray:
    if values.dtype.kind not in "iuf" or not ((values >= 0) & (values < _MOST_SKILLS) & (values % 1 == 0)).all():
        raise DataError(f"{name} must hold skill ids: whole numbers from 0 to {_MOST_SKILLS - 1}")
    return values.astype(np.int64)


def _padded(skills: np.ndarray, name: str) -> np.ndarray:
    if not 0 < len(skills := _ids(skills[skills != -1], name)) <= LONGEST_TASK:
        raise DataError(f"{name} lists {len(skills):,} skills, and must list from 1 to {LONGEST_TASK}")
    return np.concatenate([skills, np.full(LONGEST_TASK - len(skills), -1)]).astype(np.int16)


def _requirement(text: str, path: Path) -> np.ndarray:
    """Return its kind, and for a replacement the old skill and the new."""
    if not (match := re.fullmatch(r"sequential|reverse|replace\s+(\d{1,9})\s+with\s+(\d{1,9})", text.lower())):
        raise DataError(
            f"{path}: 'sequential_requirement' is {text[:60]!r}, not 'sequential', 'reverse' or 'replace ID with ID'"
        )
    swap = _ids(np.array(match.groups(), int), f"{path}: 'sequential_requirement'") if match[1] else (-1, -1)
    return np.array([REQUIREMENTS.index(match[0].split()[0]), *swap], np.int16)


def _non_functionality(text: str, path: Path) -> np.ndarray:
    if text.lower() not in NON_FUNCTIONALITIES:
        raise DataError(f"{path}: 'non_functionality' is {text[:60]!r}, not one of: {', '.join(NON_FUNCTIONALITIES)}")
    return np.array(NON_FUNCTIONALITIES.index(text.lower()))


def _parameters(text: str, skills: np.ndarray, path: Path) -> np.ndarray:
    """Return the active skill's value in each row."""
    wanted = f"{path}: 'parameter' must be a literal dict from skill id to number"
    try:
        # NumPy 2 prints its numbers as calls, such as np.float64(0.1). Their names are dropped, not looked up.
        literal = ast.literal_eval(re.sub(r"\bnp\.(?:float|u?int)\d+\(", "(", text))
        values = {int(skill): float(value) for skill, value in literal.items()}
    except (ValueError, TypeError, SyntaxError, AttributeError, RecursionError, MemoryError, OverflowError):
        raise DataError(f"{wanted}, but is {text[:60]!r}") from None
    if lacking := [skill for skill in np.unique(skills).tolist() if not abs(values.get(skill, np.nan)) < 1e38]:
        raise DataError(f"{wanted}, but has no finite number for skill {lacking[0]}")
    return np.array([values[skill] for skill in skills.tolist()], np.float32)
