"""Arrays under other names, the rule for `dones`, joining, and files of no known format."""

import zipfile

import numpy as np
import pytest

import rlpipe
from helpers import arrays, column, fit, where, write
from recordings import numbers, write_aloha, write_comde, write_lerobot, write_pickle, xarm_data

CLEAN = arrays([0, 1, 2, 100, 101], timeouts=[2], terminals=[4], successors=[1, 2, 3, 101, 102])


def with_dones(*lengths):
    data = arrays(range(sum(lengths)), terminals=np.cumsum(lengths) - 1, timeouts=None)
    return {"dones" if name == "terminals" else name: array for name, array in data.items()}


@pytest.mark.parametrize(
    "names",
    [
        "observations actions rewards terminations truncations next_observations",
        "obs action reward terminated truncated next_obs",
    ],
)
def test_gymnasiums_names_in_a_dict_and_in_an_npz(tmp_path, names):
    data = dict(zip(names.split(), CLEAN.values(), strict=True))
    np.savez_compressed(tmp_path / "data.npz", **data)
    assert all((rlpipe.load(source)[:] == rlpipe.load(CLEAN)[:]).all() for source in (data, tmp_path / "data.npz"))


def test_final_observations_may_follow_each_episode_in_one_array():
    data = CLEAN | {"observations": np.array([0, 1, 2, 3, 100, 101, 102.0])}
    del data["next_observations"]
    assert (rlpipe.load(data)[:] == rlpipe.load(CLEAN)[:]).all()
    with pytest.raises(rlpipe.DataError, match="differ in length"):  # the first episode's is lost, or is it the last's?
        rlpipe.load(data | {"observations": np.arange(6.0)})


def test_an_npz_never_unpickles(tmp_path):
    np.savez(tmp_path / "data.npz", **CLEAN, infos=np.array([{}] * 5))
    with pytest.raises(rlpipe.DataError, match="'infos' holds pickled objects"):
        rlpipe.load(tmp_path / "data.npz")


@pytest.mark.parametrize(
    ("lengths", "time_limit", "terminals", "timeouts", "said"),
    [
        ((3, 2, 3), None, [4], [2, 7], "The 2 at 3 steps count as timeouts, and 1 as terminals. That limit is a guess"),
        ((3, 2, 2), None, [2, 4, 6], [], "No time limit shows, so all 3 count as terminals"),
        ((3, 2, 2), 3, [4, 6], [2], "The 1 at 3 steps count as timeouts, and 2 as terminals"),
        ((3, 2, 3), 9, [2, 4, 7], [], "The 0 at 9 steps"),
    ],
)
def test_the_rule_for_dones_is_applied_and_stated(caplog, lengths, time_limit, terminals, timeouts, said):
    rows = rlpipe.load(with_dones(*lengths), time_limit=time_limit)[:]
    assert (where(rows, "terminal"), where(rows, "timeout")) == (terminals, timeouts)
    assert said in caplog.text
    assert ("guess" in caplog.text) == ("guess" in said)


def test_dones_beside_timeouts_need_no_rule():
    rows = rlpipe.load(with_dones(2, 2) | {"truncated": np.arange(4) == 1})[:]
    assert (where(rows, "terminal"), where(rows, "timeout")) == ([3], [1])


def test_joined_sources_keep_their_own_ends_and_successors(tmp_path, caplog):
    unflagged = arrays([102, 103], timeouts=None) | {"infos/cost": np.ones(2)}
    rows = rlpipe.load([unflagged, write(tmp_path / "a.hdf5", CLEAN), unflagged])[:]
    assert column(rows, "episode") == [0, 0, 1, 1, 1, 2, 2, 3, 3]
    assert column(rows, "next", "observation") == [103, 0, 1, 2, 3, 101, 102, 103, 0]
    assert (where(rows, "known"), where(rows, "timeout")) == ([0, 2, 3, 4, 5, 6, 7], [1, 4, 8])
    assert column(rows, "info", "source") == [0, 0, 1, 1, 1, 1, 1, 2, 2]
    assert "('info', 'cost') is left out" in caplog.text


def test_frames_from_files_and_from_memory_join(tmp_path):
    data = xarm_data()
    data["actions"] = data["actions"][:, :2]
    for name in ("observations", "next_observations"):
        data[name]["state"] = data[name]["state"][:, :2]
    rows = rlpipe.load([write_lerobot(tmp_path / "set", "v3.0", (2,)), write_pickle(tmp_path, data) / "buffer.pkl"])[:5]
    assert numbers(rows["observation", "images", "image"]) == [0, 1, 0, 1, 2]
    assert numbers(rows["next", "observation", "images", "image"]) == [1, 0, 1, 2, 3]


def test_sources_that_do_not_fit_are_named(tmp_path):
    wide = write(tmp_path / "wide.hdf5", CLEAN | {"actions": np.zeros((5, 2))})
    with pytest.raises(
        rlpipe.DataError, match=r"wide.hdf5: 'action' has rows of shape \(2,\), but .* the given arrays"
    ):
        rlpipe.load([CLEAN, wide])
    with pytest.raises(rlpipe.DataError, match="empty"):
        rlpipe.load([])


def test_training_takes_a_list_of_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.hdf5", CLEAN), write(tmp_path / "[b]", CLEAN)
    assert fit("data.path=[a.hdf5,'[b]']", "out=both")["dataset"]["episodes"] == 4
    assert fit("data.path=[b]", "out=one")["dataset"]["episodes"] == 2
    monkeypatch.chdir("/")
    assert rlpipe.fit(f"resume={tmp_path / 'both'}", "train.steps=21")["steps"] == 21


def test_robots_damaged_episodes_can_be_skipped(tmp_path):
    (write_aloha(tmp_path / "aloha", (2, 3, 1)) / "episode_1.hdf5").write_bytes(b"cut")
    write_lerobot(tmp_path / "lerobot", "v3.0", (2, 3, 1), listed_lengths=(2, 0, 1))
    for name in ("aloha", "lerobot"):
        buffer = rlpipe.load(tmp_path / name, skip_damaged=True)
        assert (buffer[:]["observation", "state"][:, 0].tolist(), len(buffer.metadata["skipped"])) == ([0, 1, 5], 1)
    for first in (tmp_path / "aloha/episode_0.hdf5", write_comde(tmp_path / "skills") / "0/data0.hdf5"):
        first.write_bytes(first.read_bytes()[:900])  # the file that tells the format
        assert first.name in rlpipe.load(first.parent, skip_damaged=True).metadata["skipped"][0]
    with pytest.raises(rlpipe.DataError, match=r"holds no episode that is whole. Skipped: .*data0"):
        rlpipe.load(write_comde(tmp_path / "comde", 1, parameter="?"), skip_damaged=True)


def test_an_unknown_file_lists_what_it_holds(tmp_path):
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr("cat.png", "")
    (tmp_path / "table.csv").write_text("x,y,reward\n1,2,3\n")
    (tmp_path / "other.json").write_text('{"state": 1, "move": 2}')
    write(tmp_path / "other.h5", {"states": [1], "moves/x": [2]})
    found = {
        "photos.zip": "holding cat.png",
        "table.csv": "x,y,reward",
        "other.json": "move, state",
        "other.h5": "moves, states",
    }
    for name, content in found.items():
        with pytest.raises(rlpipe.DataError, match=content):
            rlpipe.load(tmp_path / name)
