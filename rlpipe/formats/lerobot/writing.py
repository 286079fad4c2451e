"""Write LeRobot's v3.0 layout, with one table and one video per camera for each episode."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rlpipe import schema
from rlpipe.files import atomic
from rlpipe.formats import writer
from rlpipe.formats.columns import plain
from rlpipe.formats.lerobot.statistics import Statistics
from rlpipe.schema import Episodes

_USUAL_FPS = 30
_FILES_PER_CHUNK = 1000
_SAMPLED_SIDE = 32
"""About how many of a frame's rows and columns count in its camera's statistics."""
_PLACE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_DATA_PATH, _VIDEO_PATH = f"data/{_PLACE}.parquet", f"videos/{{video_key}}/{_PLACE}.mp4"
_RENUMBERED = ("timestamp", "frame_index", "episode_index", "index", "task_index", "success")
# LeRobot finds a task's text in the index that pandas rebuilds from this.
_TASK_AS_INDEX = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None}
    ],
}


def export(target: Path, pieces: Iterable[Episodes], note: writer.Note) -> None:
    with atomic(target) as partial:
        folder = _Writer(partial, note)
        for piece in pieces:
            folder.add(piece)
        folder.finish(piece.metadata)


class _Writer:
    def __init__(self, root: Path, note: writer.Note) -> None:
        self.root, self.note = root, note
        self.fps: float = _USUAL_FPS
        self.rows = 0
        self.episodes: list[dict[str, Any]] = []
        self.tasks: dict[str, int] = {}
        self.features: dict[str, dict[str, Any]] = {}
        self.statistics: dict[str, Statistics] = defaultdict(Statistics)
        self.names: dict[str, list[str] | None] = {}
        self.texts: dict[str, tuple[str, ...]] = {}
        """The path of each text column, by its feature."""

    def add(self, piece: Episodes) -> None:
        if not self.rows:
            self._describe(piece)
        if piece.known.any():
            self.note("final observations. Each episode's last successor is left out")
        columns = self._columns(piece)
        frames = {
            f"observation.images.{key[-1]}": schema.each_frame(piece.observations[key])
            for key in writer.cameras_of(piece)
        }
        texts = {name: piece.texts.get(path, [""] * len(piece)) for name, path in self.texts.items()}
        for rows in piece.spans():
            own = {name: [str(plain(text) or "") for text in column[rows]] for name, column in texts.items()}
            self._add_episode({name: column[rows] for name, column in columns.items()}, own, frames)

    def finish(self, metadata: Mapping[str, Any]) -> None:
        _write_table(self.root / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(self.episodes))
        tasks = pa.table({"task_index": list(self.tasks.values()), "task": list(self.tasks)})
        _write_table(
            self.root / "meta/tasks.parquet", tasks.replace_schema_metadata({"pandas": json.dumps(_TASK_AS_INDEX)})
        )
        for name, feature in metadata.get("features", {}).items():
            if name in self.features and self.features[name]["shape"] == feature.get("shape"):
                # A camera keeps its own, by which LeRobot finds the axis of the channels.
                self.features[name]["names"] = self.features[name]["names"] or feature.get("names")
        for name in self.names.keys() & self.features.keys():
            self.features[name]["names"] = self.names[name]
        info = {
            "codebase_version": "v3.0",
            writer.MARK: writer.FORMAT,
            "robot_type": metadata.get("robot_type"),
            "total_episodes": len(self.episodes),
            "total_frames": self.rows,
            "total_tasks": len(self.tasks),
            "chunks_size": _FILES_PER_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "fps": self.fps,
            "splits": {"train": f"0:{len(self.episodes)}"},
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH,
            "features": self.features,
        }
        writer.note_left_out(metadata, (*info, *(path[0] for path in self.texts.values())), self.note)
        stats = {name: statistics.summary(self.rows) for name, statistics in self.statistics.items()}
        for name, values in (("info", info), ("stats", stats)):
            (self.root / f"meta/{name}.json").write_text(json.dumps(values, indent=2))

    def _describe(self, piece: Episodes) -> None:
        """Take the rate, the names and the text columns from the first episodes, for all."""
        if not (fps := piece.metadata.get("fps")):
            self.note(f"the absence of a frame rate. It is written as {_USUAL_FPS}; --fps gives another")
        self.fps = int(fps) if fps and fps % 1 == 0 else fps or _USUAL_FPS
        self.names = {
            "observation.state": writer.names_of(piece, _state(piece)),
            "observation.environment_state": writer.names_of(piece, [schema.ENVIRONMENT_STATE]),
            "action": writer.names_of(piece, [schema.ACTION]),
        }
        taken = (*_RENUMBERED, "task", *self._columns(piece))
        self.texts = {name: path for path in piece.texts if (name := _info_name("/".join(path))) not in taken}

    def _columns(self, piece: Episodes) -> dict[str, np.ndarray]:
        observed: dict[Any, Any] = piece.observations
        state = _state(piece)
        infos = writer.infos_of(piece)
        texts = writer.tasks_of(piece)
        stored, inverse = np.unique(infos.get("task_index", np.zeros(len(piece), int)), return_inverse=True)
        tasks = [self.tasks.setdefault(str(texts.get(index, "unnamed")), len(self.tasks)) for index in stored.tolist()]
        columns = {
            "observation.state": writer.joined(observed, state, "'observation.state'", self.note) if state else None,
            "observation.environment_state": observed.get(schema.ENVIRONMENT_STATE),
            "action": piece.columns[schema.ACTION],
            "next.reward": piece.columns.get(schema.REWARD),
            "next.success": piece.columns.get(schema.SUCCESS),
            "next.done": np.isin(np.arange(len(piece)), piece.ends),
            "next.terminated": piece.columns[schema.TERMINAL],
            "next.truncated": piece.columns[schema.TIMEOUT],
            "task_index": np.array(tasks)[inverse.reshape(-1)],
        }
        if piece.columns[schema.TERMINAL].any():
            self.note("terminals apart from timeouts. They go into 'next.terminated', which rlpipe alone reads")
        if shaped := [name for name, column in columns.items() if column is not None and column.ndim > 2]:
            self.note(f"the shape of {', '.join(map(repr, shaped))}. It is flattened")
        columns |= {_info_name(name): info for name, info in infos.items() if name not in _RENUMBERED}
        return {name: column.reshape(len(column), -1) for name, column in columns.items() if column is not None}

    def _add_episode(
        self, columns: dict[str, np.ndarray], texts: dict[str, list[str]], frames: Mapping[str, Iterator[np.ndarray]]
    ) -> None:
        number, steps = len(self.episodes), np.arange(len(columns["action"]))[:, None]
        place = dict(zip(("chunk_index", "file_index"), divmod(number, _FILES_PER_CHUNK), strict=True))
        columns |= {
            "timestamp": (steps / self.fps).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full_like(steps, number),
            "index": self.rows + steps,
        }
        for name, column in columns.items():
            self.features[name] = {"dtype": str(column.dtype), "shape": [column.shape[1]], "names": None}
        self.features |= {name: {"dtype": "string", "shape": [1], "names": None} for name in texts}
        table = pa.table({name: _array(column) for name, column in columns.items()} | texts)
        _write_table(self.root / _DATA_PATH.format(**place), table)
        tasks = list(self.tasks)
        episode = {
            "episode_index": number,
            "tasks": [tasks[index] for index in np.unique(columns["task_index"])],
            "length": len(steps),
            "dataset_from_index": self.rows,
            "dataset_to_index": self.rows + len(steps),
            **{f"data/{name}": value for name, value in place.items()},
            **{f"meta/episodes/{name}": 0 for name in place},
        }
        for camera, source in frames.items():
            path = self.root / _VIDEO_PATH.format(video_key=camera, **place)
            columns[camera] = self._write_video(camera, path, islice(source, len(steps)))
            where = place | {"from_timestamp": 0.0, "to_timestamp": len(steps) / self.fps}
            episode |= {f"videos/{camera}/{name}": value for name, value in where.items()}
        for name, values in columns.items():
            self.statistics[name].add(values)
            (own := Statistics()).add(values)
            episode |= {f"stats/{name}/{kind}": value for kind, value in own.summary(len(steps)).items()}
        self.episodes.append(episode)
        self.rows += len(steps)

    def _write_video(self, camera: str, path: Path, frames: Iterator[np.ndarray]) -> np.ndarray:
        """Encode the frames. Return a sample of their pixels, from 0 to 1 and in the shape of LeRobot's statistics."""
        pixels = []
        self.note("exact pixels. Frames are compressed as H.264 video")
        path.parent.mkdir(parents=True, exist_ok=True)
        with av.open(path, "w") as container:
            rate = Fraction(self.fps).limit_denominator(1001)
            stream = container.add_stream("libx264", rate, {"crf": "18", "g": "2"})  # LeRobot seeks to every frame
            for step, frame in enumerate(frames):
                if step == 0:
                    stream.height, stream.width = frame.shape[:2]
                    stream.pix_fmt = "yuv444p" if stream.height % 2 or stream.width % 2 else "yuv420p"
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")))
                stride = max(1, min(frame.shape[:2]) // _SAMPLED_SIDE)
                pixels.append(frame[step % stride :: stride, step // stride % stride :: stride].reshape(-1, 3, 1, 1))
            container.mux(stream.encode())
        self.features[camera] = {"dtype": "video", "shape": list(frame.shape), "names": ["height", "width", "channels"]}
        return np.concatenate(pixels) / 255


def _state(piece: Episodes) -> list[schema.Key]:
    return [key for key in piece.observations if key not in (*writer.cameras_of(piece), schema.ENVIRONMENT_STATE)]


def _info_name(name: str) -> str:
    """LeRobot's policies would take a name that starts like an action's or an observation's for one."""
    return (f"info.{name}" if name.startswith(("action", "observation", "next.")) else name).replace("/", ".")


def _array(column: np.ndarray) -> pa.Array:
    """Convert a column to Arrow. LeRobot stores a feature of shape [1] as a scalar."""
    values = pa.array(column.reshape(-1))
    return values if column.shape[1] == 1 else pa.FixedSizeListArray.from_arrays(values, column.shape[1])


def _write_table(path: Path, table: pa.Table) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)
