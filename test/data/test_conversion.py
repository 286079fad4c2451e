import json

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlpipe
from helpers import ROOT, arrays, column, command, point_data, read, where, write
from recordings import numbers, write_aloha, write_lerobot, write_pickle, xarm_data
from rlpipe.data import conversion
from rlpipe.data.sources import LoadOptions, Source

CORE = ("observation", "action", "episode", "step", "next")


def convert(source, target, kind, **options):
    return "\n".join(conversion.convert(source, target, kind, LoadOptions(**options)).losses)


def assert_same_rows(*sources, keys=CORE):
    first, *others = (rlpipe.load(source)[:].select(*keys, strict=False) for source in sources)
    for other in others:
        assert set(first.keys(True, True)) == set(other.keys(True, True))
        assert (first == other).all()


@pytest.mark.heavy
def test_every_real_d4rl_file_survives_minari_and_the_way_back(real_files, tmp_path):
    for source in sorted(real_files.glob("*.hdf5")):
        there, back = tmp_path / source.stem, tmp_path / f"back-{source.name}"
        convert(source, there, "minari"), convert(there, back, "d4rl")
        stored, returned = read(source), read(back)
        assert ("next_observations" in stored) == ("next_observations" in returned)
        for name in stored.keys() & {"observations", "actions", "rewards", "terminals", "next_observations"}:
            np.testing.assert_array_equal(returned[name], stored[name].reshape(returned[name].shape).astype(np.float32))
        assert_same_rows(source, back, there)


@settings(max_examples=10)
@given(st.data(), st.booleans(), st.booleans())
def test_any_flags_and_successors_survive_every_format(tmp_path_factory, data, successors, maze):
    rows, folder = np.arange(8), tmp_path_factory.mktemp("sets")
    terminals, timeouts, jumps = (sorted(data.draw(st.sets(st.integers(0, 7), max_size=3))) for _ in range(3))
    source = arrays(
        rows, terminals=terminals, timeouts=timeouts, successors=rows + 1 + np.isin(rows, jumps) if successors else None
    )
    source |= {"infos/goal" if maze else "infos/cost": rows * 2.0}
    convert(source, folder / "minari", "minari"), convert(folder / "minari", folder / "back.hdf5", "d4rl")
    assert_same_rows(source, folder / "back.hdf5", keys=(*CORE, "info"))
    convert(source, folder / "lerobot", "lerobot")
    assert_same_rows(
        source,
        folder / "lerobot",
        keys=("episode", "step", "action", *(("next", name) for name in ("reward", "terminal", "timeout"))),
    )


