"""Read robomimic's layout: HDF5 files with a group per demonstration. MimicGen, LIBERO and RoboCasa use it too."""

import logging
import re
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats import robot_columns
from rlpipe.formats.columns import holds_frames, plain, take_group
from rlpipe.formats.io.errors import missing_keys, reading
from rlpipe.formats.io.hdf5 import Array, Group, first_whole, hdf5_files, open_hdf5
from rlpipe.formats.io.paths import by_number
from rlpipe.formats.io.text import parse_metadata
from rlpipe.formats.reader import NoSteps, ReadOptions
from rlpipe.formats.robot_columns import (
    Images,
    camera_name,
    first_encoded,
    first_of,
    is_camera,
    is_encoded_camera,
    is_image,
    is_text,
    within,
)
from rlpipe.formats.robot_parts import with_parts
from rlpipe.formats.roles import ColumnRoles
from rlpipe.formats.selection import select_columns
from rlpipe.schema import TEXTS, Recording

TITLE = "robomimic and LIBERO HDF5 (a file or a folder)"
OPTIONS = ("columns",)

_OBJECTS = re.compile(r"obs/objects?([-_/].*)?")
_INSTRUCTION = "language_instruction"
_LIBERO_KEYS = {"obs/ee_states", "obs/gripper_states", "obs/joint_states"}


def matches(path: Path) -> bool:
    return first_whole(_files(path), lambda file: "actions" not in file and bool(_demos(file)))


def parts(path: Path, options: ReadOptions, *, columns: ColumnRoles | None = None) -> list[tuple[Path, str]]:
    def listed(path: Path) -> list[tuple[Path, str]]:
        with open_hdf5(path) as file:
            if not (demos := _demos(file)):
                raise missing_keys(path, ["data/demo_0"], file)
            return [(path, name) for name in demos]

    return [part for found in options.each(_files(path), listed) for part in found] if path.is_dir() else listed(path)


def read(path: Path, options: ReadOptions, *, columns: ColumnRoles | None = None) -> Iterator[Recording]:
    numbers = {file: number for number, file in enumerate(_files(path))} if path.is_dir() else {}
    for own, group in groupby(options.parts or parts(path, options), lambda part: part[0]):
        demos = [name for _, name in group]
        with options.guard(), open_hdf5(own) as file:
            metadata = _metadata(file, set(demos))
            if numbers:  # the masks of one file would be taken for those of all
                del metadata["masks"]
                metadata["files"] = [each.name for each in numbers]
            for recording in options.each(demos, partial(_demo, file["data"], metadata, columns, options)):
                assert isinstance(recording.infos, dict)
                recording.infos |= {"file": np.full(len(recording.actions), numbers[own])} if numbers else {}
                yield recording


def _files(path: Path) -> list[Path]:
    return hdf5_files(path) if path.is_dir() else [path]


def _demos(file: Group) -> list[str]:
    names = data if isinstance(data := file.get("data"), Group) else ()
    return sorted((name for name in names if name.startswith("demo")), key=by_number)


def _metadata(file: Group, demos: set[str]) -> dict[str, Any]:
    listed, attributes = file["mask"].arrays() if "mask" in file else {}, file["data"].attrs
    masks = {name: list(map(plain, item[()].tolist())) for name, item in listed.items()}
    metadata: dict[str, Any] = {"masks": {name: [demo for demo in masks[name] if demo in demos] for name in masks}}
    for name in ("env_args", "problem_info"):
        if name in attributes:
            metadata[name] = parse_metadata(attributes[name], f"{file.file}: {name!r}")
    if rate := (metadata.get("env_args", {}).get("env_kwargs") or {}).get("control_freq"):
        metadata["fps"] = rate
    if "macros_image_convention" in attributes:
        metadata["image_convention"] = plain(attributes["macros_image_convention"])
    return metadata


def _instruction(demo: Group, metadata: Mapping[str, Any], is_libero: bool) -> dict[str, np.ndarray]:
    """Return the instruction as a column. RoboCasa gives one for each demonstration, and LIBERO one for the file."""
    attributes = demo.attrs
    own = (
        parse_metadata(attributes["ep_meta"], f"{demo.file}: 'ep_meta'").get("lang") if "ep_meta" in attributes else ""
    )
    text = own or metadata.get("problem_info", {}).get(_INSTRUCTION) or ""
    if not isinstance(text, str):  # a list of words or of letters
        text = (" " if any(len(each) > 1 for each in text) else "").join(text)
    if found := robot_columns.text_attributes({_INSTRUCTION: text.strip('"')} if text else attributes):
        return found
    # Copies of LIBERO without its attributes keep its file names, such as KITCHEN_SCENE3_turn_on_the_stove_demo.hdf5.
    named = re.fullmatch(r"(?:[A-Z_]+SCENE\d+_)?(.+)_demo", demo.file.stem) if is_libero else None
    return {"file_name/instruction": np.array(named[1].replace("_", " "), object)} if named else {}


