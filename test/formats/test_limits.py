"""Small files that ask for far too much, or that lead outside themselves."""

import base64
import io
import json
import os
import pickle
import struct
import zipfile
import zlib

import av
import h5py
import lz4.frame
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from formats.layouts import LAYOUTS, d4rl_arrays, hdf5, packed, random_episodes, table, text

import forked
import rlpipe
from helpers import column
from rlpipe.data.sources import LoadOptions, Sources
from rlpipe.formats.io import limits

EPISODES = random_episodes(np.random.default_rng(0), [3, 2])
UNWRITTEN, MEMORY = "never written. The limit is 1 GB", "past the limit of this process"
DEEP, PIXELS = "limit of 32 levels", "The limit is 1 to 33,554,432"
# In each HDF5 layout: a file, and an array of numbers in it.
HDF5 = {
    "d4rl": ("rows.hdf5", "observations"),
    "d3rlpy-1": ("dump.h5", "observations"),
    "d3rlpy-2": ("dump.h5", "observations_1"),
    "robomimic": ("demos.hdf5", "data/demo_1/obs/state"),
    "aloha": ("episode_1.hdf5", "observations/qpos"),
    "comde": ("0/data1.hdf5", "observations"),
    "minari-hdf5": ("data/main_data.hdf5", "episode_1/observations/state"),
}
CASES = {}
"""By name: the layout, its file that is changed, what the message says, and the change."""


def case(name, layout, file, message, change):
    CASES[f"{layout}: {name}"] = layout, file, message, change


def in_hdf5(name, replace):
    def change(path):
        with h5py.File(path, "a") as file:
            rows = len(file.pop(name, ()))
            replace(file, name, rows)

    return change


def declaring(*row, dtype="f4", **options):
    return lambda file, name, rows: file.create_dataset(name, (rows, *row), dtype, **options)


def in_json(**changes):
    return lambda path: text(path, json.loads(path.read_text().splitlines()[0]) | changes)


def holding(data):
    return lambda path: path.write_bytes(data() if callable(data) else data)


def nested(depth, wrap=lambda inner: {"a": inner}):
    value = [1]
    for _ in range(depth):
        value = wrap(value)
    return value


def ladder(file, name, rows):
    """Each group holds the one before it twice."""
    group = file.create_group(None)
    for _ in range(28):
        group, inner = file.create_group(None), group
        group["a"] = group["b"] = inner
    file[name] = group


for layout, (file, array) in HDF5.items():
    case("8 GB", layout, file, UNWRITTEN, in_hdf5(array, declaring(10**9)))
    case("100 TB in chunks", layout, file, UNWRITTEN, in_hdf5(array, declaring(10**13, chunks=True, compression=1)))
    case(
        "a soft link to itself",
        layout,
        file,
        DEEP,
        in_hdf5(array, lambda f, n, _: f.update({n: h5py.SoftLink(f"/{n}")})),
    )
for layout in ("d4rl", "robomimic", "comde", "minari-hdf5"):
    file, array = HDF5[layout]
    case("deep groups", layout, file, DEEP, in_hdf5(array, lambda f, n, _: f.create_group(n + "/a" * 200)))
    if layout != "d4rl":  # which reads each array once
        case(
            "a group in itself",
            layout,
            file,
            DEEP,
            in_hdf5(array, lambda f, n, _: f.update({n: f[f"/{n}".rpartition("/")[0] or "/"]})),
        )
case("bytes", "aloha", "episode_1.hdf5", UNWRITTEN, in_hdf5("observations/qpos", declaring(2 * 10**8, dtype="u1")))
case("doubling groups", "comde", "0/data1.hdf5", "limit of 10,000 groups", in_hdf5("observations", ladder))
case("tiny chunks", "d4rl", "rows.hdf5", UNWRITTEN, in_hdf5("observations", declaring(10**6, chunks=(1, 1))))
case(
    "empty rows",
    "d4rl",
    "rows.hdf5",
    UNWRITTEN,
    in_hdf5("actions", lambda f, n, _: f.create_dataset(n, (10**12, 0), "f4")),
)
for layout, file, array in (
    ("aloha", "episode_0.hdf5", "observations/images/image"),
    ("robomimic", "demos.hdf5", "data/demo_0/obs/image"),
    ("minari-hdf5", "data/main_data.hdf5", "episode_0/observations/image"),
):
    case("huge frames", layout, file, PIXELS, in_hdf5(array, declaring(10**5, 10**5, 3, dtype="u1")))
