import gc
import importlib
import logging
import os
import signal
import sys
import zlib
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import settings

import forked
import helpers
from rlpipe.envs.renderer import choose_renderer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# The tests' networks are too small to gain from threads.
torch.set_num_threads(1)
# A background job starts with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # every full collection would otherwise go through all of PyTorch's objects
    gc.set_threshold(forked.GC_THRESHOLD)


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """Keep every test, and every command that it starts, off the network and out of the user's caches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RLPIPE_OFFLINE", "1")
        patch.setenv("RLPIPE_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("D4RL_DATASET_DIR", str(tmp_path_factory.mktemp("d4rl")))
        patch.setenv("MINARI_DATASETS_PATH", str(tmp_path_factory.mktemp("minari")))
        patch.setenv("HF_LEROBOT_HOME", str(tmp_path_factory.mktemp("lerobot")))
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", hub := str(tmp_path_factory.mktemp("hub")))
        patch.setenv("HF_HUB_CACHE", hub)
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(autouse=True)
def seeded(caplog):
    torch.manual_seed(0)
    caplog.set_level(logging.INFO, logger="rlpipe")


@pytest.fixture(autouse=True)
def pictures(request):
    with nullcontext() if request.node.get_closest_marker("pictures") else helpers.without_pictures():
        yield


@pytest.fixture(scope="session")
def real():
    """Return a path under the folder of real files."""

    def real(name):
        path = Path(os.environ.get("RLPIPE_TEST_DATA", "")) / name
        if "RLPIPE_TEST_DATA" not in os.environ or not path.exists():
            helpers.unavailable(f"RLPIPE_TEST_DATA does not name a folder that holds {name}")
        return path.resolve()

    return real


@pytest.fixture(scope="session")
def real_files(real):
    return real("d4rl")


@pytest.fixture(scope="session")
def d4rl(isolated):
    """The real package, kept from looking for the simulators that it was written for."""
    helpers.need("d4rl")
    choose_renderer()  # d4rl imports dm_control, which then keeps its renderer for all later tests
    with mock.patch.dict(os.environ, D4RL_SUPPRESS_IMPORT_ERROR="1"):
        sys.modules.update(mujoco_py=None, pybullet=None)
        try:
            return importlib.import_module("d4rl")
        finally:
            del sys.modules["mujoco_py"], sys.modules["pybullet"]


@pytest.fixture(scope="session")
def minari():
    helpers.need("minari")
    return importlib.import_module("minari")


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.gpu_twin), pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        (pytest.fail if os.environ.get("RLPIPE_TEST_GPU") else pytest.skip)("no GPU")
    return request.param


@pytest.fixture
def traced_only(monkeypatch):
    """Run a traced graph as it is. Inductor takes up to minutes over each."""
    monkeypatch.setattr(
        "rlpipe.training.compile.lowering.lower", lambda graph, _, **__: lambda tensors: graph(*tensors)
    )


@pytest.fixture(params=["traced", pytest.param("inductor", marks=pytest.mark.slow)])
def backend(request):
    if request.param == "traced":
        request.getfixturevalue("traced_only")


@pytest.fixture
def word_counts(monkeypatch):
    """Embed a text by its words, in place of a sentence model. Return the texts that were embedded."""
    asked = []

    def embed(model, texts):
        asked.extend(texts)
        counts = [
            [sum(zlib.crc32(word.encode()) % 24 == n for word in text.split()) for n in range(24)] for text in texts
        ]
        return torch.nn.functional.normalize(torch.tensor(counts).float(), dim=-1)

    monkeypatch.setattr("rlpipe.networks.text.embed", embed)
    importlib.import_module("rlpipe.policies.language")._embedding.cache_clear()
    return asked


@pytest.fixture
def train(tmp_path):
    """Train a small run on the point task into tmp_path / name, and return its folder."""

    def train(*overrides, name="run", **options):
        data = helpers.write(tmp_path / "point.hdf5", helpers.point_data(helpers.algo_in(overrides)))
        helpers.fit(f"data.path={data}", f"out={tmp_path / name}", *overrides, **options)
        return tmp_path / name

    return train
