"""A run that is killed, runs out of disk or finds its files damaged still ends as an undisturbed one does."""

import errno
import gc
import os
import random
import shutil
import signal
import time
import zipfile
from collections import Counter

import numpy as np
import pytest
import torch
import yaml
from matplotlib.figure import Figure

import forked
import rlpipe
from helpers import ROOT, At, Crash, assert_identical, crash, learned, losses, summary, without_pictures
from rlpipe.cli.common import exit_on_mistake
from rlpipe.config.compose import compose
from rlpipe.runs.objective import build_objective
from rlpipe.training.checkpoints import Checkpoints, Damaged

STEPS, EVERY = 24, 3
RUN = f"""task=custom algo=td3_bc algo.hidden=[8] env.id=Pendulum-v1 device=cpu train.steps={STEPS} train.batch_size=8
log.every=1 checkpoint.every={EVERY} checkpoint.keep=2 eval.every=10 eval.episodes=1 eval.max_steps=5 eval.video=false
""".split()
RUN.append(f"data.path={ROOT / 'test/fixtures/run-format-1/data.hdf5'}")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed") / "run"
    with without_pictures():
        rlpipe.fit(*RUN, f"out={folder}")
    return folder


def wait_for(condition, process):
    while not condition() and process.is_alive():
        time.sleep(0.0002)


def next_arguments(folder):
    """The arguments that a user gives next."""
    return [f"resume={folder}"] if (folder / "config.yaml").exists() else [*RUN, f"out={folder}"]


def assert_same_end(folder, expected):
    assert_identical(learned(folder), learned(expected))
    assert [line["step"] for line in losses(folder)] == list(range(1, STEPS + 1))
    assert losses(folder) == losses(expected)
    assert summary(folder)["eval"] == summary(expected)["eval"]
    assert not list(folder.rglob("*.part"))


def assert_recovers(folder, expected, caplog):
    begun, saved = (folder / "config.yaml").exists(), Checkpoints(folder).steps()
    caplog.clear()
    rlpipe.fit(*next_arguments(folder))
    assert (f"Resuming from step {saved[-1]}\n" if saved else "from the beginning" * begun) in caplog.text
    assert "Skipping" not in caplog.text
    assert_same_end(folder, expected)
    assert_identical(*(rlpipe.load_policy(each, "best").state_dict() for each in (folder, expected)))


@pytest.mark.end_to_end
def test_a_run_survives_kills_while_it_starts_trains_and_finishes(tmp_path, undisturbed, caplog):
    checkpoints = Checkpoints(folder := tmp_path / "run")
    kills = {folder / "config.yaml": [], checkpoints.path(12): [6, 9], folder / "summary.json": [STEPS - EVERY, STEPS]}
    for path, saved in kills.items():
        result = forked.run("killed", "SIGKILL", path, "rlpipe.train", *next_arguments(folder))
        assert result.returncode == -signal.SIGKILL, result.stderr
        assert (path.exists(), len(list(folder.rglob("*.part"))), checkpoints.steps()) == (False, 1, saved)
    assert_recovers(folder, undisturbed, caplog)


def milestones(folder):
    """What exists once a run has been launched, has started, has trained and has finished."""
    return [folder.parent, folder / "config.yaml", Checkpoints(folder).path(STEPS), folder / "summary.json"]


@pytest.mark.slow
@pytest.mark.end_to_end
def test_a_run_survives_fifty_kills_at_random_moments(tmp_path, undisturbed, caplog):
    rng, times, kills = random.Random(0), [], Counter()

    def measure(process):
        for path in milestones(tmp_path / "measured"):
            wait_for(path.exists, process)
            times.append(time.monotonic())

    def kill(process):
        stage = rng.choice([0, 1, 1, 1, 2])
        wait_for(milestones(folder)[stage].exists, process)
        time.sleep(rng.random() * np.diff(times)[stage])
        process.kill()

    assert forked.run("rlpipe.train", *RUN, f"out={tmp_path / 'measured'}", meanwhile=measure).returncode == 0
    for number in range(200):
        folder = tmp_path / str(number)
        result = forked.run("rlpipe.train", *next_arguments(folder), meanwhile=kill)
        assert result.returncode in (0, -signal.SIGKILL), result.stderr
        kills[sum(path.exists() for path in milestones(folder))] += result.returncode != 0
        assert_recovers(folder, undisturbed, caplog)
        if kills.total() == 50:
            break
    assert (kills.total(), all(kills[passed] for passed in (1, 2, 3))) == (50, True), kills


