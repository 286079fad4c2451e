"""Sweeps, and the table that `make reproduce` makes with them."""

import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from helpers import ROOT, SMALL, assert_identical, command, learned, metrics, point_data, summary, write
from rlpipe.analysis.report.published import published
from rlpipe.runs.sweeps import _name
from rlpipe.training.checkpoints import Checkpoints

RUN = ("-m", *SMALL, "algo.hidden=[4]", "eval.episodes=0", "data.holdout=0", "checkpoint.every=10")


def runs(folder):
    return sorted(path.parent for path in folder.rglob("config.yaml"))


@pytest.mark.end_to_end
def test_a_repeated_sweep_skips_finished_runs_and_resumes_broken_ones(tmp_path):
    write(tmp_path / "a b.hdf5", point_data())
    sweep = ("rlpipe.train", *RUN, "algo=bc", "data.path=absent.hdf5,a b.hdf5", "algo.lr=0.1,0.01", "out=all")
    first = command(*sweep, cwd=tmp_path)
    assert (first.returncode, first.stderr.count("Failed: job"), "Traceback" in first.stderr) == (1, 2, False)
    whole, broken = runs(tmp_path)
    assert (broken.parts[-5:-2], broken.name) == (("all", "custom", "bc"), "seed-0")
    expected, written = learned(broken), (whole / "summary.json").stat().st_mtime_ns
    (broken / "summary.json").unlink()
    Checkpoints(broken).path(20).unlink()

    second = command(*sweep[:-3], "algo.lr=0.01,0.1", "data.path=a b.hdf5", "out=all", "log.every=5", cwd=tmp_path)
    assert second.returncode == 0, second.stderr
    assert (second.stderr.count("Skipping"), second.stderr.count("Resuming from step 10")) == (1, 1)
    assert (runs(tmp_path), (whole / "summary.json").stat().st_mtime_ns) == ([whole, broken], written)
    assert_identical(learned(broken), expected)
    assert [line["step"] for line in metrics(broken)] == [15, 20]
    assert [path.name for path in sorted(tmp_path.iterdir())] == ["a b.hdf5", "all"]


@pytest.mark.end_to_end
def test_a_sweep_finds_its_runs_from_another_directory_and_notices_changed_data(tmp_path):
    write(tmp_path / "p.hdf5", point_data())
    (elsewhere := tmp_path / "elsewhere").mkdir()
    sweep = ("rlpipe.train", *RUN, "algo=bc", f"out={tmp_path / 'all'}")
    assert command(*sweep, "data.path=p.hdf5", cwd=tmp_path).returncode == 0
    assert "Skipping" in command(*sweep, "data.path=../p.hdf5", cwd=elsewhere).stderr
    write(tmp_path / "p.hdf5", point_data() | {"rewards": -point_data()["rewards"]})
    changed = command(*sweep, "data.path=../p.hdf5", cwd=elsewhere)
    assert (changed.returncode, "the data has changed since" in changed.stderr, len(runs(tmp_path))) == (1, True, 1)


@pytest.mark.end_to_end
def test_an_out_that_differs_by_job_is_taken_as_it_is_and_never_mistaken_for_another_run(tmp_path):
    sweep = ("rlpipe.train", *RUN, "algo=bc", f"data.path={write(tmp_path / 'p.hdf5', point_data())}", "out=s${seed}")
    assert command(*sweep, "seed=4", cwd=tmp_path).returncode == 0
    assert summary(tmp_path / "s4")["seed"] == 4
    assert "algo.lr cannot change here" in command(*sweep, "seed=4", "algo.lr=1", cwd=tmp_path).stderr


@pytest.mark.slow
@pytest.mark.end_to_end
def test_a_setting_that_changes_no_score_names_a_folder_only_where_it_was_swept(tmp_path):
    write(tmp_path / "p.hdf5", point_data())
    sweep = ("rlpipe.train", "-m", "task=custom", "algo=bc", "data.path=p.hdf5", "train.steps=1", "data.holdout=0")
    assert command(*sweep, "log.every=1,2", cwd=tmp_path).returncode == 0
    assert "Skipping" in command(*sweep, "log.every=2", cwd=tmp_path).stderr
    names = [f"data.holdout=0,data.path=p.hdf5,log.every={every},train.steps=1" for every in (1, 2)]
    assert [run.parent.name for run in runs(tmp_path)] == names


