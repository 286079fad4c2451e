"""Recordings in each layout, written without rlpipe's own code.

The GPU tests use this on a machine without PyAV, OpenCV and pyarrow, so those are imported where they are needed.
"""

import json
import pickle

import h5py
import numpy as np

SIZE = (24, 32)


def frame(number, size=SIZE):
    """Reddish, with its number in 8 black or white columns along the top, so that it survives compression."""
    pixels = np.full((*size, 3), (220, 30, 10), np.uint8)
    pixels[: size[0] // 3] = 255 * ((number >> (np.arange(size[1]) * 8 // size[1])) & 1)[:, None]
    return pixels


def numbers(frames):
    """Read the numbers off frames of shape (..., 3, H, W)."""
    bits = np.asarray(frames)[..., 1, 1, :].reshape(*frames.shape[:-3], 8, -1).mean(-1) > 127
    return (bits @ 2 ** np.arange(8)).tolist()


def write_aloha(folder, lengths=(5, 3), *, jpeg=False, cameras=("top",), joints=4, first=0, size=SIZE, **more):
    """Row i has the state i, the action -i and, from the c-th camera, frame i + 100 c."""
    folder.mkdir(exist_ok=True)
    for number, rows in enumerate(np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1]), start=first):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            values = np.repeat(rows[:, None], joints, axis=1).astype(np.float32)
            file.update({"action": -values, "observations/qpos": values, "observations/qvel": values / 2})
            file.update({name: np.full((len(rows), 2), value, np.float32) for name, value in more.items()})
            file.attrs["sim"] = jpeg  # misleading on purpose
            images, sizes = file["observations"].create_group("images"), []
            for index, camera in enumerate(cameras):
                frames = [frame(row + 100 * index, size) for row in rows]
                if jpeg:
                    import cv2

                    frames = [cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 90])[1] for pixels in frames]
                    sizes.append([len(data) for data in frames])
                    frames = [np.pad(data, (0, max(sizes[-1]) + 7 - len(data))) for data in frames]
                images[camera] = np.stack(frames)
            if jpeg:
                file["compress_len"] = np.array(sizes, np.float32)
    return folder


def xarm_data():
    """Episodes of 3 steps to a time limit, 2 to a terminal, and 2 that are cut off."""
    now, after = np.array([0, 1, 2, 10, 11, 20, 21]), np.array([1, 2, 3, 11, 12, 21, 22])

    def observed(rows):
        frames = np.stack([frame(row) for row in rows]).transpose(0, 3, 1, 2)
        return {"rgb": frames, "state": np.repeat(rows[:, None], 4, axis=1).astype(np.float32)}

    return {
        "observations": observed(now),
        "next_observations": observed(after),
        "actions": np.linspace(-1, 1, 28, dtype=np.float32).reshape(7, 4),
        "rewards": np.arange(1, 8, dtype=np.float32),
        "dones": np.isin(np.arange(7), [2, 4]),
        "masks": (np.arange(7) != 4).astype(np.float32),
    }


def write_pickle(folder, value, protocol=4):
    (folder / "buffer.pkl").write_bytes(pickle.dumps(value, protocol))
    return folder


def write_comde(folder, count=3, *, first=0, **changes):
    """File n has the states 100 n to 100 n + 4: two steps of skill 2, and three of skill 0. None leaves a key out."""
    for number in range(first, first + count):
        values = {
            "observations": 100.0 * number + np.arange(5)[:, None],
            "actions": np.linspace(-1, 1, 10).reshape(5, 2),
            "skills_idxs": np.array([2, 2, 0, 0, 0], np.int32),
            "skills_order": [0, 0, 1, 1, 1],
            "skills_done": [0, 1, 0, 0, 1],
            "target_skills": [2, 0],
            "source_skills/video1": [2],
            "source_skills/video2": [1],
            "sequential_requirement": "replace 1 with 0",
            "non_functionality": "speed",
            "parameter": "{0: -0.25, 1: 9, 2: 1.5}",
        } | changes
        (folder / str(number // 10)).mkdir(parents=True, exist_ok=True)
        with h5py.File(folder / f"{number // 10}/data{number}.hdf5", "w") as file:
            file.update({name: value for name, value in values.items() if value is not None})
    return folder


def write_video(path, rows, fps):
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", fps, {"crf": "10", "g": "5"}, height=SIZE[0], width=SIZE[1])
        for row in rows:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame(row % 256), format="rgb24")))
        container.mux(stream.encode())


