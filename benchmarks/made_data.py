"""Made data: random arrays of Walker2d's sizes in D4RL's layout, and ALOHA episodes."""

import io
from pathlib import Path

import h5py
import numpy as np
from matplotlib.cbook import get_sample_data
from PIL import Image

OBSERVATION_SIZE, ACTION_SIZE, EPISODE_LENGTH = 17, 6, 1000
ALOHA_STEPS, FRAME_SIZE, CAMERAS = 400, (480, 640), ("cam_high", "cam_left_wrist", "cam_right_wrist")


def made_data(
    rows: int, *, successors: bool = True, sizes: tuple[int, int] = (OBSERVATION_SIZE, ACTION_SIZE)
) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    observations = rng.standard_normal((rows, sizes[0]), np.float32)
    timeouts = np.arange(1, rows + 1) % EPISODE_LENGTH == 0
    data = {
        "observations": observations,
        "actions": 2 * rng.random((rows, sizes[1]), np.float32) - 1,
        "rewards": rng.random(rows, np.float32),
        "terminals": np.zeros(rows, bool),
        "timeouts": timeouts,
    }
    if successors:
        data["next_observations"] = np.roll(observations, -1, axis=0) + timeouts[:, None]
    return data


def write_made_data(path: Path, rows: int) -> Path:
    with h5py.File(path, "w") as file:
        file.update(made_data(rows))
    return path


def write_aloha(
    folder: Path, episodes: int, size: tuple[int, int] = FRAME_SIZE, cameras: tuple[str, ...] = CAMERAS
) -> None:
    """Write episodes as a real ALOHA does: padded JPEG rows at quality 50. The frames pan over a photograph."""
    photograph = np.array(Image.open(get_sample_data("grace_hopper.jpg")).resize(size[::-1]))
    jpegs = []
    for step in range(ALOHA_STEPS):
        Image.fromarray(np.roll(photograph, step, axis=1)).save(encoded := io.BytesIO(), "JPEG", quality=50)
        jpegs.append(np.frombuffer(encoded.getvalue(), np.uint8))
    lengths = np.array([len(jpeg) for jpeg in jpegs])
    rows = np.stack([np.pad(jpeg, (0, lengths.max() - len(jpeg))) for jpeg in jpegs])
    rng = np.random.default_rng(0)
    for number in range(episodes):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file["action"], file["observations/qpos"] = rng.random((2, ALOHA_STEPS, 14), np.float32)
            file["compress_len"] = np.tile(lengths, (len(cameras), 1)).astype(np.float32)
            for camera in cameras:
                file.create_dataset(f"observations/images/{camera}", data=rows, chunks=(1, rows.shape[1]))