case(
    "absent frames",
    "robomimic",
    "demos.hdf5",
    UNWRITTEN,
    in_hdf5("data/demo_0/obs/image", lambda f, n, _: f.create_dataset(n, (10**5, 480, 640, 3), "u1")),
)
case(
    "episodes",
    "d3rlpy-2",
    "dump.h5",
    "The limit is 10,000,000",
    lambda path: hdf5(path, {"num_episodes": 10**12, "columns": 1}),
)


def zipped(name, data, declared=None, method=zipfile.ZIP_STORED):
    def change(path):
        with zipfile.ZipFile(path, "w", method) as archive:
            archive.writestr(name, data)
            archive.filelist[0].file_size = declared or len(data)

    return change


def npy_header(shape):
    np.lib.format.write_array_header_1_0(data := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape})
    return data.getvalue()


case("a header", "npz", "rows.npz", "is cut short", zipped("observations.npy", npy_header((10**12, 17))))
case("empty rows", "npz", "rows.npz", MEMORY, zipped("observations.npy", npy_header((10**12, 0))))
case("deep names", "npz", "rows.npz", DEEP, zipped("a/" * 2000 + "a.npy", npy_header((0,))))
for layout, file, name in (("npz", "rows.npz", "actions.npy"), ("rllib-zip", "logs.zip", "a/log.json")):
    case("bzip2", layout, file, "has no limit", zipped(name, b"{}", method=zipfile.ZIP_BZIP2))

for name, message, data in (
    ("bytes", "past the limit of its own", b"\x80\x04\x8e" + struct.pack("<Q", 10**10)),
    ("a bytearray", "past the limit of its own", b"\x80\x05\x96" + struct.pack("<Q", 10**10)),
    ("a frame", "past the limit of its own", b"\x80\x04\x95" + struct.pack("<Q", 10**10)),
    ("a memo", "missing key", b"\x80\x04}r\xff\xff\xff\x7f."),
    ("a deep key", DEEP, b"\x80\x04})" + b"\x85" * 200_000 + b"Ns."),
    ("deep lists", DEEP, pickle.dumps(nested(100))),
    ("a list in itself", DEEP, b"\x80\x04]\x94h\0a."),
    ("doubling lists", MEMORY, pickle.dumps({"actions": nested(12, lambda inner: [inner] * 10)})),
    ("empty rows", MEMORY, pickle.dumps({"actions": np.zeros((10**12, 0))})),
    ("a shape", "declares the shape", pickle.dumps(np.zeros(7), 3).replace(b"K\7\x85", b"J\xff\xff\xff\x7f\x85")),
):
    case(name, "xarm", "buffer.pkl", message, holding(data))

case("a shape", "pusht", "data/state/.zarray", UNWRITTEN, in_json(shape=[10**12, 5]))
case("a chunk", "pusht", "data/action/.zarray", MEMORY, in_json(chunks=[10**10, 3]))
case("ends", "pusht", "meta/episode_ends/.zarray", UNWRITTEN, in_json(shape=[10**7], chunks=[1]))
case("frames", "pusht", "data/img/.zarray", UNWRITTEN, in_json(shape=[5, 10**5, 10**5, 3]))
case(
    "a blosc header",
    "pusht",
    "data/action/0.0",
    "cut short or damaged",
    lambda path: path.write_bytes((old := path.read_bytes())[:4] + b"\0\0\0\x7f" + old[8:]),
)

for layout, file in (
    ("lerobot-v1", "meta_data/info.json"),
    ("lerobot-v2.1", "meta/info.json"),
    ("lerobot-v2.1", "meta/episodes.jsonl"),
    ("minari-arrow", "data/metadata.json"),
    ("pusht", "data/state/.zarray"),
    ("rllib-batches", "output-0.json"),
):
    case(f"endless {file}", layout, file, DEEP, holding(b'{"total_steps": ' + b"[" * 10**5))
    case(f"deep {file}", layout, file, DEEP, in_json(obs=nested(100)))