def test_minari_opens_the_output_by_its_id_and_recovers_its_environment(minari, real_files, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    stored = read(source := real_files / "walker2d_medium-v2.hdf5")
    convert(source, tmp_path / "mine/walker-v0", "minari")
    dataset = minari.load_dataset("mine/walker-v0")
    assert (dataset.spec.namespace, dataset.total_steps) == ("mine", len(stored["rewards"]))
    np.testing.assert_array_equal(
        np.concatenate([each.observations[1:] for each in dataset]), stored["next_observations"]
    )
    assert all(dataset.action_space.contains(action) for action in dataset[0].actions)
    assert dataset.recover_environment().spec.id == "Walker2d-v4"
    assert dataset.recover_environment(eval_env=True).spec.id == "rlpipe/D4RL-Walker2d-v0"
    assert minari.get_normalized_score(dataset, np.array(4592.3)) == 1


@pytest.mark.parametrize(
    "name", ["minari/D4RL/door/human-v2", "robomimic/lift_low_dim.hdf5", "rllib/cartpole/large.json"]
)
def test_d4rl_opens_the_output(d4rl, real, tmp_path, name):
    convert(real(name), tmp_path / "out.hdf5", "d4rl")
    rows, env = rlpipe.load(real(name))[:], d4rl.offline_env.OfflineEnv()
    width = {"minari": 39, "robomimic": 55, "rllib": 4}[name.partition("/")[0]]
    env.observation_space, env.action_space = np.empty(width), rows["action"][0]  # it checks their shapes
    env._max_episode_steps = 10**6
    dataset = env.get_dataset(h5path=str(tmp_path / "out.hdf5"))
    np.testing.assert_array_equal(dataset["actions"], rows["action"])
    assert np.flatnonzero(dataset["timeouts"]).tolist() == where(rows, "timeout")
    kept = np.count_nonzero(~dataset["timeouts"][:-1])
    assert len(d4rl.qlearning_dataset(env, dataset)["rewards"]) == kept


def test_frames_and_their_successors_reach_minari_unchanged(minari, tmp_path):
    data = xarm_data()
    convert(write_pickle(tmp_path, data) / "buffer.pkl", tmp_path / "out", "minari")
    assert_same_rows(tmp_path / "buffer.pkl", tmp_path / "out")
    episode = minari.MinariDataset(tmp_path / "out/data")[1]
    assert numbers(episode.observations["images"]["image"].transpose(0, 3, 1, 2)) == [10, 11, 12]


def test_each_format_says_what_it_cannot_hold(tmp_path):
    source = write_aloha(tmp_path / "aloha")
    said = {kind: convert(source, tmp_path / kind, kind) for kind in conversion.TARGETS}
    assert "cameras. These are left out: top" in said["d4rl"]
    assert "absence of rewards" in said["d4rl"]
    assert "unknown final observation" in said["minari"]
    assert said["lerobot"].startswith("exact pixels. Frames are compressed as H.264 video")
    assert_same_rows(source, tmp_path / "minari")
    assert "reward" not in rlpipe.load(tmp_path / "d4rl")[:]["next"]
    assert "final observations" in convert(point_data(), tmp_path / "point", "lerobot", fps=5)
    assert rlpipe.load(tmp_path / "point").metadata["fps"] == 5


def test_lerobots_frames_tasks_and_statistics(tmp_path):
    convert(write_lerobot(tmp_path / "old", "v2.1"), tmp_path / "new", "lerobot")
    buffer = rlpipe.load(tmp_path / "new")
    assert numbers(buffer[:]["observation", "images", "image"]) == list(range(12))
    assert [buffer.metadata["tasks"][each] for each in column(buffer[4:6], "info", "task_index")] == [
        "Öffne die Tür",
        "Close it",
    ]
    assert pq.read_table(tmp_path / "new/meta/tasks.parquet").to_pandas().index[1] == "Close it"  # as LeRobot reads it
    stats = json.loads((tmp_path / "new/meta/stats.json").read_text())
    assert stats["action"]["std"] == pytest.approx([np.arange(12).std()] * 2)
    assert np.shape(stats["observation.images.image"]["mean"]) == (3, 1, 1)


def test_a_flat_file_is_streamed_in_whole_episodes(tmp_path, monkeypatch):
    monkeypatch.setattr("rlpipe.formats.flat._BLOCK_BYTES", 3000)
    source = write(tmp_path / "point.hdf5", point_data() | {"metadata/fps": 7})
    lengths = [len(episodes) for episodes in Source(source, LoadOptions()).stream()]
    assert (sum(lengths), max(lengths) <= 140) == (2000, True)
    convert(source, tmp_path / "copy.hdf5", "d4rl")
    assert_same_rows(source, tmp_path / "copy.hdf5")


@pytest.mark.parametrize("kind", conversion.TARGETS)
def test_nothing_is_overwritten_and_a_failure_leaves_nothing(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("rlpipe.formats.flat._BLOCK_BYTES", 30_000)
    source = write(tmp_path / "point.hdf5", point_data())
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("nowhere")
    for target in (source, tmp_path / "empty", tmp_path / "link"):
        with pytest.raises(rlpipe.RlpipeError, match="exists already"):
            convert(source, target, kind)
    with h5py.File(source, "a") as file:
        file["rewards"][-1] = np.nan
    with pytest.raises(rlpipe.DataError, match="counting from row"):
        convert(source, tmp_path / "out", kind)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "link", "point.hdf5"]


@pytest.mark.parametrize("stored", sorted(ROOT.glob("test/fixtures/data-format-*/*")), ids=lambda path: path.name)
def test_stored_conversions_open(stored):
    rows = rlpipe.load(stored)[:]
    assert (column(rows, "episode"), where(rows, "terminal"), where(rows, "timeout")) == ([0, 0, 0, 1, 1], [1], [2, 4])
    assert (where(rows, "known"), "reward" in rows["next"]) == ([0, 1, 3], False)


@pytest.mark.end_to_end
def test_the_command(real, tmp_path):
    result = command(
        "rlpipe.convert",
        real("rllib/cartpole/small.json"),
        tmp_path / "out",
        "--to=lerobot",
        "--time-limit=56",
        "--format=rllib",
    )
    assert result.returncode == 0, result.stderr
    assert "Wrote 3 episodes (102 rows)" in result.stdout
    assert "The lerobot format cannot hold final observations" in result.stdout
    assert where(rlpipe.load(tmp_path / "out")[:], "timeout") == [55]
