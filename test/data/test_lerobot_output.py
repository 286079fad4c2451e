"""What survives conversion, and what LeRobot's own reader makes of it."""

import json
import os
import subprocess

import numpy as np
import pyarrow.parquet as pq
import pytest

import rlpipe
from helpers import ROOT, column
from lerobot_edits import edit_info, edit_rows
from recordings import write_lerobot
from rlpipe.data import conversion
from rlpipe.data.sources import LoadOptions
from rlpipe.formats.lerobot.statistics import Statistics

NAMES = {"observation/state": ["pan", "höhe", "observation.state.grip"], "action": ["x", "y"]}
TASKS = ["Öffne die Tür"] * 5 + ["Close it"] * 3 + ["Öffne die Tür"] * 4


def convert(source, target, kind, **options):
    conversion.convert(source, target, kind, LoadOptions(**options))
    return target


def robot(root, **more):
    features = {"observation.state": ["pan", "höhe"], "action": {"motors": ["x", "y"]}}
    edit_info(write_lerobot(root, "v2.1", fps=15), {name: {"dtype": "", "names": features[name]} for name in features})
    return edit_rows(
        root,
        lambda _, rows: (
            {"observation.state.grip": rows + 7, "remark": [f"r{row:.0f}" for row in rows]}
            | {name: rows + offset for name, offset in more.items()}
        ),
    )


def instructions(buffer):
    return [buffer.metadata["tasks"][index] for index in column(buffer[:], "info", "task_index")]


@pytest.mark.parametrize("kind", conversion.TARGETS)
def test_names_rate_and_instructions_survive_there_and_back(tmp_path, kind):
    there = convert(robot(tmp_path / "set"), tmp_path / "there", kind, cameras=[])
    for buffer in map(rlpipe.load, (there, convert(there, tmp_path / "back", "lerobot"))):
        assert (buffer.metadata["names"], buffer.metadata["fps"], instructions(buffer)) == (NAMES, 15, TASKS)
    assert rlpipe.load(there).metadata["remark"][11] in ("r11", b"r11")


def test_names_follow_the_columns_that_were_chosen_and_joined(tmp_path):
    source = robot(tmp_path / "set", **{"observation.environment_state": 9})
    flat = rlpipe.load(convert(source, tmp_path / "flat", "d4rl", cameras=[]))
    assert flat.metadata["names"]["observation/state"] == [*NAMES["observation/state"], "environment_state"]
    columns = {"observation": "action", "action": "observation.state"}
    swapped = rlpipe.load(convert(source, tmp_path / "swapped", "lerobot", cameras=[], columns=columns))
    assert swapped.metadata["names"] == {"observation/state": ["x", "y"], "action": ["pan", "höhe"]}
    assert swapped[3]["observation", "state"].tolist() == [-3, -3]  # the unused `state.grip` is no part of it


def test_quantiles_of_the_set_and_of_each_episode(tmp_path):
    root = convert(robot(tmp_path / "set"), tmp_path / "out", "lerobot")
    stats = json.loads((root / "meta/stats.json").read_text())
    assert stats["action"]["q01"] + stats["action"]["q99"] == pytest.approx([-10.89, -10.89, -0.11, -0.11])
    second = pq.read_table(root / "meta/episodes/chunk-000/file-000.parquet").to_pylist()[1]
    kinds = ("min", "max", "mean", "std", "count", "q01", "q99")
    expected = [5, 7, 6, (2 / 3) ** 0.5, 3, 5.02, 6.98]
    assert [second[f"stats/observation.state/{kind}"][0] for kind in kinds] == pytest.approx(expected)
    assert np.shape(second["stats/observation.images.image/q99"]) == (3, 1, 1)


def test_statistics_of_more_values_than_are_kept(monkeypatch):
    monkeypatch.setattr("rlpipe.formats.lerobot.statistics._MOST_VALUES", 4000)
    values, statistics = 1e9 + np.arange(50_000.0)[:, None], Statistics()
    for part in np.array_split(values, 37):
        statistics.add(part)
    found = statistics.summary(len(values))
    assert sum(map(len, statistics.sample)) <= 4000
    assert found["std"] == pytest.approx(values.std(0))
    assert found["q01"] + found["q50"] + found["q99"] == pytest.approx(1e9 + np.array([500, 25_000, 49_500]), abs=1000)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["made", "lerobot/v2.1_g1", "lerobot/v3.0_rebot", "robomimic/lift_low_dim.hdf5"])
def test_lerobot_reads_the_output(real, tmp_path, name):
    if not (python := os.environ.get("RLPIPE_TEST_LEROBOT")):
        pytest.skip("RLPIPE_TEST_LEROBOT names no Python that has LeRobot")
    source = robot(tmp_path / "set") if name == "made" else real(name)
    command = [python, ROOT / "scripts/check_lerobot_output.py", convert(source, tmp_path / "out", "lerobot")]
    environment = os.environ | {"HF_HOME": str(tmp_path / "hf"), "PYTHONPATH": ""}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert result.returncode == 0, result.stderr
    read, buffer = json.loads(result.stdout.splitlines()[-1]), rlpipe.load(source, image_size=48)
    rows, metadata = buffer[:], buffer.metadata
    assert (read["action"], read["episode_index"]) == (rows["action"].tolist(), column(rows, "episode"))
    assert (read["fps"], read["names"]["action"]) == (metadata.get("fps", 30), metadata.get("names", {}).get("action"))
    if "tasks" in metadata:
        assert (read["task"], read["observation.state"]) == (
            instructions(buffer),
            rows["observation", "state"].tolist(),
        )
    for camera, frames in rows["observation"].get("images", {}).items():
        np.testing.assert_allclose(
            read["colours"][f"observation.images.{camera}"], (frames / 255).mean((2, 3)), atol=0.02
        )


@pytest.mark.parametrize("kind", conversion.TARGETS)
def test_the_tasks_of_a_globs_sets_stay_apart(tmp_path, caplog, kind):
    robot(tmp_path / "sets/a"), edit_info(robot(tmp_path / "sets/b"), {"action": {"dtype": "", "names": ["y", "x"]}})
    (tmp_path / "sets/b/meta/tasks.jsonl").write_text(
        '{"task_index": 0, "task": "Close it"}\n{"task_index": 1, "task": "Wipe"}'
    )
    buffer = rlpipe.load(convert(f"{tmp_path}/sets/*", tmp_path / "out", kind, cameras=[]))
    assert instructions(buffer) == TASKS + ["Close it"] * 5 + ["Wipe"] * 3 + ["Close it"] * 4
    assert buffer.metadata["names"] == NAMES
    assert caplog.text.count("names the values of 'action' in another order") == 1


def test_a_cameras_axes_are_named_even_if_the_source_left_them_unnamed(tmp_path):
    camera = {"observation.images.image": {"dtype": "uint8", "shape": [24, 32, 3]}}
    root = convert(edit_info(write_lerobot(tmp_path / "set", "v2.1", [2]), camera), tmp_path / "out", "lerobot")
    written = json.loads((root / "meta/info.json").read_text())["features"]["observation.images.image"]
    assert (written["shape"], written["names"]) == ([24, 32, 3], ["height", "width", "channels"])