case("deep lists", "rllib-batches", "output-0.json", DEEP, in_json(obs=nested(100, lambda inner: [inner])))
case(
    "doubling lists",
    "rllib-batches",
    "output-0.json",
    MEMORY,
    in_json(obs=packed(nested(12, lambda inner: [inner] * 10))),
)
case("deep msgpack", "rllib-chunks", "1_0.parquet", "cannot be read", lambda p: table(p, {"item": [b"\x91" * 10**4]}))
for layout, file in (("lerobot-v3.0", "meta/info.json"), ("minari-hdf5", "data/metadata.json")):
    case("episodes", layout, file, "The limit is 10,000,000", in_json(total_episodes=10**12))
for name, template in (("padding", "{episode_index:9999999999d}"), ("attributes", "{episode_index.__class__}")):
    case(name, "lerobot-v2.1", "meta/info.json", "past the limit of 255", in_json(data_path=template))
case(
    "frames",
    "minari-arrow",
    "data/metadata.json",
    PIXELS,
    in_json(observation_space=json.dumps({"dtype": "uint8", "shape": [10**5] * 2})),
)


def repeating(path):
    """Each row group is tiny, and the footer lists it many times."""
    pq.write_table(pa.table({"item": pa.nulls(10**5, pa.binary())}), path, store_schema=False)
    data, footer, more = path.read_bytes(), pq.read_metadata(path), pq.read_metadata(path)
    for _ in range(1000):
        footer.append_row_groups(more)
    footer.write_metadata_file(sink := io.BytesIO())
    path.write_bytes(data + sink.getvalue()[4:])


def endless_nulls(path):
    table(path, {"action": pa.Array.from_buffers(pa.null(), 2**31 - 1, [None])})


def huge_buffer(path):
    rows = pa.table({"action": np.zeros(12345)})
    with pa.ipc.new_stream(str(path), rows.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write(rows)
    true, false = (struct.pack("<q", size) + b"\x28\xb5" for size in (8 * 12345, 10**10))
    path.write_bytes(path.read_bytes().replace(true, false))


for layout, file in (
    ("lerobot-v2.1", "data/000001.parquet"),
    ("lerobot-v3.0", "meta/episodes/0/0.parquet"),
    ("minari-parquet", "data/1/part-0.parquet"),
    ("rllib-cells", "1_0.parquet"),
):
    case("a run of rows", layout, file, MEMORY, repeating)
for layout, file in (("lerobot-v1", "train/data-00000-of-00001.arrow"), ("minari-arrow", "data/1/part-0.arrow")):
    case("nulls", layout, file, MEMORY, endless_nulls)
    case("a buffer", layout, file, MEMORY, huge_buffer)


def huge_png(path):
    header = b"IHDR" + struct.pack(">IIBBBBB", 50_000, 50_000, 8, 2, 0, 0, 0)
    rows = pq.read_table(path).to_pydict()
    first = rows["observation.image"][0]
    first["bytes"] = first["bytes"][:12] + header + struct.pack(">I", zlib.crc32(header)) + first["bytes"][33:]
    table(path, rows)


def huge_jpeg(path):
    path.write_bytes(path.read_bytes().replace(b"\xff\xc0\0\x11\x08\0\x18\0\x20", b"\xff\xc0\0\x11\x08\xf0\0\xf0\0"))


def huge_video(path):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 10, {"preset": "ultrafast"}, height=4200, width=8200)
        container.mux([*stream.encode(av.VideoFrame(8200, 4200, "yuv420p")), *stream.encode()])


def endless_video(path):
    data = bytearray(path.read_bytes())
    struct.pack_into(">II", data, data.rindex(b"stsz") + 8, 20, 80_000_000)
    path.write_bytes(data)


case("a video's length", "lerobot-v3.0", "videos/observation.image/000.mp4", "000.mp4", endless_video)
case("a PNG", "lerobot-png", "data/000.parquet", PIXELS, huge_png)
case("a JPEG", "aloha-jpeg", "episode_1.hdf5", PIXELS, huge_jpeg)
case("a video", "lerobot-v3.0", "videos/observation.image/000.mp4", PIXELS, huge_video)


def endless_heap(path):
    """The first text claims too many bytes, so a walk over the heap lands on zeros and stands still."""
    data = bytearray(path.read_bytes())
    struct.pack_into("<Q", data, data.index(b"GCOL") + 24, 2000)
    path.write_bytes(data)


for layout in ("d4rl", "comde", "robomimic"):
    case("a damaged heap", layout, HDF5[layout][0], "do not add up", endless_heap)