@pytest.mark.end_to_end
@pytest.mark.parametrize(("room", "every"), [(5000, 0), (20_000, EVERY)], ids=["log", "checkpoint"])
def test_a_full_disk_is_a_short_message_and_costs_no_checkpoint(tmp_path, undisturbed, caplog, room, every):
    folder = tmp_path / "run"
    with pytest.raises(Crash):
        rlpipe.fit(*RUN, f"out={folder}", hooks=[At(EVERY + 1, crash)])
    options = ("checkpoint.keep=1", f"checkpoint.every={every}")
    result = forked.run("rlpipe.train", f"resume={folder}", *options, largest_file=room)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert result.stderr.splitlines()[-1] == (
        f"error: the disk of {folder} is full (File too large). "
        f"Its checkpoints are kept: make room, and continue with resume={folder}"
    )
    assert Checkpoints(folder).steps() == [EVERY]
    assert_recovers(folder, undisturbed, caplog)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "best.pt", "step-000000006.pt", "summary.json"])
def test_the_disk_may_fill_at_any_file(tmp_path, undisturbed, caplog, monkeypatch, name):
    def sync(descriptor):
        if any(os.path.samestat(os.fstat(descriptor), path.stat()) for path in tmp_path.rglob(f".{name}.part")):
            raise OSError(errno.ENOSPC, "full")

    with monkeypatch.context() as patch, pytest.raises(rlpipe.RlpipeError, match=r"is full \(No space left"):
        patch.setattr(os, "fsync", sync)
        rlpipe.fit(*next_arguments(tmp_path / "run"))
    assert_recovers(tmp_path / "run", undisturbed, caplog)


@pytest.mark.heavy
@pytest.mark.parametrize("first", ["seed=0", "seeds=[0,1]"])
def test_a_run_under_way_keeps_out_every_other(tmp_path, first):
    new = (*RUN, "train.steps=3", f"out={tmp_path}")
    others = {
        (f"resume={tmp_path}",): "in use by another run",
        new: "holds a run",
        (*new, "seeds=[1,2]"): "holds a run",
    }

    def start_others(_):
        while others:
            arguments, message = others.popitem()
            with pytest.raises(rlpipe.RlpipeError, match=message):
                rlpipe.fit(*arguments)

    rlpipe.fit(*new, first, hooks=[At(2, start_others)])
    assert not others


@pytest.mark.heavy
@pytest.mark.parametrize(("late", "quick"), [("seed=0", "seed=1"), ("seed=0", "seeds=[1]"), ("seeds=[0]", "seed=1")])
def test_a_folder_taken_while_a_run_prepares_is_not_shared(tmp_path, late, quick):
    new = (*RUN, "train.steps=1", "eval.episodes=0", f"out={tmp_path}")

    def objective(profile):
        rlpipe.fit(*new, quick)
        return build_objective(compose(RUN).algo, profile)

    with pytest.raises(rlpipe.RlpipeError, match="already holds a run"):
        rlpipe.fit(*new, late, objective=objective)
    assert [yaml.safe_load(path.read_text())["seed"] for path in tmp_path.rglob("config.yaml")] == [1]


def test_running_out_of_memory_is_a_short_message_and_other_faults_keep_their_traceback():
    with pytest.raises(SystemExit, match="error: out of memory"), exit_on_mistake():
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError), exit_on_mistake():
        torch.empty(-1)


@pytest.mark.heavy
@pytest.mark.pictures
def test_the_figures_of_a_long_run_do_not_pile_up(train):
    def figures(*_):
        counts.append(sum(type(each) is Figure for each in gc.get_objects()))

    counts = []
    gc.collect()
    gc.disable()
    try:
        figures()
        options = ("train.steps=1001", "eval.every=0", "checkpoint.every=0", "data.holdout=0", "algo.hidden=[]")
        train("algo=bc", *options, hooks=[At(1001, figures)])
        figures()
    finally:
        gc.enable()
    assert [count - counts[0] for count in counts] == [0, 0, 1]  # it ends without a collection


