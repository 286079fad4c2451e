"""Arrays under other names, episode ids, the rule for `dones`, joining, globs, and the choice of a reader."""

import zipfile

import numpy as np
import pytest

import rlpipe
from helpers import arrays, column, fit, where, write
from recordings import numbers, write_aloha, write_comde, write_lerobot, write_pickle, xarm_data
from rlpipe import formats
from rlpipe.data.sources import LoadOptions, Source, Sources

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
        "table.csv": "x, y, reward",
        "other.json": "move, state",
        "other.h5": "moves, states",
    }
    for name, content in found.items():
        with pytest.raises(rlpipe.DataError, match=content):
            rlpipe.load(tmp_path / name)


def read(source, **options):
    return Sources(source, LoadOptions(**options)).episodes()


def without_flags(states, **more):
    return {name: value for name, value in arrays(states).items() if name not in ("terminals", "timeouts")} | more


@pytest.mark.parametrize(
    ("name", "ids"),
    [("episode", [7, 7, 7, 3, 3]), ("traj_ids", [[0.0]] * 3 + [[1.0]] * 2), ("episode_id", list("aaabb"))],
)
def test_an_episode_column_splits_a_dict_and_a_file(tmp_path, name, ids):
    data = without_flags([0, 1, 2, 100, 101], **{name: ids})
    np.savez(tmp_path / "data.npz", **data, terminals=[0, 0, 0, 0, 1])
    for source, terminals in ((data, []), (tmp_path / "data.npz", [4])):
        rows = rlpipe.load(source)[:]
        assert (column(rows, "episode"), where(rows, "terminal")) == ([0, 0, 0, 1, 1], terminals)
        assert where(rows, "known") == [0, 1, 3]
    with_final_rows = rlpipe.load(data | {"observations": np.array([0, 1, 2, 3, 100, 101, 102.0])})[:]
    assert column(with_final_rows, "next", "observation") == [1, 2, 3, 101, 102]


def test_timeouts_outrank_an_episode_column(caplog):
    rows = rlpipe.load(arrays(range(5), timeouts=[2]) | {"episode": [0, 1, 1, 1, 1]})[:]
    assert (column(rows, "episode"), column(rows, "info", "episode")) == ([0, 0, 0, 1, 1], [0, 1, 1, 1, 1])
    assert "'episode' changes at rows with no terminal or timeout" in caplog.text


def test_interleaved_episodes_are_grouped_and_reused_ids_are_not(caplog):
    mixed = read(without_flags([0, 10, 1, 11, 2], episode=[5, 2, 5, 2, 5], note=list("aAbBc")))
    assert (mixed.observations["observation"][:, 0].tolist(), mixed.ends.tolist()) == ([0, 1, 2, 10, 11], [2, 4])
    assert "".join(mixed.metadata["note"]) == "abcAB"
    assert read(without_flags(range(9), episode=np.repeat([0, 1, 0], 3))).ends.tolist() == [2, 5, 8]
    assert "come back after other episodes" in caplog.text


def test_dicts_of_observations_and_actions():
    observations, actions = {"hand": [[1.0, 2], [3, 4]], "goal": [[5.0], [6]]}, {"arm": [[1.0], [2]], "grip": [3.0, 4]}
    by_member = arrays([0, 1]) | {"observations": observations, "actions": actions}
    by_step = by_member | {"observations": [{"hand": [1.0, 2], "goal": [5.0]}, {"hand": [3, 4], "goal": [6]}]}
    for data in (by_member, by_step):
        rows = rlpipe.load(data)[:]
        assert {name: part.tolist() for name, part in rows["observation"].items()} == observations
        assert rows["action"].tolist() == [[1, 3], [2, 4]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": {"a": [1, 2], "b": [3, 4]}}, "'rewards' must be one array, but is a group of a, b"),
        ({"terminals": {"a": [0, 1]}}, "'terminals' must be one array"),
        ({"observations": {}}, "'observations' must be one array, but is a group of nothing"),
        ({"actions": {"arm": [1, 2], "grip": [1]}}, r"'actions' must have one row per step .* arm \(2,\), grip \(1,\)"),
    ],
)
def test_a_key_that_is_there_is_not_called_missing(change, message):
    with pytest.raises(rlpipe.DataError, match=message):
        rlpipe.load(arrays([0, 1]) | change)