def circling_heap(which):
    """A group's first free block names itself as the next."""

    def change(path):
        data = bytearray(path.read_bytes())
        _, free, start = struct.unpack_from("<8xQQQ", data, which(data, b"HEAP"))
        struct.pack_into("<Q", data, start + free, free)
        path.write_bytes(data)

    return change


for layout in ("d4rl", "aloha", "minari-hdf5"):
    for name, which in (("the root", bytearray.index), ("a group", bytearray.rindex)):
        case(f"the heap of {name}", layout, HDF5[layout][0], "runs in a circle", circling_heap(which))


def circling_index(path):
    """The first child of the index of an array's chunks is the index itself."""
    in_hdf5("actions", lambda file, name, _: file.create_dataset(name, data=np.ones(300), chunks=(1,)))(path)
    data = bytearray(path.read_bytes())
    struct.pack_into("<Q", data, (node := data.index(b"TREE\1\1")) + 48, node)
    path.write_bytes(data)


if h5py.version.hdf5_version_tuple >= (2,):  # the library itself must notice
    case("a chunk index in a circle", "d4rl", "rows.hdf5", "cannot be read", circling_index)


def required_column(path):
    """The schema then disagrees with the statistics of a column."""
    path.write_bytes(path.read_bytes().replace(b"\x25\2\x18\x09timestamp", b"\x25\0\x18\x09timestamp"))


case("a damaged footer", "lerobot-png", "data/000.parquet", "cannot be read", required_column)


def sparse(path):
    os.truncate(path, 10**11)


def more_than_memory(path):
    with h5py.File(path, "a") as file:
        file.create_dataset("infos/more", (5, 10**9), "f4")[-1, -1] = 1  # the file is that large, with a hole


def widening(path):
    with h5py.File(path, "a") as file:
        del file["observations"]
        file.create_dataset("observations", (5, 6 * 10**7), "u1")[-1, -1] = 1


case("bytes that become floats", "d4rl", "rows.hdf5", "needs 1.5 GB more memory", widening)
case("a hole", "xarm", "buffer.pkl", "more memory, past the limit of this process", sparse)
case("a hole", "d4rl", "rows.hdf5", "more memory, past the limit of this process", more_than_memory)
case("a hole", "lerobot-v2.1", "meta/info.json", "longer than the limit of 2 GB", sparse)
case("an endless line", "rllib-steps", "1_0.json", "past the limit of this process", sparse)


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    """Load all cases in one process that may grow by 1 GB."""
    sources = {}
    for name, (layout, file, _, change) in CASES.items():
        sources[name] = str(LAYOUTS[layout](folder := tmp_path_factory.mktemp("case"), EPISODES))
        change(folder / file)
    result = forked.run("formats.capped", 10**9, *sources.values())
    assert result.returncode == 0, result.stderr
    return dict(
        zip(sources, zip(sources.values(), map(json.loads, result.stdout.splitlines()), strict=True), strict=True)
    )


@pytest.mark.heavy
@pytest.mark.parametrize("name", CASES)
def test_a_file_past_a_limit_is_refused_under_a_memory_cap(refusals, name):
    source, (message, growth) = refusals[name]
    assert CASES[name][2] in message
    assert source in message
    assert growth < 250e6


def test_sparse_data_loads(tmp_path):
    """Its 270 MB take a few kilobytes, since nearly all of its chunks are never written."""
    rows, width = 4100, 2**14
    arrays = {
        "actions": np.zeros(rows),
        "rewards": np.zeros(rows),
        "terminals": np.zeros(rows),
        "timeouts": np.ones(rows),
    }
    with h5py.File(path := hdf5(tmp_path / "sparse.hdf5", arrays), "a") as file:
        file.create_dataset("observations", (rows, width), "f4", chunks=(rows, 16), compression=1)[:, 7] = 1
    states = Sources(path, LoadOptions()).episodes().observations["observation"]
    assert (states.shape, states[:, 7].sum(), states.sum()) == ((rows, width), rows, rows)


