"""CUDA graphs, and the table on the GPU, in whole runs."""

import pytest
import torch

import rlpipe
from helpers import learned, losses, summary
from rlpipe.config import resolve
from rlpipe.config.compose import compose
from rlpipe.training.seed_folders import seed_folders

CUDA_ONLY = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


@CUDA_ONLY
@pytest.mark.parametrize(
    "overrides",
    [(), ("cuda.table=host", "amp=fp16"), ("seeds=[0,1]",), ("algo=td3_bc", "algo.policy_noise=0")],
    ids=" ".join,
)
def test_a_captured_update_is_the_compiled_one(train, device, overrides):
    run = (f"device={device}", "compile=true", "log.every=1", *overrides)
    folders = train(*run, name="plain"), train(*run, "cuda.graph=true", name="captured")
    for plain, captured in zip(*(seed_folders(folder) or [folder] for folder in folders), strict=True):
        assert summary(captured)["compiled"]
        torch.testing.assert_close(losses(captured), losses(plain), rtol=1e-3, atol=1e-5)
        torch.testing.assert_close(learned(captured), learned(plain), rtol=1e-3, atol=1e-4)


@CUDA_ONLY
def test_each_replay_draws_new_noise(train, device):
    class Noise(rlpipe.Hook):
        pure = True

        def after_step(self, stage, metrics):
            return metrics | {"noise": torch.rand((), device=device)}

    folder = train(f"device={device}", "algo=bc", "compile=true", "cuda.graph=true", "log.every=1", hooks=[Noise()])
    assert len({line["noise"] for line in losses(folder)}) == 20


def test_a_graph_needs_the_compiled_update_and_a_cpu_ignores_it(train):
    assert resolve._should_compile(compose(["train.steps=1", "cuda.graph=true"]), lambda: False, capture=True)
    with pytest.raises(rlpipe.RlpipeError, match="Add compile=true"):
        resolve._should_compile(compose(["compile=false", "cuda.graph=true"]), lambda: False, capture=True)
    assert not summary(train("cuda.graph=true"))["compiled"]
