"""Any episodes in every layout that rlpipe reads, written without its code. The fuzzer starts from these too."""

import base64
import json
import pickle
import shutil
import struct
import zipfile
import zlib
from dataclasses import dataclass, field
from functools import partial

import cv2
import google_crc32c
import h5py
import lz4.frame
import msgpack
import msgpack_numpy
import numcodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors.numpy import save_file

from recordings import SIZE, frame, write_video

FPS = 10


@dataclass
class Episode:
    """`seen` has one row more than the others. `first` numbers its first frame."""

    seen: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminals: np.ndarray
    timeouts: np.ndarray
    first: int

    def __len__(self):
        return len(self.actions)

    @property
    def dones(self):
        return (self.terminals + self.timeouts).astype(self.terminals.dtype)

    def frames(self, size=SIZE):
        return np.stack([frame(self.first + step, size) for step in range(len(self.seen))])


def random_episodes(rng, lengths, numbers="f4", flags="?", trailing=False):
    """The values are eighths, which every float type holds exactly."""
    episodes = []
    for number, length in enumerate(lengths):
        last, terminal, shape = np.arange(length) == length - 1, rng.random() < 0.5, (length, *[1] * trailing)
        values = [(rng.integers(-999, 999, each) / 8).astype(numbers) for each in ((length + 1, 2), (length, 3), shape)]
        ends = [(last & kind).astype(flags).reshape(shape) for kind in (terminal, not terminal)]
        episodes.append(Episode(*values, *ends, first=sum(lengths[:number]) + number))
    return episodes


def flat(episodes, name, rows=slice(None)):
    parts = [episode.frames() if name == "frames" else getattr(episode, name) for episode in episodes]
    return np.concatenate([part[rows] for part in parts], dtype=parts[0].dtype)


NOW, AFTER = slice(-1), slice(1, None)


def d4rl_arrays(episodes):
    arrays = {name: flat(episodes, name) for name in ("actions", "rewards", "terminals", "timeouts")}
    return arrays | {"observations": flat(episodes, "seen", NOW), "next_observations": flat(episodes, "seen", AFTER)}


