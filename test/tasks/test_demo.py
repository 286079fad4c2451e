from pathlib import Path

import pytest

import rlpipe
from rlpipe.tasks import demo, maze_demo


@pytest.mark.heavy
def test_the_demo_collects_mixed_data_once(tmp_path, monkeypatch):
    monkeypatch.setenv("RLPIPE_HOME", str(tmp_path))
    monkeypatch.setattr(demo, "ROWS_BY_POLICY", [2000] * 4)
    buffer = rlpipe.load("walker2d-demo")
    rows, returns = buffer[:], buffer.storage.returns()
    assert len(rows) >= 8000
    assert rows["next", "terminal"].any()
    assert set(rows["step"][rows["next", "timeout"][:, 0]].tolist()) == {999}
    assert returns.min() < 1500 < 4000 < returns.max()

    monkeypatch.delattr(demo, "collect")
    assert (rlpipe.load("walker2d-demo")[:] == rows).all()


def test_the_maze_demo_wanders_through_whole_episodes(tmp_path, monkeypatch):
    monkeypatch.setenv("RLPIPE_HOME", str(tmp_path))
    monkeypatch.setattr(maze_demo, "EPISODES", 3)
    rows = rlpipe.load("maze2d-demo")[:]
    assert rows["step"][rows["next", "timeout"][:, 0]].tolist() == [599] * 3
    assert not rows["next", "terminal"].any()
    assert len(rows["observation"][:, :2].round().unique(dim=0)) > 10  # cells


def test_the_shipped_policies_are_small():
    assert Path(demo.__file__).with_name("demo_policies.npz").stat().st_size < 1_000_000
