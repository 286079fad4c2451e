import copy
import runpy

import pytest
import torch
from torchrl.objectives import SoftUpdate

import rlpipe
from helpers import ROOT, point_data, sloppy_data, summary, write
from rlpipe.runs.profile import profile_of
from rlpipe.training.precision import Precision
from rlpipe.training.updater import Updater


@pytest.mark.heavy
@pytest.mark.parametrize(("name", "data"), [("torchrl_loss", sloppy_data), ("own_algorithm", point_data)])
def test_an_example_learns(name, data, tmp_path, monkeypatch):
    options = [
        "task=custom",
        f"data.path={write(tmp_path / 'data.hdf5', data())}",
        "env.id=Point-v0",
        "eval.video=false",
    ]
    monkeypatch.setattr(
        "sys.argv", [name, *options, "train.steps=250", "train.batch_size=64", f"out={tmp_path / 'run'}"]
    )
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert summary(tmp_path / "run")["eval"]["return_mean"] > -5  # standing still gets -10


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("compiled", "backend"),
    [(False, None), (True, "traced"), pytest.param(True, "inductor", marks=pytest.mark.slow)],
    indirect=["backend"],
)
def test_a_stock_loss_is_stepped_as_in_torchrls_own_loop(compiled, backend):
    buffer = rlpipe.load(point_data(), batch_size=32)
    make = runpy.run_path(str(ROOT / "examples/torchrl_loss.py"))["td3_bc"]
    ours, theirs = make(profile_of(buffer.storage)), make(profile_of(buffer.storage))
    theirs.load_state_dict(copy.deepcopy(ours.state_dict()))
    updater = Updater(ours, Precision(torch.device("cpu")), steps=5)
    if compiled:
        updater.compile({key: buffer.sample()[key] for key in ours.in_keys})
    optimizer, targets = torch.optim.Adam(theirs.loss.parameters(), 3e-4), SoftUpdate(theirs.loss, tau=0.005)
    for step in range(5):
        batch = buffer.sample()
        torch.manual_seed(step)
        updater.update({key: batch[key] for key in ours.in_keys}, step)
        torch.manual_seed(step)
        losses = theirs.loss(batch)
        optimizer.zero_grad()
        (losses["loss_actor"] + losses["loss_qvalue"]).backward()
        optimizer.step()
        targets.step()
    for name in ("actor_network_params", "qvalue_network_params"):
        for params in (name, f"target_{name}"):
            found, expected = (getattr(objective.loss, params).data.to_dict() for objective in (ours, theirs))
            torch.testing.assert_close(found, expected, rtol=1e-5, atol=2e-5 if compiled else 1e-6)
