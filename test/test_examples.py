import runpy

import pytest

from helpers import ROOT, summary


@pytest.mark.parametrize("name", ["torchrl_loss", "own_algorithm"])
def test_an_example_learns_from_random_data(name, tmp_path, train, monkeypatch):
    options = ["task=custom", f"data.path={tmp_path / 'point.hdf5'}", "env.id=Point-v0", "eval.video=false"]
    monkeypatch.setattr("sys.argv", [name, *options, "train.steps=500", "train.batch_size=64", f"out={tmp_path / 'run'}"])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert summary(tmp_path / "run")["eval"]["return_mean"] > -5

