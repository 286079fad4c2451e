"""Change a made LeRobot set as real recorders and converters do."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

CAMERA = "observation.image"
IMAGE = ("observation", "images", "image")


def edit_rows(root, edit):
    """`edit` gets a table's columns and its rows' numbers. It returns columns to set, with None for those to remove."""
    for file in root.glob("data/*/*.parquet"):
        columns = pq.read_table(file).to_pydict()
        columns |= edit(columns, np.array(columns["next.reward"]) - 1)
        kept = {
            name: each if isinstance(each, pa.Array) else list(each)
            for name, each in columns.items()
            if each is not None
        }
        pq.write_table(pa.table(kept), file)
    return root


def edit_info(root, features=None, **changes):
    info = json.loads((file := root / "meta/info.json").read_text())
    file.write_text(json.dumps(info | changes | {"features": info["features"] | (features or {})}))
    return root


def edit_episodes(root, changes):
    file = root / "meta/episodes/chunk-000/file-000.parquet"
    pq.write_table(pa.table(pq.read_table(file).to_pydict() | changes), file)
    return root


def spans(*seconds):
    """The columns of a list of episodes that lie end to end in one video."""
    return {f"videos/{CAMERA}/from_timestamp": seconds[:-1], f"videos/{CAMERA}/to_timestamp": seconds[1:]}


def videos(root):
    return sorted(root.rglob("*.mp4"))