def test_a_large_array_is_refused_only_if_much_of_it_is_unwritten(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MOST_UNWRITTEN", 10**5)
    arrays = d4rl_arrays(EPISODES) | {"infos/wide": np.zeros((5, 10**5), np.float32)}
    path = hdf5(tmp_path / "rows.h5", arrays, compression="gzip")
    assert len(rlpipe.load(path)) == 5
    in_hdf5("infos/wide", declaring(10**5, chunks=True))(path)
    with pytest.raises(rlpipe.DataError, match="about 2 MB were never written"):
        rlpipe.load(path)


def test_a_lack_of_memory_is_not_skipped_as_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_BETWEEN_LOOKS", 0)
    monkeypatch.setattr(limits, "memory_left", lambda: 0)
    with pytest.raises(rlpipe.DataError, match=r"^\S+data0.hdf5.* more memory"):
        rlpipe.load(LAYOUTS["comde"](tmp_path, EPISODES), skip_damaged=True)


def test_a_packed_cell_stops_unpacking_at_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LARGEST_RECORD", 10**6)
    in_json(obs=base64.b64encode(lz4.frame.compress(bytes(10**7))).decode())(
        LAYOUTS["rllib-batches"](tmp_path, EPISODES) / "output-0.json"
    )
    with pytest.raises(rlpipe.DataError, match="line 1, 'obs' is longer than the limit of 1 MB"):
        rlpipe.load(tmp_path)


def test_packed_cells_of_one_length_keep_their_own_types(tmp_path):
    cells = [np.array([0, 0], ">f4"), np.array([1, 2], ">f4"), np.float32([3, 4]), np.int32([5, 6]), np.float32([7, 8])]
    text(tmp_path / "1.json", *({"obs": packed(cell), "actions": 0, "eps_id": 0} for cell in cells))
    assert column(rlpipe.load(tmp_path)[:], "observation") == [0, *range(9)]


@pytest.mark.parametrize("options", [{"userblock_size": 512}, {"libver": "latest"}, {"track_order": True}])
def test_other_kinds_of_hdf5_files(tmp_path, options):
    with h5py.File(path := tmp_path / "rows.h5", "w", **options) as file:
        file.update(d4rl_arrays(EPISODES) | {"infos/step": range(5)})
        for group in (file, file["infos"]):
            group.attrs.update({f"note{number}": "text" for number in range(30)})
    buffer = rlpipe.load(path)
    assert (column(buffer[:], "info", "step"), buffer.metadata["note29"]) == ([0, 1, 2, 3, 4], "text")


def test_a_flat_file_that_holds_itself_is_read_once(tmp_path):
    with h5py.File(path := hdf5(tmp_path / "rows.h5", d4rl_arrays(EPISODES)), "a") as file:
        file["infos/all"] = file["/"]
    assert column(rlpipe.load(path)[:], "episode") == [0, 0, 0, 1, 1]


@pytest.mark.parametrize("layout", ["lerobot-v2.1", "lerobot-v3.0"])
@pytest.mark.parametrize(
    "change",
    [
        {"data_path": "../other.parquet"},
        {"video_path": "{tmp}/other.mp4"},
        {"features": {"../../x": {"dtype": "video"}}},
    ],
)
def test_lerobots_templates_do_not_lead_outside(tmp_path, layout, change):
    source = LAYOUTS[layout](tmp_path / "set", EPISODES)
    in_json(**json.loads(json.dumps(change).replace("{tmp}", str(tmp_path))))(source / "meta/info.json")
    if layout == "lerobot-v3.0":
        rows = pq.read_table(listed := source / "meta/episodes/0/0.parquet").to_pydict()
        table(listed, rows | {name.replace("observation.image", "../../x"): rows[name] for name in rows})
    with pytest.raises(rlpipe.DataError, match=r"leads outside the data set\. Move the file in"):
        rlpipe.load(source)


def test_a_video_that_a_row_names_must_be_inside(tmp_path):
    source = LAYOUTS["lerobot-v1"](tmp_path, EPISODES)
    path = source / "train/data-00000-of-00001.arrow"
    path.write_bytes(path.read_bytes().replace(b"videos/", b"../abc/"))
    with pytest.raises(rlpipe.DataError, match="leads outside the data set"):
        rlpipe.load(source)


@pytest.mark.parametrize(
    ("layout", "file"),
    [("rllib-steps", "2_0.json"), ("aloha", "episode_7.hdf5"), ("d4rl", "rows.hdf5"), ("pusht", "data/action/0.0")],
)
def test_a_pipe_is_not_waited_for(tmp_path, layout, file):
    source = LAYOUTS[layout](tmp_path, EPISODES)
    (tmp_path / file).unlink(missing_ok=True)
    os.mkfifo(tmp_path / file)
    with pytest.raises(rlpipe.DataError, match="is a pipe"):
        rlpipe.load(source)
