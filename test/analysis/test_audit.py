import copy
import importlib
import json
import tracemalloc

import h5py
import numpy as np
import pytest

import recordings
import rlpipe
from helpers import browse, command, read, where, write
from rlpipe.analysis.audit.page import as_html
from rlpipe.analysis.audit.scan import audit
from rlpipe.analysis.audit.summary import as_object, as_text

HOSTILE = "<img src=x onerror=alert(1)>\x1b[2J"


def random_walks(*lengths, seed=0, terminal=False, successors=False, width=4):
    """Random walks with steps of 0.1, each from a start of its own. Every reward is 1."""
    rng = np.random.default_rng(seed)
    paths = [rng.normal(0, 5, width) + rng.normal(0, 0.1, (length + 1, width)).cumsum(0) for length in lengths]
    last = np.isin(np.arange(sum(lengths)), np.cumsum(lengths) - 1)
    data = {
        "observations": np.concatenate([path[:-1] for path in paths], dtype=np.float32),
        "actions": np.tanh(rng.normal(0, 2, (len(last), 2))).astype(np.float32),
        "rewards": np.ones(len(last), np.float32),
        "terminals": last & terminal,
        "timeouts": last & (not terminal),
    }
    if successors:
        data["next_observations"] = np.concatenate([path[1:] for path in paths], dtype=np.float32)
    return data


def report(source, **options):
    return json.loads(json.dumps(as_object(audit(source, **options)), allow_nan=False))


def found(source, **options):
    """The errors and warnings."""
    findings = report(source, **options)["findings"]
    return [(each["severity"], each["kind"], each["rows"]) for each in findings if each["severity"] != "info"]


def test_the_description_of_valid_data():
    data = random_walks(100, 30, 100)
    data["terminals"][129], data["timeouts"][129], data["rewards"][:100] = True, False, 2
    got = report(data)
    assert (got["rows"], got["episodes"], got["time_limit"], got["findings"]) == (230, 3, 100, [])
    assert got["ends"] == {"terminal": 1, "timeout": 2, "cut": 0}
    assert got["returns"] == pytest.approx({"mean": 110, "std": 69.7615, "min": 30, "median": 100, "max": 200})
    assert got["lengths"]["mean"] == pytest.approx(230 / 3)
    assert got["keys"]["next/reward"] == {"shape": [1], "dtype": "float32", "min": 1, "max": 2}
    low, high = data["observations"].min(), data["observations"].max()
    assert got["keys"]["observation"] == {"shape": [4], "dtype": "float32", "min": low, "max": high}


@pytest.mark.parametrize("width", [1, 4])
def test_a_random_walk_with_one_jump_has_its_row_named(width):
    data = random_walks(500, width=width)
    data["observations"][318:] += 10
    assert found(data)[0] == ("error", "unflagged_reset", [317])
    rows = rlpipe.load(data, **report(data)["repair"])[:]
    assert where(rows, "timeout") == [317, 499]


