"""Joining sources that differ, and giving each its share of every batch."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from torchrl.data import SamplerWithoutReplacement
from torchrl.envs import RewardScaling

import rlpipe
from helpers import fit
from recordings import frame, numbers, write_aloha, write_lerobot
from rlpipe import Recording
from rlpipe.buffers.mixture import Mixture
from rlpipe.data.sources import LoadOptions, Sources
from rlpipe.schema import SOURCE, TASK_INDEX, Share, camera_key, mask_key, next_key

TOP, WRIST = camera_key("top"), camera_key("wrist")


def made(number, lengths=(4, 4), cameras=(), tasks=None, index=None, **metadata):
    """Row i has the state 100 number + i, and frame i + 1."""
    rows = np.arange(sum(lengths))
    frames = {f"images/{name}": np.stack([frame(row + 1) for row in rows]) for name in cameras}
    return Recording(
        source=f"set {number}",
        observations={"state": 100.0 * number + rows[:, None], **frames},
        actions=np.sin(rows + number)[:, None],
        rewards=np.ones(len(rows)),
        episode_lengths=lengths,
        infos={} if index is None else {"task_index": np.repeat(index, lengths)},
        metadata=metadata | ({} if tasks is None else {"tasks": tasks}),
    )


def write(folder, number, episodes):
    rows = np.arange(5 * episodes)
    arrays = {"observations": 100.0 * number + rows[:, None], "actions": np.sin(rows + number)[:, None]}
    np.savez(path := folder / f"set{number}.npz", **arrays, rewards=rows, terminals=rows % 5 == 4, timeouts=0 * rows)
    return str(path)


def counts(batch, sources=2):
    return torch.bincount(batch[SOURCE].flatten(), minlength=sources).tolist()


@pytest.mark.parametrize(
    "options",
    [{}, {"windows": {"action": [0, 1]}}, {"transform": RewardScaling(0, 2, in_keys=[("next", "reward")])}],
)
def test_each_source_has_its_share_of_every_batch(options):
    buffer = rlpipe.load([made(0, (4,)), made(1, (40, 40)), made(2)], 16, weights=[3, 1, 0], **options)
    batches = [each.sample() for each in (buffer, pickle.loads(pickle.dumps(buffer))) for _ in range(20)]
    assert {tuple(counts(batch, 3)) for batch in batches} == {(12, 4, 0)}
    drawn = torch.cat(batches)
    assert drawn["next", "known"].all()
    assert set(drawn["index"][drawn[SOURCE] == 0].tolist()) == {0, 1, 2}
    assert (drawn["observation", "state"] == buffer[drawn["index"]]["observation", "state"]).all()


def test_shares_that_do_not_divide_a_batch_are_exact_in_the_mean():
    rng = np.random.default_rng(0)
    for _ in range(20):
        weights, size = rng.random(4) * (rng.random(4) < 0.8) + [0, 1e-3, 0, 0], int(rng.integers(1, 40))
        mixture = Mixture.of([Share("", weight, 10 * (n + 1)) for n, weight in enumerate(weights)], torch.arange(40))
        sources = np.array([mixture.positions(size, rng) // 10 for _ in range(200)])
        found, wanted = (sources[..., None] == np.arange(4)).sum(1), size * weights / weights.sum()
        assert (abs(found - wanted) < 1).all()
        np.testing.assert_allclose(found.mean(0), wanted, atol=0.15)
        # The ranks of torchrun take every n-th place, so no place may favour a source.
        np.testing.assert_allclose((sources[:, 0, None] == np.arange(4)).mean(0), wanted / size, atol=0.15)


def test_a_glob_has_one_weight_and_repairs_move_the_bounds(tmp_path):
    paths = [write(tmp_path, number, 2) for number in (1, 2, 30)]
    buffer = rlpipe.load([f"{tmp_path}/set?.npz", paths[2]], 8, weights=np.array([0.25, 0.75]), exclude_episodes=[0])
    assert {counts(buffer.sample(), 3)[2] for _ in range(20)} == {6}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1]}, "has 1 for 2"),
        *(
            ({"weights": bad}, "list of numbers")
            for bad in ([0, 0], [-1, 2], [1, np.nan], [np.inf, 1], "12", 3, {0: 1})
        ),
        ({"weights": [1, 1], "sampler": SamplerWithoutReplacement()}, "only one of them"),
        ({"weights": [1, 1], "exclude_episodes": [2, 3]}, "set 1 has a weight, but no row to draw"),
    ],
)
def test_weights_that_cannot_apply_are_refused(options, message):
    with pytest.raises(rlpipe.DataError, match=message):
        rlpipe.load([made(0), made(1)], **options)


class Seen(rlpipe.Hook):
    def __init__(self):
        self.states = []

    def before_forward(self, stage, batch):
        self.states.append(batch["observation"].flatten().long().tolist())
        return batch


@pytest.mark.heavy
def test_training_keeps_the_shares_with_a_holdout_and_after_a_resume(tmp_path):
    paths, seen, again = [write(tmp_path, 0, 2), write(tmp_path, 1, 1), write(tmp_path, 2, 10)], Seen(), Seen()
    options = ("algo=bc", f"data.path={paths}", "data.weights=[2,1,1]", "data.holdout=0.5", "train.batch_size=8")
    summary = fit(*options, "train.steps=40", "checkpoint.every=20", f"out={tmp_path / 'run'}", hooks=[seen])
    states = np.array(seen.states)
    assert {tuple(np.bincount(batch // 100)) for batch in states} == {(4, 2, 2)}
    assert np.bincount(np.unique(states // 5) // 20).tolist() == [1, 1, 5]  # episodes that are trained on
    assert summary["validation"]["episodes"] == 6
    (tmp_path / "run/checkpoints/step-000000040.pt").unlink()
    rlpipe.fit(f"resume={tmp_path / 'run'}", hooks=[again])
    assert again.states == seen.states[20:]

    loaded = Seen()
    buffer = rlpipe.load(paths, weights=[2, 1, 1])
    fit("algo=bc", *options[3:], "train.steps=3", f"out={tmp_path / 'loaded'}", data=buffer, hooks=[loaded])
    assert loaded.states == seen.states[:3]


@pytest.mark.heavy
def test_validation_weighs_the_sources_as_training_does(tmp_path):
    paths, run = [write(tmp_path, 0, 2), write(tmp_path, 1, 10), write(tmp_path, 90, 4)], tmp_path / "run"
    options = ("algo=bc", f"data.path={paths}", "data.weights=[3,1,0]", "data.holdout=0.5", "train.batch_size=4")
    found = fit(*options, "train.steps=1", f"out={run}", hooks=[seen := Seen()])["validation"]
    policy, rows = rlpipe.load_policy(run, "last"), rlpipe.load(paths, all_rows=True)[:]
    held = [[int(each) for each in np.random.RandomState(0).permutation(count)[: count // 2]] for count in (2, 10)]
    predicted = policy(rows.select("observation"))["action"].detach()
    errors = (predicted - rows["action"]).abs(), (policy.to_unit(predicted) - policy.to_unit(rows["action"])) ** 2
    assert found["episodes"] == 6
    for name, each in zip(("action_error", "loss"), errors, strict=True):
        expected = 0.75 * each.reshape(-1, 5)[:2][held[0]].mean() + 0.25 * each.reshape(-1, 5)[2:][held[1]].mean()
        assert found[name] == pytest.approx(float(expected), rel=1e-3)
    assert max(seen.states[0]) < 200
    assert float(policy.module.mean) < 200  # the source with no weight stays out of the statistics


@pytest.mark.parametrize(
    ("option", "message"),
    [("data.window=1", "cannot be used with data.window"), ("replay.prioritized=true", "would both choose rows")],
)
def test_training_refuses_weights_beside_another_way_to_draw(tmp_path, option, message):
    paths = [write(tmp_path, number, 2) for number in (0, 1)]
    with pytest.raises(rlpipe.RlpipeError, match=message):
        fit("algo=sac", f"data.path={paths}", "data.weights=[1,1]", option, f"out={tmp_path / 'run'}")


@pytest.mark.parametrize("frames", ["cache", "video", "compact"])
def test_a_camera_that_a_source_lacks_is_black_and_masked(tmp_path, caplog, frames):
    sources = [
        write_aloha(tmp_path / name, (3,), cameras=own) for name, own in (("a", ["top"]), ("b", ["wrist", "top"]))
    ]
    rows = rlpipe.load(sources, frames=frames)[:]
    assert "no camera 'wrist' in" in caplog.text
    assert rows[mask_key(WRIST)].tolist() == rows[mask_key(next_key(WRIST))].tolist() == [False] * 3 + [True] * 3
    assert mask_key(TOP) not in rows.keys(True, True)
    assert not rows[WRIST][:3].any()
    assert (numbers(rows[WRIST][3:]), numbers(rows[TOP])) == ([0, 1, 2], [0, 1, 2, 100, 101, 102])


def test_a_windows_mask_covers_both_the_episodes_edge_and_a_missing_camera():
    sources = [made(0, (2,), ["top"]), made(1, (2,), ["wrist"]), made(2, (1,))]
    rows = rlpipe.load(sources, windows={"observation": [-1, 0]}, all_rows=True)[:]
    assert rows[mask_key(TOP)].int().tolist() == [[0, 1], [1, 1], [0, 0], [0, 0], [0, 0]]
    assert rows[mask_key(WRIST)].int().tolist() == [[0, 0], [0, 0], [0, 1], [1, 1], [0, 0]]
    assert rows["mask", "observation", "state"].int().tolist() == [[0, 1], [1, 1], [0, 1], [1, 1], [0, 1]]


def test_a_named_camera_must_be_in_at_least_one_source(tmp_path):
    sources = [
        write_aloha(tmp_path / name, (3,), cameras=own) for name, own in (("a", ["top"]), ("b", ["wrist", "top"]))
    ]
    assert list(rlpipe.load(sources, cameras=["wrist"])[0]["observation", "images"].keys()) == ["wrist"]
    with pytest.raises(rlpipe.DataError, match="no camera 'rear'"):
        rlpipe.load(sources, cameras=["wrist", "rear"])


def test_shards_that_differ_in_cameras_are_refused_with_the_reason():
    sources = Sources([made(0, cameras=["top"]), made(1, cameras=["top", "wrist"])], LoadOptions())
    first, second = sources.parts()
    sources.episodes_of([first])
    with pytest.raises(rlpipe.DataError, match=r"set 1 has the cameras top, wrist, but set 0 has top.*data\.window"):
        sources.episodes_of([second])


def test_rewards_that_only_some_weighted_sources_have_are_left_out_with_a_warning(caplog):
    sources = [made(0), replace(made(1), rewards=None)]
    with pytest.raises(rlpipe.DataError, match=r"'reward'\) is missing"):
        rlpipe.load(sources)
    rows = rlpipe.load(sources, weights=[1, 1])[:]
    assert (len(rows), rows.get(("next", "reward"))) == (16, None)
    assert "no rewards in set 1, so those in set 0 are left out" in caplog.text


def test_each_row_keeps_the_text_of_its_task(tmp_path):
    sources = [
        made(0, tasks={0: "pick", 1: "place", 5: "unused"}, index=[1, 0]),
        made(1, tasks={0: "open", 1: "pick", 2: "close"}, index=[0, 1]),
        made(2, tasks={}, index=[0, 0]),
        made(3),
        made(4, tasks={"0": "close"}, index=[0, 0]),
    ]
    buffer = rlpipe.load(sources)
    ids = buffer[::4][TASK_INDEX].tolist()
    texts = ["place", "pick", "open", "pick", None, None, None, None, "close", "close"]
    assert [buffer.metadata["tasks"].get(each) for each in ids] == texts
    assert (ids[:2], len(set(ids))) == ([1, 0], 6)
    own = [buffer.metadata["sources"][place // 2].get("tasks", {}).get(each) for place, each in enumerate(ids)]
    assert own == texts
    released = Sources(sources[:2], LoadOptions(reader_version=1)).episodes()
    assert released.columns[TASK_INDEX][::4].tolist() == [1, 0, 0, 1]


def test_two_lerobot_sets_keep_their_tasks_apart_also_in_shards(tmp_path):
    folders = [write_lerobot(tmp_path / name, "v2.1", (2, 2)) for name in "ab"]
    (folders[1] / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "Wipe"}\n{"task_index": 1, "task": "Dry"}')
    buffer, expected = rlpipe.load(folders, cameras=[]), ["Öffne die Tür", "Close it", "Wipe", "Dry"]
    assert [buffer.metadata["tasks"][each] for each in buffer[::2][TASK_INDEX].tolist()] == expected
    sources = Sources(folders, LoadOptions(cameras=[]))
    shards = [sources.episodes_of([part]) for part in sources.parts()]
    assert [shards[-1].metadata["tasks"][each.columns[TASK_INDEX][0]] for each in shards] == expected


def test_joining_keeps_the_descriptions_and_warns_of_other_joint_names(caplog):
    described = {"fps": 30, "parts": {"action": {"arm": 1}}, "columns": {"action": ["arm"]}}
    first = made(0, names={"action": ["pan", "lift"]}, **described)
    metadata = rlpipe.load([made(2), first, first]).metadata
    assert {name: metadata[name] for name in (*described, "names")} == first.metadata
    assert caplog.text == ""
    assert rlpipe.load([first, made(1, names={"action": ["lift", "pan"]})]).metadata["names"] == first.metadata["names"]
    assert "set 1 names the values of 'action' in another order: value 0 is 'lift' there" in caplog.text
    rlpipe.load([first, made(1, names={"action": ["pan", "elbow"]})])
    assert "value 1 is 'elbow' there, and 'lift' in set 0" in caplog.text