def _images(source: str, items: Mapping[str, Array], columns: ColumnRoles | None, options: ReadOptions) -> Images:
    seen = {name: items[name] for name in within(items, "obs")}
    if options.reader_version == 1:
        pictures = [name for name in seen if holds_frames(seen[name])]
    else:
        pictures = [name for name in seen if is_image(seen[name]) or first_encoded(seen[name])]
    cameras = [name for name in pictures if is_camera(seen[name]) or is_encoded_camera(seen[name])]
    return Images.of(source, items, {name: camera_name(name) for name in pictures}, cameras, columns, options)


def _parts_of_observation(items: Mapping[str, Array], images: Images, options: ReadOptions) -> dict[str, list[str]]:
    """Give each vector under `obs` a key of its own name, except the objects' poses beside a camera."""
    if options.reader_version == 1:
        return {
            name[4:]: [name] for name in within(items, "obs") if not holds_frames(items[name]) and "depth" not in name
        }
    vectors = [name for name in within(items, "obs") if name not in images.every and not is_text(items[name])]
    if "obs/ee_states" in vectors:  # LIBERO also stores its two halves
        vectors = [name for name in vectors if name not in ("obs/ee_pos", "obs/ee_ori")]
    objects = [name for name in vectors if images.cameras and _OBJECTS.fullmatch(name)]
    own = {name[4:]: [name] for name in vectors if name not in objects}
    return own | {"environment_state": [*own.get("environment_state", ()), *objects]}


def _demo(
    data: Group, metadata: dict[str, Any], columns: ColumnRoles | None, options: ReadOptions, name: str
) -> Recording:
    source = f"{data.file}, {name}"
    with reading(source):
        items = (demo := data[name]).arrays()
        after = {f"obs/{key}".rstrip("/"): item for key, item in take_group(items, "next_obs").items()}
        if not (has_obs := bool(within(items, "obs") or (columns and columns.observation))) and "states" in items:
            raise DataError(f"{source} has 'states' but no 'obs'. robomimic's dataset_states_to_obs.py extracts those")
        actions = tuple(with_parts(data.file, "actions", items, options))
        has_actions = bool(actions or (columns and columns.action))
        if missing := ["obs"] * (not has_obs) + ["actions"] * (not has_actions):
            raise missing_keys(source, missing, demo)
        images = _images(source, items, columns, options)
        is_libero = options.reader_version > 1 and ("problem_info" in metadata or items.keys() >= _LIBERO_KEYS)
        others = images.others(items) | _instruction(demo, metadata, is_libero)
        number = name.rpartition("_")[2]
        selection = select_columns(
            data.file,
            others,
            columns,
            options,
            observed=_parts_of_observation(items, images, options),
            own=ColumnRoles(
                action=actions or None,
                reward=first_of(["rewards"], items),
                instruction=robot_columns.instruction_in(others),
                episode=("demo",) if number.isdecimal() else None,
            ),
            cameras=images.cameras,
            left_out=images.left_out,
            routine=("dones",),
        )
        if not (length := len(items[selection.roles["action"][0]])):
            raise NoSteps(source)
        if (declared := demo.attrs.get("num_samples", length)) != length:
            raise DataError(f"{source} has {length:,} actions, but its 'num_samples' says {declared:,}")
        small = {key: item for key, item in others.items() if key not in images.every or key in selection.numeric}
        arrays = robot_columns.read_columns(small, selection, [length])
        # Earlier dones mark successes, after which the demonstration goes on.
        dones = None
        if "dones" in arrays:
            dones = np.where(np.arange(length) == length - 1, arrays["dones"].reshape(length), 0)

        def frames(items: Mapping[str, Array]) -> dict[str, Any]:
            return {camera: items[key].lazy_frames(range(len(items[key]))) for camera, key in images.cameras.items()}

        successors = None
        if after:
            observed = selection.roles["observation"]
            if not (missing := [f"next_{key}" for key in (*observed, *images.cameras.values()) if key not in after]):
                successors = selection.observations({key: after[key][()] for key in observed}, source)
                successors |= {f"images/{camera}": each for camera, each in frames(after).items()}
            elif columns and columns.observation:
                options.say_of(logging.INFO, data.file, f"there is no {missing[0]!r}, so 'next_obs' is not used")
            else:
                raise missing_keys(source, missing, (f"next_{key}" for key in after))
        if metadata.get("image_convention") == "opengl" and images.cameras:
            options.say_of(logging.INFO, data.file, "the frames are upside down, as its simulator gives them")
        recording = selection.recording(
            source,
            arrays,
            frames=frames(items),
            metadata=metadata | {TEXTS: robot_columns.text_columns(arrays, selection)},
            infos={"demo": np.full(length, int(number))} if number.isdecimal() else {},
            next_observations=successors and successors.get("", successors),
            episode_lengths=[length],
            # LIBERO keeps only successes, so its `dones` are no time limits.
            **{"terminals" if is_libero else "dones": dones},
        )
        assert isinstance(recording.observations, dict)
        recording.observations = recording.observations.get("", recording.observations)
        return recording