VALUES = st.text("aA/.,=é 1", max_size=3) | st.integers(0, 2) | st.lists(st.integers(0, 2), max_size=2)
OVERRIDES = st.dictionaries(st.sampled_from(["algo.lr", "data.path", "init"]), VALUES)


@given(OVERRIDES, OVERRIDES)
def test_other_settings_get_another_folder(first, second):
    spelled = [{key: str(value) for key, value in each.items()} for each in (first, second)]
    assert (_name(first).lower() == _name(second).lower()) == (spelled[0] == spelled[1])
    assert Path(_name(first)).name == _name(first) == _name(dict(reversed(first.items())) | {"seed": 3})


def make(*arguments):
    arguments = ("make", "--old-file=setup", "--no-print-directory", f"BIN={Path(sys.executable).parent}", *arguments)
    variables = os.environ | {"MAKEFLAGS": ""}  # `make test ARGS=...` would hand its own down
    return subprocess.run(arguments, cwd=ROOT, env=variables, capture_output=True, text=True)


def test_reproduce_covers_the_published_table():
    tasks, algos, seeds = (part.split() for part in make("--dry-run", "reproduce").stdout.split("'")[3::2])
    assert (len(set(tasks)), len(set(algos)), len(seeds)) == (9, 8, 4)
    assert all(published(task, algo) for task in tasks for algo in algos)


@pytest.mark.d4rl
@pytest.mark.end_to_end
@pytest.mark.slow
def test_reproduce_in_miniature(real_files, tmp_path, monkeypatch):
    monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path))
    for robot in ("halfcheetah", "walker2d"):
        shutil.copy(real_files / f"{robot}_medium-v2.hdf5", tmp_path)
    small = "train.steps=2 train.batch_size=4 eval.episodes=1 eval.max_steps=3 eval.video=false"
    table = ("TASKS=halfcheetah-medium-v2 walker2d-medium-v2", "ALGOS=bc dt", "SEEDS=0 1")
    result = make("reproduce", *table, f"OUT={tmp_path / 'out'}", f"ARGS={small}")
    assert result.returncode == 0, result.stderr
    rows = list(csv.DictReader((tmp_path / "out/report.csv").read_text().splitlines()))
    assert [(row["algorithm"], row["seeds"], row["published_mean"], row["target_return"]) for row in rows] == [
        ("bc", "2", "42.4", ""),
        ("dt", "2", "42.2", "12000.0"),
        ("bc", "2", "63.23", ""),
        ("dt", "2", "67.63", "5000.0"),
        ("bc", "", "", ""),
        ("dt", "", "", ""),
    ]
    assert {row["official"] for row in rows} == {"False"}  # these are cuts of the official files
    assert "mujoco 3." in rows[0]["simulator"]
    assert "data.qlearning_dataset=true" in rows[0]["changed_settings"]
    assert {path.suffix for path in tmp_path.glob("out/report.*")} == {".csv", ".html", ".md", ".tex"}


@pytest.mark.end_to_end
def test_a_repeated_sweep_leaves_its_runs_the_defaults_that_they_started_with(real_files, tmp_path):
    data = f"data.path={real_files / 'hopper_medium.hdf5'}"
    sweep = ("rlpipe.train", *RUN, "task=hopper-medium-v2", "algo=iql", data, f"out={tmp_path}")
    sweep = tuple(each for each in sweep if not each.startswith(("task=custom", "env.id=")))
    assert command(*sweep).returncode == 0
    (run,) = runs(tmp_path)
    earlier = yaml.safe_load((run / "config.yaml").read_text())
    earlier["env"]["id"], earlier["algo"]["tau"] = "Hopper-v4", 0.25
    (run / "config.yaml").write_text(yaml.safe_dump(earlier))
    (run / "summary.json").unlink()
    again = command(*sweep)
    assert again.returncode == 0, again.stderr
    assert (runs(tmp_path), summary(run)["env"]) == ([run], "Hopper-v4")