def hdf5(path, arrays, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, value in arrays.items():
            file.create_dataset(name, data=value, **options if np.ndim(value) else {})
    return path


def text(path, *records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def table(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = pa.table({name: arrow(values) for name, values in columns.items()})
    if path.suffix == ".parquet":
        pq.write_table(rows, str(path))
    else:
        with (pa.ipc.new_file if path.stem == "part-0" else pa.ipc.new_stream)(str(path), rows.schema) as writer:
            writer.write(rows)
    return path


def arrow(values):
    if not isinstance(values, np.ndarray):
        return pa.array(values)
    cells = pa.array(values.astype(values.dtype.newbyteorder("=")).reshape(-1))
    return cells if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(cells, values[0].size)


def encoded(frames, kind):
    return [cv2.imencode(kind, np.ascontiguousarray(pixels))[1].tobytes() for pixels in frames]


def d4rl(folder, episodes):
    return hdf5(folder / "rows.hdf5", d4rl_arrays(episodes) | {"metadata/name": "made"}, compression="gzip")


def npz(folder, episodes, save=np.savez_compressed):
    save(folder / "rows.npz", **d4rl_arrays(episodes))
    return folder / "rows.npz"


def npz_folder(folder, episodes):
    for number, episode in enumerate(episodes):
        np.savez(folder / f"episode_{number}.npz", **d4rl_arrays([episode]))
    return folder


def d3rlpy_1(folder, episodes):
    arrays = {name: flat(episodes, name) for name in ("actions", "rewards", "terminals")}
    more = {"observations": flat(episodes, "seen", NOW), "episode_terminals": flat(episodes, "dones"), "version": "1.0"}
    return hdf5(folder / "dump.h5", arrays | more)


def d3rlpy_2(folder, episodes):
    arrays = {"version": "2.1", "num_episodes": len(episodes), "columns": ["observations", "actions"]}
    for number, episode in enumerate(episodes):
        own = {"observations": episode.seen[NOW], "actions": episode.actions, "rewards": episode.rewards}
        arrays |= {f"{name}_{number}": value for name, value in own.items()}
        arrays[f"terminated_{number}"] = episode.terminals[-1]
    return hdf5(folder / "dump.h5", arrays)


def robomimic(folder, episodes):
    arrays = {"mask/train": [b"demo_0"]}
    for number, episode in enumerate(episodes):
        own = {"actions": episode.actions, "rewards": episode.rewards, "dones": episode.terminals}
        for group, rows in (("obs", NOW), ("next_obs", AFTER)):
            own |= {f"{group}/state": episode.seen[rows], f"{group}/image": episode.frames()[rows]}
        arrays |= {f"data/demo_{number}/{name}": value for name, value in own.items()}
    with h5py.File(path := hdf5(folder / "demos.hdf5", arrays), "a") as file:
        file["data"].attrs["env_args"] = json.dumps({"env_kwargs": {"control_freq": FPS}})
    return path


def aloha(folder, episodes, jpeg=False):
    for number, episode in enumerate(episodes):
        frames = episode.frames()[NOW]
        if jpeg:
            frames = np.stack([np.frombuffer(data.ljust(2000, b"\0"), np.uint8) for data in encoded(frames, ".jpg")])
        arrays = {"action": episode.actions, "observations/qpos": episode.seen[NOW]}
        hdf5(folder / f"episode_{number}.hdf5", arrays | {"observations/images/image": frames})
    return folder


def comde(folder, episodes):
    for number, episode in enumerate(episodes):
        arrays = {"observations": episode.seen[NOW], "actions": episode.actions, "rewards": episode.rewards}
        arrays |= {name: np.zeros(len(episode), int) for name in ("skills_idxs", "skills_order")}
        arrays |= {"skills_done": episode.dones, "target_skills": [0], "source_skills/video1": [0]}
        texts = {"sequential_requirement": "sequential", "non_functionality": "speed", "parameter": "{0: 1.5}"}
        hdf5(folder / f"0/data{number}.hdf5", arrays | texts)
    return folder


def xarm(folder, episodes, protocol=4):
    def observed(rows):
        return {"state": flat(episodes, "seen", rows), "rgb": flat(episodes, "frames", rows).transpose(0, 3, 1, 2)}

    arrays = {name: flat(episodes, name) for name in ("actions", "rewards", "dones")}
    arrays["masks"] = ((terminals := flat(episodes, "terminals")) == 0).astype(terminals.dtype)
    arrays |= {"observations": observed(NOW), "next_observations": observed(AFTER)}
    (folder / "buffer.pkl").write_bytes(pickle.dumps(arrays, protocol))
    return folder


def zarr_array(folder, values, codec, rows=4):
    chunks = (rows, *values.shape[1:])
    header = {"shape": values.shape, "chunks": chunks, "dtype": values.dtype.str, "compressor": codec.get_config()}
    text(folder / ".zarray", header | {"zarr_format": 2, "order": "C", "filters": None, "fill_value": 0})
    for number, start in enumerate(range(0, len(values), rows)):
        chunk = np.resize(values[start : start + rows], chunks).astype(values.dtype)
        (folder / ".".join([str(number), *"0" * (values.ndim - 1)])).write_bytes(codec.encode(chunk))


def pusht(folder, episodes, codec="blosc"):
    seen = flat(episodes, "seen", NOW)
    arrays = {
        "data/state": np.pad(seen, ((0, 0), (0, 3))),
        "data/action": flat(episodes, "actions"),
        "data/img": flat(episodes, "frames", NOW).astype(seen.dtype),
        "data/keypoint": np.zeros((len(seen), 9, 2)),
        "data/n_contacts": np.zeros((len(seen), 1)),
    }
    return zarr_store(folder, arrays, list(map(len, episodes)), codec)


def zarr_store(folder, arrays, lengths, codec="blosc"):
    for name, values in (arrays | {"meta/episode_ends": np.cumsum(lengths)}).items():
        zarr_array(folder / name, values, numcodecs.get_codec({"id": codec}))
    text(folder / ".zgroup", {"zarr_format": 2})
    return folder


def replay_buffer(folder, episodes):
    arrays = {"robot_joint": flat(episodes, "seen", NOW), "image": flat(episodes, "frames", NOW)}
    arrays |= {name[:-1]: flat(episodes, name) for name in ("actions", "rewards", "terminals")}
    return zarr_store(folder, {f"data/{name}": arrays[name] for name in arrays}, list(map(len, episodes)))


def zipped(store, path, prefix=""):
    """Move a folder's files into a zip."""
    files = sorted(file for file in store.rglob("*") if file.is_file())
    with zipfile.ZipFile(path, "w") as archive:
        for file in files:
            archive.write(file, f"{prefix}{file.relative_to(store)}")
    shutil.rmtree(store)
    return path


def umi(folder, episodes):
    """It stores the actions too, as some forks do, since the tests' actions are not its poses."""
    seen, store = flat(episodes, "seen", NOW), folder / "store"
    poses = {"eef_pos": seen[:, :1], "eef_rot_axis_angle": seen[:, 1:], "demo_end_pose": seen}
    arrays = {f"data/robot0_{name}": values for name, values in poses.items()}
    zarr_array(store / "data/image", flat(episodes, "frames", NOW), numcodecs.Zlib(), rows=1)
    zarr_store(store, arrays | {"data/action": flat(episodes, "actions")}, list(map(len, episodes)))
    return zipped(store, folder / "dataset.zarr.zip")


def libero(folder, episodes):
    """Two demonstrations in each file."""
    for first in range(0, len(episodes), 2):
        path = robomimic(folder, episodes[first : first + 2]).replace(folder / f"task_{first}_demo.hdf5")
        with h5py.File(path, "a") as file:
            file["data"].attrs["problem_info"] = json.dumps({"language_instruction": f"task {first}"})
    return folder


def maniskill(folder, episodes):
    arrays = {}
    for number, episode in enumerate(episodes):
        own = {"actions": episode.actions, "rewards": episode.rewards, "env_states/actors/cube": episode.seen}
        own |= {"terminated": episode.terminals, "truncated": episode.timeouts}
        own |= {"obs/agent/qpos": episode.seen[:, :1], "obs/extra/tcp_pose": episode.seen[:, 1:]}
        own["obs/sensor_data/image/rgb"] = episode.frames()
        arrays |= {f"traj_{number}/{name}": values for name, values in own.items()}
    text(folder / "trajectory.json", {"env_info": {"env_kwargs": {"sim_config": {"control_freq": FPS}}}})
    hdf5(folder / "trajectory.h5", arrays)
    return folder


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def message(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def example(values):
    """A `tf.train.Example` of arrays and lists of byte strings."""

    def feature(value):
        if isinstance(value, list):
            return message(1, b"".join(message(1, item) for item in value))
        if value.dtype.kind == "f":
            return message(2, message(1, value.astype("<f4").tobytes()))
        return message(3, message(1, b"".join(varint(int(number)) for number in value.flat)))

    entries = (message(1, key.encode()) + message(2, feature(value)) for key, value in values.items())
    return message(1, b"".join(message(1, entry) for entry in entries))


def tfrecord(payloads):
    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    return b"".join(checked(struct.pack("<Q", len(payload))) + checked(payload) for payload in payloads)


def tfds_feature(values, encoding):
    """Return what `features.json` says of a column, and what a record holds of it."""
    if values.dtype.kind == "U":
        return {"text": {}}, [each.encode() for each in values]
    spec = {"shape": {"dimensions": list(map(str, values.shape[1:]))}, "dtype": values.dtype.name}
    if encoding in ("png", "jpeg"):
        return {"image": spec | {"encodingFormat": encoding}}, encoded(values[..., ::-1], f".{encoding}")
    raw = [row.tobytes() for row in values.astype(values.dtype.newbyteorder("<"))]
    stored = {"none": values, "bytes": raw, "zlib": list(map(zlib.compress, raw))}[encoding]
    return {"tensor": spec | {"encoding": encoding}}, stored


def tfds(folder, splits, encodings=(), per_shard=2):
    """Each episode of a split is a dict of arrays by their keys, such as `steps/action`."""
    tree, listed = {}, []
    for split, episodes in splits.items():
        payloads = []
        for episode in episodes:
            stored = {}
            for key, values in episode.items():
                node = tree
                for name in key.split("/"):
                    node = node.setdefault("featuresDict", {}).setdefault("features", {}).setdefault(name, {})
                    node = node.setdefault("sequence", {}).setdefault("feature", {}) if name == "steps" else node
                leaf, stored[key] = tfds_feature(np.asarray(values), dict(encodings).get(key, "none"))
                node.update(leaf)
            payloads.append(example(stored))
        shards = [payloads[first : first + per_shard] for first in range(0, len(payloads), per_shard)]
        folder.mkdir(parents=True, exist_ok=True)
        for number, shard in enumerate(shards):
            (folder / f"made-{split}.tfrecord-{number:05}-of-{len(shards):05}").write_bytes(tfrecord(shard))
        listed.append({"name": split, "shardLengths": [str(len(shard)) for shard in shards]})
    text(folder / "dataset_info.json", {"name": "made", "fileFormat": "tfrecord", "splits": listed})
    text(folder / "features.json", tree)
    return folder


def rlds(folder, episodes, final_observation):
    def steps(episode):
        rows = slice(None) if final_observation else NOW
        own = {"observation/state": episode.seen[rows], "observation/image": episode.frames()[rows]}
        for name, values in (("action", episode.actions), ("reward", episode.rewards)):
            own[name] = np.concatenate([values, np.zeros_like(values[:1])])[rows]
        last = np.arange(len(own["action"])) == len(own["action"]) - 1
        own |= {"is_last": last, "is_terminal": last & bool(episode.terminals[-1].any())}
        own["language_instruction"] = np.full(len(last), "push")
        return {f"steps/{name}": values for name, values in own.items()} | {"episode_id": [episode.first]}

    encodings = {"steps/observation/image": "png", "steps/action": "zlib"}
    return tfds(folder, {"train": list(map(steps, episodes))}, encodings)


def minari(folder, episodes, kind="hdf5"):
    size, arrays = (32, 32), {}
    members = {"state": {"type": "Box", "shape": [2]}, "image": {"type": "Box", "dtype": "uint8", "shape": [*size, 3]}}
    spaces = {"observation_space": {"type": "Dict", "subspaces": members}, "action_space": {"shape": [3]}}
    counts = {"total_episodes": len(episodes), "total_steps": sum(map(len, episodes)), "data_format": kind}
    text(folder / "data/metadata.json", counts | {name: json.dumps(space) for name, space in spaces.items()})
    for number, episode in enumerate(episodes):
        own = {"actions": episode.actions, "rewards": episode.rewards}
        own |= {"terminations": episode.terminals, "truncations": episode.timeouts}
        if kind == "hdf5":
            own |= {"observations/state": episode.seen, "observations/image": episode.frames(size)}
            arrays |= {f"episode_{number}/{name}": values for name, values in own.items()}
            continue
        images = pa.array(encoded(episode.frames(size)[..., ::-1], ".jpg"))
        padded = {name: np.concatenate([values, values[:1]]) for name, values in own.items()}
        observed = pa.StructArray.from_arrays([arrow(episode.seen), images], ["state", "image"])
        table(folder / f"data/{number}/part-0.{kind}", padded | {"observations": observed})
    if arrays:
        hdf5(folder / "data/main_data.hdf5", arrays)
    return folder


def lerobot(folder, episodes, version, video=True):
    key, lengths = "observation.image", list(map(len, episodes))
    firsts = np.cumsum([0, *lengths])
    info = {"codebase_version": version, "fps": FPS, "chunks_size": 1000, "total_episodes": len(episodes)}
    info["features"] = {key: {"dtype": "video" if video else "image"}}
    name = "{episode_index:06d}" if version == "v2.1" else "{file_index:03d}"
    info |= {"data_path": f"data/{name}.parquet", "video_path": f"videos/{{video_key}}/{name}.mp4"}
    groups = [[number] for number in range(len(episodes))] if version == "v2.1" else [range(len(episodes))]
    for number, group in enumerate(groups):
        own, place = [episodes[each] for each in group], {"episode_index": number, "file_index": number}
        steps = np.concatenate([np.arange(len(episode)) for episode in own])
        columns = {
            "observation.state": flat(own, "seen", NOW),
            "action": flat(own, "actions"),
            "next.reward": flat(own, "rewards"),
            "episode_index": np.repeat(group, list(map(len, own))),
            "frame_index": steps,
            "timestamp": np.float32(steps / FPS),
        }
        if video:
            shown = [episode.first + step for episode in own for step in range(len(episode))]
            write_video(folder / (path := info["video_path"].format(video_key=key, **place)), shown, FPS)
        if not video:
            columns[key] = [{"bytes": data} for data in encoded(flat(own, "frames", NOW)[..., ::-1], ".png")]
        elif version == "v1":
            columns[key] = [{"path": path, "timestamp": row / FPS} for row in range(len(steps))]
        path = "train/data-00000-of-00001.arrow" if version == "v1" else info["data_path"].format(**place)
        table(folder / path, columns)

    listed = {"episode_index": list(range(len(episodes))), "length": lengths}
    if version == "v1":
        text(folder / "meta_data/info.json", {"fps": FPS, "video": video})
        save_file({"from": firsts[:-1], "to": firsts[1:]}, folder / "meta_data/episode_data_index.safetensors")
        return folder
    text(folder / "meta/info.json", info)
    if version == "v2.1":
        text(folder / "meta/episodes.jsonl", *pa.table(listed).to_pylist())
        text(folder / "meta/tasks.jsonl", {"task_index": 0, "task": "Push"})
        return folder
    for prefix in ("data", f"videos/{key}"):
        listed |= {f"{prefix}/{name}": [0] * len(episodes) for name in ("chunk_index", "file_index")}
    table(folder / "meta/episodes/0/0.parquet", listed | {f"videos/{key}/from_timestamp": firsts[:-1] / FPS})
    table(folder / "meta/tasks.parquet", {"task_index": [0], "task": ["Push"]})
    return folder


def packed(value):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value))).decode()


def rllib(folder, episodes, kind):
    lengths = list(map(len, episodes))
    names = {"obs": "observations", "new_obs": "next_observations", "terminateds": "terminals"}
    names |= {"truncateds": "timeouts", "actions": "actions", "rewards": "rewards"}
    columns = {theirs: d4rl_arrays(episodes)[ours] for theirs, ours in names.items()}
    columns["eps_id"] = np.repeat(np.arange(len(lengths)), lengths)
    if kind == "steps":
        rows = range(sum(lengths))
        text(folder / "1_0.json", *({name: values[row].tolist() for name, values in columns.items()} for row in rows))
    elif kind == "cells":
        table(folder / "1_0.parquet", columns | {name: list(map(packed, columns[name])) for name in ("obs", "new_obs")})
    elif kind == "chunks":
        table(folder / "1_0.parquet", {"item": [chunk(*pair) for pair in enumerate(episodes)]})
    else:
        batches = [
            {name: values[start : start + 4] for name, values in columns.items()} for start in range(0, sum(lengths), 4)
        ]
        lines = [
            {name: packed(part) if "obs" in name else part.tolist() for name, part in each.items()} for each in batches
        ]
        file = text(folder / "output-0.json", *({"type": "SampleBatch"} | line for line in lines))
        if kind == "zip":
            with zipfile.ZipFile(folder / "logs.zip", "w", zipfile.ZIP_DEFLATED) as archive:
                archive.write(file, f"logs/{file.name}")
            file.unlink()
            return folder / "logs.zip"
    return folder


def chunk(number, episode):
    parts = {"observations": episode.seen, "actions": episode.actions, "rewards": episode.rewards}
    state = {name: {"data": values, "lookback": 0} for name, values in parts.items()}
    state |= {"id_": str(number), "is_terminated": episode.terminals[-1], "is_truncated": episode.timeouts[-1]}
    return msgpack.packb(state, default=msgpack_numpy.encode)


@dataclass
class Layout:
    write: object
    holds: str = ""
    """Those that it keeps of: rewards, terminals, final_observations and frames."""
    options: dict = field(default_factory=dict)

    def __call__(self, folder, episodes):
        """Return what a user would name."""
        folder.mkdir(parents=True, exist_ok=True)
        return self.write(folder, episodes)


_ALL = "rewards terminals final_observations"
LAYOUTS = {
    "d4rl": Layout(d4rl, _ALL),
    "npz": Layout(npz, _ALL),
    "npz-folder": Layout(npz_folder, _ALL),
    "d3rlpy-1": Layout(d3rlpy_1, "rewards terminals"),
    "d3rlpy-2": Layout(d3rlpy_2, "rewards terminals"),
    "robomimic": Layout(robomimic, f"{_ALL} frames", {"time_limit": 1000}),
    "aloha": Layout(aloha, "frames"),
    "aloha-jpeg": Layout(partial(aloha, jpeg=True), "frames"),
    "comde": Layout(comde, "rewards"),
    "xarm": Layout(xarm, f"{_ALL} frames"),
    "pusht": Layout(pusht, "frames"),
    "zarr": Layout(replay_buffer, "rewards terminals frames"),
    "umi": Layout(umi, "frames"),
    "libero": Layout(libero, f"{_ALL} frames"),
    "maniskill": Layout(maniskill, f"{_ALL} frames"),
    "rlds-final-action": Layout(partial(rlds, final_observation=False), "rewards terminals frames"),
    "rlds-final-observation": Layout(partial(rlds, final_observation=True), f"{_ALL} frames"),
    **{f"minari-{kind}": Layout(partial(minari, kind=kind), f"{_ALL} frames") for kind in ("hdf5", "arrow", "parquet")},
    **{f"lerobot-{each}": Layout(partial(lerobot, version=each), "rewards frames") for each in ("v1", "v2.1", "v3.0")},
    "lerobot-png": Layout(partial(lerobot, version="v3.0", video=False), "rewards frames"),
    **{
        f"rllib-{kind}": Layout(partial(rllib, kind=kind), _ALL)
        for kind in ("batches", "steps", "zip", "cells", "chunks")
    },
}
