"""The minari package writes the files, and is the oracle for reading them."""

import json
import shutil

import gymnasium
import h5py
import numpy as np
import pytest
from formats.layouts import LAYOUTS, random_episodes
from gymnasium import spaces

import rlpipe
from helpers import column, fit, where
from recordings import frame, numbers
from rlpipe.data.sources import LoadOptions, Source

KINDS = ["hdf5", "arrow", "parquet"]
VECTOR = spaces.Box(-1e3, 1e3, (2,), np.float64)


def counting(number, rows):
    return np.repeat(100.0 * number + np.arange(rows)[:, None], 2, axis=1)


def write(minari, folder, kind, lengths=(3, 2), space=VECTOR, observe=counting, actions=None, **options):
    """Episode n sees 100 n, 100 n + 1, and so on. Odd ones end in a terminal."""
    folder.mkdir(exist_ok=True)
    action_space, act = actions or (spaces.Discrete(4), np.arange)
    storage = minari.dataset.minari_storage.MinariStorage.new(
        folder / "data", space, action_space, data_format=kind, **options
    )
    storage.update_episodes(
        minari.data_collector.EpisodeBuffer(
            observations=observe(number, steps + 1),
            actions=act(steps),
            rewards=np.arange(steps) + 1.0,
            terminations=(np.arange(steps) == steps - 1) & (number % 2 == 1),
            truncations=(np.arange(steps) == steps - 1) & (number % 2 == 0),
            infos={"success": np.arange(steps + 1) == steps, "arm": {"pose": np.ones((steps + 1, 2, 3))}},
        )
        for number, steps in enumerate(lengths)
    )
    return folder


def test_the_real_set_equals_minaris_reading_by_folder_file_and_id(real, minari, monkeypatch):
    folder = real("minari/D4RL/door/human-v2")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(real("minari")))
    buffer = rlpipe.load("D4RL/door/human-v2")
    rows, episodes = buffer[:], list(minari.MinariDataset(folder / "data"))
    assert (len(rows), len(where(rows, "timeout")), where(rows, "terminal")) == (6729, 25, [])
    assert rows["next", "reward"].sum().item() / 25 == pytest.approx(802.8, abs=0.05)
    for key, part in {
        "observation": lambda episode: episode.observations[:-1],
        ("next", "observation"): lambda episode: episode.observations[1:],
        "action": lambda episode: episode.actions,
        ("next", "success"): lambda episode: episode.infos["success"][1:, None],
    }.items():
        np.testing.assert_array_equal(rows[key], np.concatenate(list(map(part, episodes))).astype(np.float32))
    assert all(
        (rlpipe.load(path)[:] == rows).all() for path in (folder, folder / "data", folder / "data/main_data.hdf5")
    )
    with pytest.raises(rlpipe.DataError, match=r"nor a Minari data set in .*minari download"):
        rlpipe.load("D4RL/door/human-v9")


@pytest.mark.parametrize("kind", KINDS)
def test_each_layout_gives_the_same_rows_in_the_order_of_the_ids(minari, tmp_path, kind):
    rows = rlpipe.load(write(minari, tmp_path, kind, (3, 2, *[1] * 10)))[:]
    assert rows["observation"][:, 0].tolist() == [0, 1, 2, 100, 101, *range(200, 1200, 100)]
    assert (rows["next", "observation"] == rows["observation"] + 1).all()
    assert (column(rows[:5], "action"), column(rows[:5], "next", "reward")) == ([0, 1, 2, 0, 1], [1, 2, 3, 1, 2])
    assert (where(rows[:5], "timeout"), where(rows[:5], "terminal"), where(rows[:5], "success")) == ([2], [4], [2, 4])
    assert rows["info", "arm", "pose"].shape == (15, 2, 3)