def test_a_folder_of_npz_files(tmp_path):
    np.savez(tmp_path / "10.npz", **arrays([20, 21, 30], timeouts=[1]))
    np.savez(tmp_path / "2.npz", **without_flags([0, 1]) | {"observations": np.array([0, 1, 2.0])})
    rows = rlpipe.load(tmp_path)[:]
    assert (column(rows, "observation"), column(rows, "episode")) == ([0, 1, 20, 21, 30], [0, 0, 1, 1, 2])
    assert column(rows, "next", "observation") == [1, 2, 21, 0, 0]
    sources = Sources(tmp_path, LoadOptions())
    assert [len(sources.episodes_of([part])) for part in sources.parts()] == [2, 3]
    (tmp_path / "3.npz").write_bytes((tmp_path / "2.npz").read_bytes()[:100])
    with pytest.raises(rlpipe.DataError, match=r"3\.npz: cannot be read"):
        read(tmp_path)
    assert len(read(tmp_path, skip_damaged=True)) == 5


def test_a_glob_is_its_matches_in_the_order_of_their_numbers(tmp_path):
    (folder := tmp_path / "[logs]").mkdir()
    for number in (10, 2):
        write(folder / f"day{number}.hdf5", arrays([number, number + 1]))
    (folder / ".day3.hdf5").touch()
    assert column(rlpipe.load(str(folder / "*.hdf5"))[:], "observation") == [2, 3, 10, 11]
    streamed = Source(folder / "day*", LoadOptions(exclude_episodes=[0])).stream()
    assert [piece.observations["observation"][:, 0].tolist() for piece in streamed] == [[10, 11]]
    write(folder / "day[2].hdf5", arrays([7]))
    assert len(read(folder / "day[2].hdf5")) == 1
    with pytest.raises(rlpipe.DataError, match=r"night\*: no such file, and none matches"):
        read(folder / "night*")


def test_each_file_of_a_glob_is_an_episode_if_it_has_no_flags(tmp_path):
    for number in range(2):
        np.savez(tmp_path / f"{number}.npz", observations=np.arange(3.0), actions=np.zeros(3), rewards=np.ones(3))
    assert column(rlpipe.load(tmp_path / "*.npz")[:], "episode") == [0, 0, 0, 1, 1, 1]


def test_format_names_the_reader(tmp_path):
    path = write(tmp_path / "a.hdf5", CLEAN | {"num_episodes": 2, "columns": 1})  # d3rlpy's marks
    with pytest.raises(rlpipe.DataError, match="missing key 'observations_0'"):
        read(path)
    assert len(read(path, format="d4rl")) == 5
    with pytest.raises(rlpipe.DataError, match=r"unknown format 'csv'. These are known: aloha, comde, d3rlpy, d4rl"):
        read(path, format="csv")


@pytest.mark.parametrize("skip", [False, True])
def test_a_wrong_format_says_which_would_fit(tmp_path, skip):
    sources = {"d4rl": write(tmp_path / "a.hdf5", CLEAN), "aloha": write_aloha(tmp_path / "robot", (1,))}
    for right, source in sources.items():
        for wrong in sorted(set(formats.names()) - {right}):
            with pytest.raises(rlpipe.DataError, match=f"as format={wrong}. It looks like format={right}"):
                read(source, format=wrong, skip_damaged=skip)


@pytest.mark.parametrize(
    ("name", "value"), [("policy", "red"), ("format", "npz"), ("time_limit", 2), ("image_size", 8), ("timeout_at", 7)]
)
def test_an_option_with_nothing_to_act_on_is_named(caplog, name, value):
    assert read(CLEAN, **{name: value}).ends.tolist() == [2, 4]
    (message,) = caplog.messages
    assert message.startswith(name)


@pytest.mark.parametrize("name", ["time_limit", "fps", "image_size"])
@pytest.mark.parametrize("digits", [30, 5000])
def test_a_huge_integer_is_refused_by_name(name, digits):
    with pytest.raises(rlpipe.DataError, match=f"^{name} must be"):
        LoadOptions(**{name: 10**digits})