@pytest.mark.heavy
@pytest.mark.parametrize("successors", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_the_repair_of_any_lost_flag_gives_the_true_episodes(seed, successors):
    """The audit is sure of a reset where most columns jump. Starts that are close in half of them get a warning."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(20, 91, rng.integers(3, 7))
    data = random_walks(*lengths, seed=seed, successors=successors)
    assert not [each for each in found(data) if each[1] not in ("cut_episode", "overlong_episode")]
    ends = (np.cumsum(lengths) - 1).tolist()
    states = data["observations"]
    apart = [row for row in ends[:-1] if (np.abs(states[row + 1] - states[row]) > 1).mean() > 0.5]
    assert apart
    for row in apart:
        lost = copy.deepcopy(data)
        lost["timeouts"][row] = False
        if successors:
            lost["next_observations"][row] = states[row + 1]
        assert where(rlpipe.load(lost, **report(lost)["repair"])[:], "timeout") == ends


def test_a_doubtful_jump_is_an_error_just_at_the_time_limit():
    data = random_walks(400, 400, width=12)
    data["observations"][200:400, 0] += 5  # one sensor alone
    assert found(data) == [("warning", "unflagged_reset", [199])]
    assert found(data, time_limit=200)[0] == ("error", "unflagged_reset", [199])


def with_column(data, column):
    """Add a column to the state. It has one value more than there are rows, for the last successor."""
    names = {"observations": column[:-1], "next_observations": column[1:]}
    return data | {name: np.column_stack([data[name], names[name]]) for name in names.keys() & data.keys()}


TIME = np.arange(40 * 96 + 1)
DATES = np.datetime64("2020-01-01") + TIME
CYCLES = {
    "hour": TIME % 24,
    "hour, wrapping at the ends alone": TIME % 96 / 4,
    "hour of a log of minutes": TIME // 30 % 24,
    "weekday": TIME % 7,
    "day of the month": (DATES - DATES.astype("M8[M]")).astype(int),
    "one new year": (TIME + 2000) % 4000,
    "degrees": np.random.default_rng(0).normal(3, 5, len(TIME)).cumsum() % 360,
}


@pytest.mark.parametrize("cycle", CYCLES)
@pytest.mark.parametrize("successors", [False, True])
def test_a_column_that_wraps_is_no_reset_and_hides_none(cycle, successors):
    data = with_column(random_walks(*[96] * 40, width=2, successors=successors), CYCLES[cycle])
    assert found(data) == []
    data["timeouts"][959] = False
    if successors:
        data["next_observations"][959] = data["observations"][960]
    assert found(data) == [("error", "unflagged_reset", [959])]


def test_a_step_counter_still_shows_resets():
    data = with_column(random_walks(600, width=1), np.arange(601) % 100)  # nothing else jumps
    data["timeouts"][[99, 199, 399, 499]] = True
    assert ("error", "unflagged_reset", [299]) in found(data)
    alone = random_walks(300) | {"observations": np.arange(300.0) % 100 + np.sin(np.arange(300)) / 10}
    assert ("error", "unflagged_reset", [99, 199]) in found(alone)


def test_format_names_the_reader(tmp_path):
    path = write(tmp_path / "data.hdf5", random_walks(100))
    assert (found(path, format="d4rl"), found(path, format="robomimic")) == ([], [("error", "unreadable", None)])
    with pytest.raises(rlpipe.DataError, match=r"unknown format 'csv5'.* d4rl"):
        audit(path, format="csv5")


def test_values_that_lose_detail_are_reported():
    (finding,) = report(with_column(random_walks(100), 1.7e9 + np.arange(101) / 1000))["findings"][:1]
    assert (finding["severity"], "(column 4) lose detail in float32" in finding["message"]) == ("warning", True)


def test_a_timeout_at_step_40_of_1000_counts_as_cut_in_the_returns():
    got = report(random_walks(1000, 40, 1000))
    assert got["ends"] == {"terminal": 0, "timeout": 2, "cut": 1}
    assert (got["returns"]["mean"], got["returns_with_cut"]["mean"]) == (1000, 680)
    assert [(each["kind"], each["rows"], each["episodes"]) for each in got["findings"]] == [
        ("cut_episode", [1039], [1])
    ]


def test_demonstrations_of_many_lengths_are_not_cut_unless_one_is_far_shorter():
    assert found(random_walks(71, 88, 93, 64, 79, 103)) == []
    assert found(random_walks(71, 88, 9, 93, 64, 79, 103)) == [("warning", "cut_episode", [167])]


def test_filler_rows_are_counted_and_are_not_taken_for_resets():
    data = random_walks(100, 100, successors=True)
    for array in data.values():
        array[[30, 140, 141, 142]] = 0
    (finding,) = [each for each in report(data)["findings"] if each["severity"] == "error"]
    assert (finding["kind"], finding["rows"]) == ("filler_rows", [30, 140, 141, 142])
    assert "4 rows (30, 140-142)" in finding["message"]


def test_whole_numbers_and_a_start_at_the_origin_are_no_filler():
    grid = random_walks(50, 50)
    grid["observations"], grid["actions"] = np.tile(np.arange(50) // 5, 2), np.arange(100) % 3
    grid["rewards"][:] = 0
    still = random_walks(50, 50)
    still["observations"] -= still["observations"][np.repeat([0, 50], 50)]
    assert "filler_rows" not in [kind for _, kind, _ in found(grid) + found(still)]


@pytest.mark.parametrize("flag", ["terminals", "timeouts"])
def test_a_flag_with_no_reset(flag):
    data = random_walks(100, 100, 100)
    data[flag][150] = True
    assert ("warning", "flag_without_reset", [150]) in found(data)


def test_terminals_at_a_time_limit_are_an_error_and_its_repair_keeps_the_true_ones():
    data = random_walks(100, 37, 100, 100, terminal=True)
    assert found(data) == [("error", "terminal_at_time_limit", [99, 236, 336])]
    rows = rlpipe.load(data, **report(data)["repair"])[:]
    assert (where(rows, "terminal"), where(rows, "timeout")) == ([136], [99, 236, 336])
    data["terminals"][236] = False
    assert sorted(found(data)) == [("error", "terminal_at_time_limit", [99, 336]), ("error", "unflagged_reset", [236])]
    assert found(random_walks(61, 37, 95, 88, terminal=True)) == []


def test_an_episode_past_the_given_limit():
    assert found(random_walks(50, 120), time_limit=50) == [("warning", "overlong_episode", [99, 149])]


def test_successors_from_another_episode_or_of_zeros():
    data = random_walks(100, 100, 100, successors=True)
    data["next_observations"][99], data["next_observations"][199] = data["observations"][100], 0
    assert sorted(found(data)) == [("warning", "foreign_successor", [99]), ("warning", "foreign_successor", [199])]


def test_a_run_of_terminals_is_a_warning_unless_the_agent_walks_on():
    data = random_walks(100, 100)
    data["terminals"][97:100] = True
    assert ("warning", "terminal_run", [97, 98, 99]) in found(data)
    assert found(data | {"infos/goal": np.ones((200, 2), np.float32)}) == []


def test_a_duplicate_is_named_by_its_first_row():
    data = {name: array[np.r_[:200, :100]] for name, array in random_walks(100, 100).items()}
    assert found(data) == [("warning", "duplicate_episode", [200])]


@pytest.mark.parametrize("name", ["observations", "actions", "rewards", "next_observations"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_data_that_load_refuses_is_reported_and_its_repair_loads(tmp_path, name, value):
    data = random_walks(100, 100, 100, successors=True)
    data[name][199] = value
    path = write(tmp_path / "data.hdf5", data)
    with pytest.raises(rlpipe.DataError):
        rlpipe.load(path)
    got = report(path)
    assert [each["rows"] for each in got["findings"] if each["kind"] == "non_finite"] == [[199]]
    assert np.isfinite([got["keys"]["observation"]["min"], got["keys"]["action"]["min"], got["returns"]["min"]]).all()
    assert len(rlpipe.load(path, **got["repair"])) == 200


def test_constant_columns_and_actions_out_of_bounds():
    data = random_walks(200, 200)
    data["observations"][:, 2], data["actions"][77, 1] = 3, 1.4
    outside, constant = report(data)["findings"]
    assert (outside["kind"], outside["rows"]) == ("action_out_of_bounds", [77])
    assert (constant["kind"], constant["rows"]) == ("constant_column", None)
    assert "'observation' never changes in column 2" in constant["message"]
    assert found(data, action_bounds=(-2, 2)) == []
    data["actions"] = 70 + 10 * random_walks(200, 200)["actions"]
    assert found(data) == []
    data["actions"][5, 0], data["actions"][9, 1] = 85, 54
    assert found(data) == [("warning", "action_out_of_bounds", [5, 9])]


@pytest.mark.parametrize("rows", [20, 100, 1000])
def test_the_tail_of_normal_actions_is_not_out_of_bounds(rows):
    for seed in range(10):
        assert found(random_walks(rows) | {"actions": np.random.default_rng(seed).normal(size=(rows, 2))}) == []


def with_cameras(folder, *lengths, cameras=("top",), jpeg=False):
    recordings.write_aloha(folder, lengths, cameras=cameras, jpeg=jpeg)
    for number in range(len(lengths)):
        with h5py.File(folder / f"episode_{number}.hdf5", "r+") as file:
            file["observations/qpos"][:] += 1000 * number
    return folder


def change_frames(folder, number, rows, source, camera="top"):
    with h5py.File(folder / f"episode_{number}.hdf5", "r+") as file:
        frames = file["observations/images"][camera]
        frames[rows] = 0 if source is None else frames[source]


def test_frozen_and_black_frames(tmp_path):
    assert found(with_cameras(tmp_path, 30, 30, cameras=("top", "wrist"))) == []
    change_frames(tmp_path, 0, slice(11, 19), 10, "wrist")
    change_frames(tmp_path, 1, slice(5, 7), None)
    assert found(tmp_path) == [("warning", "frozen_frames", [*range(11, 19)]), ("warning", "black_frames", [35, 36])]
    assert found(tmp_path, cameras=["top"]) == [("warning", "black_frames", [35, 36])]


def test_a_still_picture_of_a_still_robot_is_not_frozen(tmp_path):
    change_frames(with_cameras(tmp_path, 30), 0, slice(11, 19), 10)
    with h5py.File(tmp_path / "episode_0.hdf5", "r+") as file:
        file["observations/qpos"][11:] = np.r_[[10] * 8, 11:22][:, None]
    assert found(tmp_path) == []


def test_missing_frames_and_their_repair(tmp_path):
    root = recordings.write_lerobot(tmp_path / "set", "v2.1")
    recordings.write_video(sorted(root.rglob("*.mp4"))[-1], range(2), 30)
    assert found(root)[0] == ("error", "missing_frames", [10, 11])
    rows = rlpipe.load(root, **report(root)["repair"])[:]
    assert recordings.numbers(rows["observation", "images", "image"]) == [*range(8)]


def test_rows_are_numbered_without_a_damaged_file_as_the_repair_loads_them(tmp_path):
    with_cameras(tmp_path, 10, 11, 12, 13)
    (tmp_path / "episode_1.hdf5").write_bytes((tmp_path / "episode_1.hdf5").read_bytes()[:999])
    with h5py.File(tmp_path / "episode_2.hdf5", "r+") as file:
        file["action"][3] = np.nan
    got = report(tmp_path)
    assert sorted(found(tmp_path))[:2] == [("error", "non_finite", [13]), ("error", "unreadable", None)]
    assert rlpipe.load(tmp_path, **got["repair"])[:]["episode"].bincount().tolist() == [10, 13]


@pytest.mark.heavy
def test_memory_does_not_grow_with_the_file_and_faults_between_its_blocks_are_found(tmp_path, monkeypatch):
    monkeypatch.setattr("rlpipe.analysis.audit.blocks._ROWS", 2**13)
    monkeypatch.setattr("rlpipe.formats.flat._BLOCK_BYTES", 2**20)
    peaks = []
    for episodes in (30, 120):
        data = random_walks(*[1000] * episodes, width=17)
        lost = np.arange(2999, 1000 * episodes - 1, 3000)
        data["timeouts"][lost] = False
        path = write(tmp_path / "data.hdf5", data)
        tracemalloc.start()
        assert found(path) == [("error", "unflagged_reset", lost.tolist())]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "rows", "episodes", "kinds"),
    [
        ("d4rl/halfcheetah_medium-v2.hdf5", 2000, 2, []),
        ("d4rl/halfcheetah_medium_replay-v1.hdf5", 2000, 2, []),
        ("d4rl/antmaze-umaze-v0.hdf5", 1402, 2, []),
        ("d4rl/door-human-v0.hdf5", 300, 2, ["flag_without_reset"]),
        (
            "d4rl/walker2d_medium_replay-v2_subset.hdf5",
            10394,
            40,
            ["cut_episode", "foreign_successor", "unflagged_reset"],
        ),
        ("minari/D4RL/door/human-v2", 6729, 25, []),
        ("rllib/cartpole/large.json", 4137, 21, ["reader_warning"]),
        ("lerobot/v1_video/pusht", 161, 1, []),
        ("lerobot/v3.0_rebot", 871, 1, []),
        ("pusht/pusht_cchi_v7_replay.zarr", 25650, 206, []),
        ("robomimic/lift_low_dim.hdf5", 117, 2, ["reader_warning"]),
        ("d3rlpy/cartpole_v1.1.0.h5", 99866, 1582, ["cut_episode"]),
    ],
)
def test_real_files_have_no_error_and_only_their_known_faults(real, name, rows, episodes, kinds):
    got = report(real(name), cameras=[] if "zarr" in name else None)
    assert (got["rows"], got["episodes"]) == (rows, episodes)
    assert sorted((each["severity"], each["kind"]) for each in got["findings"] if each["severity"] != "info") == [
        ("warning", kind) for kind in kinds
    ]


@pytest.mark.parametrize("name", ["walker2d_medium", "hopper_random-v1", "ant_medium-v2", "pen-human-v1"])
def test_a_lost_flag_in_a_real_file(real_files, name):
    data = {key: array for key, array in read(real_files / f"{name}.hdf5").items() if "/" not in key}
    row = int(np.flatnonzero(data["terminals"].astype(bool) | data["timeouts"].astype(bool))[0])
    data["terminals"][row] = data["timeouts"][row] = False
    data.pop("next_observations", None)
    assert ("unflagged_reset", [row]) in [(kind, rows) for _, kind, rows in found(data)]


@pytest.mark.parametrize(
    "words",
    [
        "audit x --time-limit",
        *(
            f"convert x y --to d4rl --{flag}"
            for flag in ("time-limit", "timeout-at", "cut-at", "exclude-episodes", "fps")
        ),
    ],
)
@pytest.mark.parametrize("value", ["9" * 19, "9" * 5000, "-1", "nan"], ids=len)
def test_a_number_out_of_range_is_refused_by_its_flags_name(monkeypatch, capsys, words, value):
    name, *words = words.split()
    monkeypatch.setattr("sys.argv", ["", *words, value])
    with pytest.raises(SystemExit, match="2"):
        importlib.import_module(f"rlpipe.cli.{name}").main()
    assert f"rlpipe {name}: error: argument {words[-1]}: must be" in capsys.readouterr().err


@pytest.mark.heavy
def test_the_command_fails_only_for_errors_and_never_changes_the_source(tmp_path):
    data = random_walks(100, 40, 100)
    warned = command("rlpipe.audit", write(path := tmp_path / "data.hdf5", data))
    assert (warned.returncode, warned.stderr) == (0, "")
    assert "0 errors, 1 warning, 0 notes." in warned.stdout

    data["timeouts"][99] = False
    before = write(path, data).read_bytes()
    failed = command("rlpipe.audit", path, "--json")
    assert (failed.returncode, json.loads(failed.stdout)["repair"]) == (1, {"cut_at": [99]})
    refused = command("rlpipe.audit", path, "--html", path)
    assert (refused.returncode, "not a web page" in refused.stderr, path.read_bytes()) == (2, True, before)

    absent = command("rlpipe.audit", tmp_path / "absent.hdf5", "--json")
    assert (absent.returncode, absent.stdout, absent.stderr.startswith("error: ")) == (1, "", True)


@pytest.mark.parametrize(
    "data", [random_walks(1), random_walks(2, 1), random_walks(9) | {"observations": np.full((9, 2), np.nan)}, None]
)
def test_almost_no_data_gets_a_report_and_a_page(tmp_path, data):
    (junk := tmp_path / "junk").write_text("hello")
    result = audit(junk if data is None else data)
    assert (verdict := as_text(result).split("\n\n")[-1].splitlines()[0]) in as_html(result)
    assert verdict.startswith("0 errors" if data and len(data["actions"]) < 9 else "1 error")


@pytest.mark.heavy
def test_the_page_in_a_browser(tmp_path):
    folder = with_cameras(tmp_path / "set", 30, 30, cameras=("top", HOSTILE))
    change_frames(folder, 1, slice(5, 7), None, HOSTILE)
    result = audit(folder)
    assert "\x1b" not in as_text(result)
    (tmp_path / "page.html").write_text(as_html(result), encoding="utf-8")

    with browse(tmp_path / "page.html") as page:
        assert page.locator("#facts tr").nth(1).inner_text().split() == ["Rows", "60"]
        assert page.locator("h2").all_text_contents() == ["Findings", f"Camera {HOSTILE}", "Camera top", "Keys"]
        assert page.locator(".faulty").all_inner_texts() == ["row 35, episode 1", "row 36, episode 1"]
        assert page.get_by_alt_text("Histogram of lengths").count() == 1
        assert page.get_by_alt_text("Traces around row 35").count() == 1
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * (2 + 7 + 16)
        red = """image => {
            const canvas = new OffscreenCanvas(32, 24).getContext('2d');
            canvas.drawImage(image, 0, 0);
            return [...canvas.getImageData(16, 20, 1, 1).data];
        }"""
        assert page.get_by_alt_text("The frame of row 0").last.evaluate(red) == pytest.approx([220, 30, 10, 255], abs=9)