def flipped(data, place, bit=0):
    return data[:place] + bytes([data[place] ^ 1 << bit]) + data[place + 1 :]


DAMAGE = {
    "cut": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "zeroed": lambda data: data[:2000] + bytes(2000) + data[4000:],
    "flipped": lambda data: flipped(data, 300),
}


@pytest.fixture
def finished(undisturbed, tmp_path):
    return shutil.copytree(undisturbed, tmp_path / "run")


@pytest.mark.heavy
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damaged_files_are_named_and_made_again(finished, undisturbed, caplog, damage):
    checkpoints = Checkpoints(finished)
    for path in (checkpoints.path(STEPS), checkpoints.best):
        path.write_bytes(damage(path.read_bytes()))
    with (finished / "metrics.jsonl").open("ab") as file:
        file.write(b'12\n{"step": "one"}\n\0\0\xff\n{"step": 61, "los')
    with pytest.raises(rlpipe.RlpipeError, match=r"best\.pt: .*damaged"):
        rlpipe.load_policy(finished, "best")
    rlpipe.fit(f"resume={finished}")
    for message in (
        f"Skipping {checkpoints.path(STEPS)}",
        f"Resuming from step {STEPS - EVERY}",
        f"Replacing {checkpoints.best}",
    ):
        assert message in caplog.text
    assert_same_end(finished, undisturbed)
    assert_identical(*(rlpipe.load_policy(finished, which).state_dict() for which in ("best", "last")))


def test_one_flipped_bit_in_a_weight_is_noticed(finished, undisturbed, caplog):
    whole = (path := Checkpoints(finished).path(STEPS)).read_bytes()
    weight = max(learned(finished)["objective"].values(), key=lambda each: each.numel())
    path.write_bytes(flipped(whole, whole.index(weight.numpy().tobytes())))
    rlpipe.fit(f"resume={finished}")
    assert f"Skipping {path}" in caplog.text
    assert_same_end(finished, undisturbed)


def test_a_finished_run_replaces_a_damaged_best_policy(finished):
    Checkpoints(finished).best.write_bytes(b"")
    rlpipe.fit(f"resume={finished}")
    assert_identical(*(rlpipe.load_policy(finished, which).state_dict() for which in ("best", "last")))


def test_a_damaged_checkpoint_never_counts_among_those_kept(finished):
    checkpoints = Checkpoints(finished)
    checkpoints.path(STEPS + 1).write_bytes(b"")
    rlpipe.fit(f"resume={finished}", f"train.steps={STEPS + 2}")
    assert checkpoints.steps() == [STEPS, STEPS + 2]


def test_with_no_whole_checkpoint_nothing_is_overwritten(finished):
    for step in (checkpoints := Checkpoints(finished)).steps():
        shutil.copy(checkpoints.best, checkpoints.path(step))
    with pytest.raises(rlpipe.RlpipeError, match=r"every checkpoint .* is damaged"):
        rlpipe.fit(f"resume={finished}")
    assert losses(finished)[-1]["step"] == summary(finished)["steps"] == STEPS


def test_no_flipped_bit_in_the_index_of_a_checkpoint_changes_its_weights(finished):
    """Checksums cover the rest."""
    checkpoints = Checkpoints(finished)
    whole, expected = checkpoints.best.read_bytes(), checkpoints.load("best")["policy"]["weights"]
    with zipfile.ZipFile(checkpoints.best) as archive:
        name = next(name for name in archive.namelist() if name.endswith("data/0")).encode()
    refused = 0
    for place in range(whole.rindex(name) - 46, whole.rindex(name)):
        for bit in range(8):
            checkpoints.best.write_bytes(flipped(whole, place, bit))
            try:
                assert_identical(checkpoints.load("best")["policy"]["weights"], expected)
            except Damaged:
                refused += 1
    assert refused >= 3 * 32  # the signature, the checksum and the offset, at least