@pytest.mark.heavy
@pytest.mark.parametrize("jpeg", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_nested_spaces_and_images(minari, tmp_path, kind, jpeg):
    space = spaces.Dict(
        front=spaces.Box(0, 255, (32, 48, 3), np.uint8),
        cells=spaces.Box(0, 255, (7, 7, 3), np.uint8),
        pair=spaces.Tuple([VECTOR, spaces.Discrete(9)]),
        mission=spaces.Text(9),
    )

    def observe(number, rows):
        return {
            "front": np.stack([frame(10 * number + row, (32, 48)) for row in range(rows)]),
            "cells": np.ones((rows, 7, 7, 3), np.uint8),
            "pair": (counting(number, rows), np.arange(rows)),
            "mission": ["go"] * rows,
        }

    actions = spaces.Dict(arm=VECTOR, grip=spaces.Discrete(9)), lambda n: {"grip": np.arange(n), "arm": counting(1, n)}
    write(minari, tmp_path, kind, space=space, observe=observe, actions=actions, jpeg_encoding=jpeg)
    rows = rlpipe.load(tmp_path)[:]
    assert numbers(rows["observation", "images", "front"]) == [0, 1, 2, 10, 11]
    assert numbers(rows["next", "observation", "images", "front"]) == [1, 2, 3, 11, 12]
    assert rows["observation", "images", "front"][0, :, -1, 0].tolist() == pytest.approx([220, 30, 10], abs=8)
    assert column(rows, "next", "observation", "pair", "1") == [1, 2, 3, 1, 2]
    assert rows["observation", "cells"].shape == (5, 7, 7, 3)
    assert rows["action"][2].tolist() == [102, 102, 2]


def test_metadata_in_the_files_attributes(minari, tmp_path):
    folder = write(minari, tmp_path, "hdf5") / "data"
    with h5py.File(folder / "main_data.hdf5", "a") as file:
        file.attrs.update(json.loads((folder / "metadata.json").read_text()))
    (folder / "metadata.json").unlink()
    assert rlpipe.load(tmp_path).metadata["total_steps"] == len(rlpipe.load(tmp_path)) == 5


@pytest.mark.parametrize(
    ("kind", "damage", "message"),
    [
        ("hdf5", lambda file: file["episode_1"].pop("rewards"), "episode 1: missing key 'rewards'"),
        ("hdf5", lambda file: file["episode_1/observations"].resize(2, 0), "episode 1: its 2 steps need one obs"),
        ("hdf5", lambda file: file["episode_1/rewards"].__setitem__(0, np.nan), "episode 1: 'rewards' has NaN"),
        ("hdf5", lambda file: file.pop("episode_1"), "1 of its 3 episodes are missing, first episode 1"),
        ("arrow", lambda folder: (folder / "1/part-0.arrow").write_bytes(b"ARROW1"), "episode 1: cannot be read"),
        ("parquet", lambda folder: shutil.rmtree(folder / "1"), "first episode 1"),
    ],
)
def test_a_damaged_episode_is_named_or_skipped(minari, tmp_path, kind, damage, message):
    folder = write(minari, tmp_path, kind, (3, 2, 1)) / "data"
    if kind == "hdf5":
        with h5py.File(folder / "main_data.hdf5", "a") as file:
            damage(file)
    else:
        damage(folder)
    with pytest.raises(rlpipe.DataError, match=message):
        rlpipe.load(tmp_path)
    buffer = rlpipe.load(tmp_path, skip_damaged=True)
    assert buffer[:]["observation"][:, 0].tolist() == [0, 1, 2, 200]
    assert len(buffer.metadata["skipped"]) == 1
    assert message in buffer.metadata["skipped"][0]


def name_env(folder, env, **changes):
    path = folder / "data/metadata.json"
    spec = json.dumps(json.loads(gymnasium.spec(env).to_json()) | changes)
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"env_spec": spec, "ref_min_score": -1, "ref_max_score": 1})
    )


@pytest.mark.heavy
def test_a_set_brings_its_environment_and_reference_scores(real, tmp_path):
    result = fit(
        f"data.path={real('minari/D4RL/door/human-v2')}", f"out={tmp_path}", "eval.episodes=1", "eval.video=false"
    )
    assert (result["env"], result["eval"]["length_mean"]) == ("AdroitHandDoor-v1", 200)
    assert result["eval"]["normalized_score"] == pytest.approx(
        (result["eval"]["return_mean"] + 45.807) / 29.864, abs=0.01
    )


def test_discrete_observations_reach_the_policy_as_they_were_recorded(minari, tmp_path):
    space = gymnasium.make("Blackjack-v1").observation_space
    actions = spaces.Discrete(2), lambda steps: np.arange(steps) % 2
    write(minari, tmp_path / "set", "hdf5", space=space, observe=lambda _, n: (np.arange(n) % 2,) * 3, actions=actions)
    name_env(tmp_path / "set", "Blackjack-v1", entry_point="os:abort")
    result = fit(f"data.path={tmp_path / 'set'}", "algo=bc", f"out={tmp_path / 'run'}", "eval.video=false")
    assert result["eval"]["normalized_score"] == pytest.approx(50 * (result["eval"]["return_mean"] + 1))
    assert rlpipe.fit(f"resume={tmp_path / 'run'}", "train.steps=21")["env"] == "Blackjack-v1"


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"id": "this:Zen-v0"}, "may name code or files"),
        ({"kwargs": {"config": {"type": "os.abort"}}}, "may name code or files"),
        ({"id": "Unheard-v0"}, "cannot make the environment"),
        ({}, "does not fit the environment"),
    ],
)
def test_an_environment_that_cannot_be_used_leaves_the_run_without_a_score(minari, tmp_path, caplog, changes, reason):
    name_env(write(minari, tmp_path / "set", "hdf5"), "CartPole-v1", **changes)
    assert fit(f"data.path={tmp_path / 'set'}", "algo=bc", f"out={tmp_path / 'run'}")["env"] is None
    assert reason in caplog.text


def test_float64_observations_reach_validation_unchanged(tmp_path):
    source = LAYOUTS["minari-hdf5"](tmp_path, random_episodes(np.random.default_rng(0), [2], numbers="f8"))
    assert next(Source(source, LoadOptions()).recordings()).observations["state"].dtype == np.float64
