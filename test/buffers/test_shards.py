import gc
import shutil
import weakref

import numpy as np
import pytest
import torch

import rlpipe
from helpers import At, Crash, arrays, assert_identical, crash, fit, learned, write
from recordings import write_aloha, write_comde, write_lerobot
from rlpipe.buffers import shards
from rlpipe.runs.evaluate import evaluate_run
from rlpipe.runs.profile import profile_of, profile_of_tables


class Files(rlpipe.Hook):
    """Notes the files that each batch comes from."""

    def __init__(self):
        self.batches = []

    def before_forward(self, stage, batch):
        self.batches.append(frozenset((batch["observation"].flatten() // 100).int().tolist()))
        return batch


def run(folder, out, *overrides, hooks=()):
    options = ("algo=bc", "data.window=3", "data.window_steps=2", "train.batch_size=128", "data.holdout=0.2")
    result = fit(f"data.path={folder}", f"out={out}", *options, *overrides, hooks=[seen := Files(), *hooks])
    return result, seen.batches[: result["steps"]]


@pytest.mark.heavy
def test_every_file_is_in_one_shard_and_the_held_out_ones_in_none(tmp_path):
    result, batches = run(write_comde(tmp_path / "data", 12), tmp_path / "run")
    shards = batches[:8:2]
    assert batches == [shard for shard in shards * 3 for _ in range(2)][:20]
    assert (sorted(map(len, shards)), len(frozenset().union(*shards))) == ([2, 2, 3, 3], 10)
    assert (result["validation"]["episodes"], result["dataset"]["rows"], result["dataset"]["windows"]) == (2, 60, 4)
    assert run(tmp_path / "data", tmp_path / "other", "seed=1")[1] == batches
    again = evaluate_run({"run": str(tmp_path / "run")})
    assert again["validation"]["action_error"] == pytest.approx(result["validation"]["action_error"])


def test_one_shard_is_in_memory_beside_the_held_out_files(tmp_path, monkeypatch):
    alive, most, build = weakref.WeakSet(), [], shards.build_table

    def counted(*arguments, **options):
        alive.add(table := build(*arguments, **options))
        most.append(len(alive))
        return table

    monkeypatch.setattr(shards, "build_table", counted)
    gc.disable()  # a table that waits for the collector is in memory too
    try:
        run(write_comde(tmp_path / "data", 12), tmp_path / "run")
    finally:
        gc.enable()
    assert (len(most), max(most)) == (1 + 4 + 10, 2)


@pytest.mark.heavy
def test_resuming_keeps_the_place_and_refuses_other_files(tmp_path):
    folder = write_comde(tmp_path / "data", 12)
    run(folder, tmp_path / "whole")
    with pytest.raises(Crash):
        run(folder, tmp_path / "broken", "checkpoint.every=5", hooks=[At(7, crash)])
    rlpipe.fit(f"resume={tmp_path / 'broken'}")
    assert_identical(learned(tmp_path / "broken"), learned(tmp_path / "whole"))
    write_comde(folder, 1, first=3, actions=np.zeros((5, 2)))
    with pytest.raises(rlpipe.DataError, match="differs from the data"):
        rlpipe.fit(f"resume={tmp_path / 'broken'}")


def test_an_empty_shard_is_skipped_with_a_warning(tmp_path, caplog):
    write_comde(write_comde(tmp_path / "data", 3), 1, first=1, actions=np.zeros((0, 2)))
    _, batches = run(tmp_path / "data", tmp_path / "run", "data.window=1", "data.holdout=0")
    assert set(batches) == {frozenset({0}), frozenset({2})}
    assert "of 3, which has no row" in caplog.text


@pytest.mark.parametrize("shard_files", ["3", "null"])
def test_copies_of_held_out_episodes_are_not_trained_on(tmp_path, shard_files):
    folder = write_comde(tmp_path / "data", 5)
    shutil.copytree(folder / "0", folder / "1")
    _, batches = run(folder, tmp_path / "run", f"data.window={shard_files}", "data.holdout=0.1")
    assert len(frozenset().union(*batches)) == 4


def test_a_run_too_short_for_all_shards_says_so_and_the_default_fits(tmp_path, caplog):
    folder = write_comde(tmp_path / "data", 12)
    _, batches = run(folder, tmp_path / "fitted", "data.window_steps=null")
    assert (len(set(batches)), "The run ends after" in caplog.text) == (4, False)
    run(folder, tmp_path / "short", "data.window_steps=10")
    assert "The run ends after 2 of its 4 shards" in caplog.text


def test_the_statistics_are_those_of_all_rows():
    rng = np.random.default_rng(0)
    parts = [
        arrays(rng.normal(mean, 2, rows)) | {"infos/x": rng.normal(size=(rows, 2))}
        for mean, rows in ((0, 5), (9, 30), (-4, 11))
    ]
    merged = vars(profile_of_tables((rlpipe.load(part).storage for part in parts), None))
    whole = vars(profile_of(rlpipe.load(parts).storage))
    del whole["info_ranges"]["info", "source"]
    for name in ("return_span", "info_ranges", *(name for name in whole if isinstance(whole[name], torch.Tensor))):
        torch.testing.assert_close(merged[name], whole[name])


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["aloha", "lerobot", "list"])
def test_other_sources_of_many_files_are_sharded(tmp_path, kind):
    if kind == "list":
        source = str([str(write(tmp_path / f"{n}.hdf5", arrays([n, n + 0.5], terminals=[1]))) for n in range(5)])
    else:
        source = (
            write_aloha(tmp_path / "data", (2,) * 5)
            if kind == "aloha"
            else write_lerobot(tmp_path / "data", "v3.0", (2,) * 5)
        )
    algo = "iql" if kind == "list" else "act_small"
    result = fit(
        f"data.path={source}",
        f"algo={algo}",
        "data.window=2",
        "train.steps=2",
        "train.batch_size=2",
        f"out={tmp_path / 'run'}",
    )
    assert (result["dataset"]["rows"], result["dataset"]["windows"], result["validation"]["episodes"]) == (10, 2, 1)
