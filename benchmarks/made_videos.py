"""A made LeRobot v3.0 data set with two 640 by 480 cameras. One clip is encoded, and then repeated."""

import json
import os
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from made_data import FRAME_SIZE
from matplotlib.cbook import get_sample_data
from matplotlib.image import imread

FPS, CLIP_FRAMES, EPISODE_FRAMES, EPISODES_PER_FILE = 30, 300, 900, 25
CAMERAS = ("observation.images.top", "observation.images.wrist")
_VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"


def write_clip(path: Path) -> Path:
    """Pan over a photograph with a sensor's noise, in LeRobot's default encoding."""
    photograph = cv2.resize(imread(get_sample_data("grace_hopper.jpg")), FRAME_SIZE[::-1])
    rng = np.random.default_rng(0)
    with av.open(path, "w") as container:
        options = {"g": "2", "crf": "30", "preset": "12"}
        stream = container.add_stream("libsvtav1", FPS, options, height=FRAME_SIZE[0], width=FRAME_SIZE[1])
        for step in range(CLIP_FRAMES):
            pixels = np.roll(photograph, step, axis=1) + rng.normal(0, 2, (*FRAME_SIZE, 1))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.clip(0, 255).astype(np.uint8), "rgb24")))
        container.mux(stream.encode())
    if hasattr(os, "sched_setscheduler"):  # for root, SVT-AV1 has given this thread real-time priority
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    return path


def write_repeats(path: Path, clip: Path) -> Path:
    """Repeat the start of an AV1 clip until it fills one file of episodes, without encoding."""
    with av.open(clip) as source, av.open(path, "w") as target:
        packets = [(bytes(packet), packet.is_keyframe) for packet in source.demux(video=0)][:CLIP_FRAMES]
        stream = target.add_stream_from_template(source.streams.video[0], opaque=True)
        for number in range(EPISODES_PER_FILE * EPISODE_FRAMES):
            data, is_key = packets[number % CLIP_FRAMES]
            packet = av.Packet(data)
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, FPS), is_key
            packet.pts, packet.dts, packet.duration = number, number, 1
            target.mux(packet)
    return path


def write_lerobot(root: Path, episodes: int, video: Path) -> Path:
    """Write random joints and actions. Every video file is a hard link to `video`."""
    rows = episodes * EPISODE_FRAMES
    states, actions = np.random.default_rng(0).random((2, rows, 6), np.float32)
    ends = np.arange(1, rows + 1) % EPISODE_FRAMES == 0
    arrays = root.with_suffix(".npz")
    np.savez(arrays, observations=states, actions=actions, rewards=0 * ends, terminals=0 * ends, timeouts=ends)
    command = [sys.executable, "-m", "rlpipe.convert", arrays, root, "--to", "lerobot", "--fps", str(FPS)]
    subprocess.run(command, check=True, capture_output=True)

    info = json.loads((root / "meta/info.json").read_text())
    feature = {"dtype": "video", "shape": [*FRAME_SIZE, 3], "names": ["height", "width", "channels"]}
    info |= {"video_path": _VIDEO_PATH, "features": info["features"] | dict.fromkeys(CAMERAS, feature)}
    (root / "meta/info.json").write_text(json.dumps(info))
    stats = json.loads((root / "meta/stats.json").read_text())
    pixels = {name: [[[value]]] * 3 for name, value in {"min": 0, "max": 1, "mean": 0.5, "std": 0.25}.items()}
    (root / "meta/stats.json").write_text(json.dumps(stats | dict.fromkeys(CAMERAS, pixels)))
    (listing,) = (root / "meta/episodes").rglob("*.parquet")
    table = pq.read_table(listing)
    files, places = np.divmod(np.arange(episodes), EPISODES_PER_FILE)
    starts, seconds = places * EPISODE_FRAMES / FPS, EPISODE_FRAMES / FPS
    columns = {
        "chunk_index": 0 * files,
        "file_index": files,
        "from_timestamp": starts,
        "to_timestamp": starts + seconds,
    }
    for camera in CAMERAS:
        for name, column in columns.items():
            table = table.append_column(f"videos/{camera}/{name}", pa.array(column))
        for file in set(files.tolist()):
            link = root / _VIDEO_PATH.format(video_key=camera, chunk_index=0, file_index=file)
            link.parent.mkdir(parents=True, exist_ok=True)
            os.link(video, link)
    pq.write_table(table, listing)
    return root
