"""Read the replay buffer of Diffusion Policy (Chi et al., 2023), which PushT and UMI use too.

It is a zarr store with an array per column under `data/`, and each episode's end in `meta/episode_ends`.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats import flat, robot_columns
from rlpipe.formats.io.errors import missing_keys, reading
from rlpipe.formats.io.zarr import Array, Store, as_pixels
from rlpipe.formats.reader import ReadOptions
from rlpipe.formats.robot_columns import Images, is_camera, is_image, is_text, is_vector
from rlpipe.formats.roles import ColumnRoles
from rlpipe.formats.selection import Selection, select_columns
from rlpipe.schema import TEXTS, LazyFrames, Recording

_ENDS = "meta/episode_ends"
_FRAMES_PER_CLIP = 256  # clips are decoded side by side


def columns_in(path: Path) -> dict[str, Array]:
    """Return the columns of a replay buffer, and none for anything else."""
    store = Store.find(path)
    return {name[5:]: array for name, array in (store.contents()[0] if store else {}).items() if name[:5] == "data/"}


class ReplayBuffer:
    """A store's columns, by their names under `data/`."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        if (store := Store.find(path)) is None:
            raise DataError(f"{path} is not a zarr store")
        self.path, self.options = store.path, options
        arrays, self.attributes = store.contents()
        self.columns = {name.removeprefix("data/"): arrays.pop(name) for name in list(arrays) if name[:5] == "data/"}
        if _ENDS not in arrays or not self.columns:
            raise missing_keys(self.path, ["data" if _ENDS in arrays else _ENDS], [*self.columns, *arrays])
        for array in self.columns.values():
            if not array.fault:
                array.require_readable()
        with reading(self.path):
            self.ends = arrays.pop(_ENDS)[()].astype(np.int64).reshape(-1)
            lengths = [array.shape[0] for array in self.columns.values() if array.shape]
            self.rows = max(lengths, key=lengths.count)
            if not len(self.ends) or self.ends[-1] != self.rows or np.diff(self.ends, prepend=0).min() < 1:
                raise DataError(f"{self.path}: {_ENDS!r} must rise to the number of rows, {self.rows:,}")
        self.others = arrays

    def vectors(self) -> list[str]:
        """List the columns that hold a few numbers for each row."""
        return [name for name, each in self.columns.items() if is_vector(each) and each.shape[0] == self.rows]

    def recordings(
        self,
        columns: ColumnRoles | None,
        *,
        observed: Mapping[str, Sequence[str]],
        own: ColumnRoles,
        fps: float | None = None,
        made: Mapping[str, np.ndarray] | None = None,
        routine: Sequence[str] = (),
        one_clip: bool = False,
    ) -> Iterator[Recording]:
        """Yield the episodes, with the reader's choice of columns as `select_columns` takes it.

        `made` are columns that the reader has worked out. With `one_clip`, a camera's frames are not split up.
        """
        path, options, made = self.path, self.options, made or {}
        names = {name: _camera_name(name, self.columns) for name, each in self.columns.items() if is_image(each)}
        scales = {name: scale for name in names if (scale := _pixel_scale(self.columns[name]))}
        if options.reader_version == 1:  # it had no other camera
            names, scales = ({"img": "image"}, {"img": 1}) if "img" in self.columns else ({}, {})
        images = Images.of(path, self.columns, names, scales, columns, options)
        items = images.others(self.columns) | robot_columns.text_attributes(self.attributes) | dict(made)
        unread = {name: fault for name, item in items.items() if (fault := getattr(item, "fault", None))}
        selection = select_columns(
            path,
            items | self.others,
            columns,
            options,
            observed=observed,
            own=replace(own, instruction=robot_columns.instruction_in(items)),
            cameras=images.cameras,
            names=robot_columns.names_in(self.attributes, state=observed.get("state", ()), action=own.action or ()),
            left_out=unread | images.left_out,
            routine=routine,
        )
        self._require_whole(selection, images)
        items = {name: item for name, item in items.items() if name not in unread or name in selection.numeric}
        texts = robot_columns.read_columns(
            {name: item for name, item in items.items() if is_text(item)}, selection, [self.rows]
        )
        per_row = {name: items[name] for name in items if name in (*selection.numeric, *self.vectors(), *made)} | texts
        rate = robot_columns.rate_in(self.attributes) or fps
        last = np.zeros(self.rows, bool)
        last[self.ends - 1] = True
        for source, span in flat.pieces(path, last, per_row.values(), options):
            arrays, rows = {name: item[span] for name, item in per_row.items()}, range(self.rows)[span]
            length = None if one_clip else _FRAMES_PER_CLIP
            yield selection.recording(
                source,
                arrays,
                frames={
                    camera: LazyFrames(self.columns[name].clips(rows, length=length, scale=scales[name]))
                    for camera, name in images.cameras.items()
                },
                metadata={TEXTS: robot_columns.text_columns(arrays, selection)} | ({"fps": rate} if rate else {}),
                episode_lengths=np.diff(np.flatnonzero(last[span]), prepend=-1).tolist(),
                terminal_resets=bool(columns and (columns.terminal or columns.not_terminal)),
            )

    def _require_whole(self, selection: Selection, images: Images) -> None:
        for name in (*selection.numeric, *images.cameras.values()):
            if (array := self.columns.get(name) or self.others.get(name)) is None:
                continue
            array.require_readable()
            if array.shape[:1] != (self.rows,) or name in self.others:
                raise DataError(f"{array.folder} must have {self.rows:,} rows and lie in 'data', but is {array.shape}")
            if array.absent:
                self.options.say(
                    logging.WARNING,
                    f"{array.folder} lacks {array.absent:,} of its chunks, which are read as its fill value. zarr "
                    "stores no chunk that holds only that value, but a copy that is incomplete looks the same",
                )


def _camera_name(column: str, columns: Mapping[str, Any]) -> str:
    """Diffusion Policy's `img` is named `image`, as in LeRobot's copies of its sets."""
    return "image" if column == "img" and "image" not in columns else column.replace("/", "_")


def _pixel_scale(array: Array) -> int | None:
    """Return the factor that makes 8-bit pixels of an array's values, or None if they are not such pixels."""
    if is_camera(array):
        return 1
    if array.shape[3:] != (3,) or array.fault:
        return None
    first = array[:1]
    if array.dtype.kind != "f" and array.dtype.itemsize == 2:
        return None  # 16-bit colour, of which the first frame may be dark
    scales = (255, 1) if array.dtype.kind == "f" and first.any() else (1,)
    return next((scale for scale in scales if as_pixels(first, scale) is not None), None)