def write_lerobot(root, version, lengths=(5, 3, 4), *, video=True, per_file=2, fps=30, listed_lengths=None):
    """Row i has the state i, the action -i, the reward i + 1 and frame i. In v3.0, a file has `per_file` episodes."""
    import cv2
    import pyarrow as pa

    key, joined = "observation.image", version == "v3.0"
    place = "chunk-{chunk_index:03d}/file-{file_index:03d}"
    episode_place = ("chunk-{episode_chunk:03d}", "episode_{episode_index:06d}")
    info = {
        "codebase_version": version,
        "fps": fps,
        "chunks_size": 2,
        "total_episodes": len(lengths),
        "data_path": f"data/{place if joined else '/'.join(episode_place)}.parquet",
        "video_path": f"videos/{'{video_key}/' + place if joined else '/{video_key}/'.join(episode_place)}.mp4",
        "features": {key: {"dtype": "video" if video else "image"}, "action": {"dtype": "float32"}},
    }
    episode = np.repeat(np.arange(len(lengths)), lengths)
    step = np.concatenate([np.arange(length) for length in lengths])
    file_of = np.arange(len(lengths)) // (per_file if joined else 1)
    for file in np.unique(file_of).tolist():
        rows = np.flatnonzero(file_of[episode] == file)
        columns = {
            "observation.state": [[float(row)] * 2 for row in rows],
            "action": [[-float(row)] * 2 for row in rows],
            "next.reward": rows + 1.0,
            "next.done": step[rows] >= np.array(lengths)[episode[rows]] - 2,  # doubled, as in PushT's copy
            "episode_index": episode[rows],
            "frame_index": step[rows],
            "timestamp": (step[rows] / fps).astype(np.float32),
            "task_index": episode[rows] % 2,
        }
        names = {"chunk_index": 0, "file_index": file, "episode_chunk": file // 2, "episode_index": file}
        if video:
            write_video(root / info["video_path"].format(video_key=key, **names), rows, fps)
        else:
            encoded = [cv2.imencode(".png", frame(row)[..., ::-1])[1].tobytes() for row in rows]
            columns[key] = [{"bytes": data, "path": None} for data in encoded]
        _write_table(root / info["data_path"].format(**names), pa.table(columns))

    episodes = [{"episode_index": index, "length": length} for index, length in enumerate(listed_lengths or lengths)]
    tasks = [{"task_index": 0, "task": "Öffne die Tür"}, {"task_index": 1, "task": "Close it"}]
    (root / "meta").mkdir()
    (root / "meta/info.json").write_text(json.dumps(info))
    if not joined:
        for name, lines in (("episodes", episodes), ("tasks", tasks)):
            (root / f"meta/{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return root
    for index, line in enumerate(episodes):
        # Summed in float32, so that the start drifts off the video's grid.
        earlier = [length / fps for other, length in enumerate(lengths[:index]) if file_of[other] == file_of[index]]
        line[f"videos/{key}/from_timestamp"] = float(np.cumsum([0, *earlier], dtype=np.float32)[-1])
        for prefix in ("data", f"videos/{key}"):
            line |= {f"{prefix}/chunk_index": 0, f"{prefix}/file_index": int(file_of[index])}
    _write_table(root / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(episodes))
    _write_table(root / "meta/tasks.parquet", pa.Table.from_pylist(tasks))
    return root


def _write_table(path, table):
    import pyarrow.parquet as pq

    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)
