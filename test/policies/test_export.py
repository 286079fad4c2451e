"""Exported files, run as a deployer runs them and held against load_policy."""

import importlib
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

import rlpipe
from helpers import ROOT, arrays, command, fit, need, write
from recordings import frame, write_aloha, write_pickle, xarm_data
from rlpipe.config.compose import ALGORITHMS
from rlpipe.images import resize, resize_in_integers
from rlpipe.networks.encoders import EncoderSettings
from rlpipe.objectives.bc import BC
from rlpipe.policies.export import export
from rlpipe.policies.inputs import Camera
from rlpipe.policies.standalone import Standalone

STORED = ROOT / "test/fixtures/run-format-1"
BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)
SUFFIXES = [".onnx", ".pt2"]
REFUSED = {"dt": "remembers.*load_policy", "comde": "remembers.*load_policy", "diffusion": "algo.sampler=ddim"}
REFUSED |= dict.fromkeys(["tdmpc", "tdmpc_small"], "algo.plan=false")
slow = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def onnx_extra():
    need("onnxruntime")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture
def run_command(monkeypatch, capsys):
    """The command, in this process, which has the exporters loaded. It returns what it printed."""

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["export", *map(str, arguments)])
        monkeypatch.setattr("rlpipe.cli.common.showing_messages", nullcontext)
        runpy.run_module("rlpipe.export", run_name="__main__")
        return capsys.readouterr().out

    return run


def opened(path):
    """Return a function of named tensors, and the metadata."""
    if path.suffix == ".pt2":
        module = torch.export.load(path, extra_files=(files := {"metadata.json": ""})).module()
        metadata = json.loads(files["metadata.json"])
        return lambda inputs: module(*(inputs[each["name"]] for each in metadata["inputs"])), metadata
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    for side, found in {"inputs": session.get_inputs(), "outputs": session.get_outputs()}.items():
        assert [(each.name, each.shape) for each in found] == [(each["name"], each["shape"]) for each in metadata[side]]

    def run(inputs):
        return torch.from_numpy(session.run(["action"], {name: value.numpy() for name, value in inputs.items()})[0])

    return run, metadata


def random_inputs(metadata, count):
    inputs = {}
    for each in metadata["inputs"]:
        shape, dtype = (count, *each["shape"][1:]), getattr(torch, each["dtype"])
        top = {torch.uint8: 256, torch.int64: 2}.get(dtype)
        inputs[each["name"]] = torch.randint(top, shape, dtype=dtype) if top else torch.randn(shape)
    return inputs


def assert_acts_alike(path, policy, atol=1e-4):
    """A chunk is held against the actions that the policy plays out, while it sees the same observation."""
    run, metadata = opened(path)
    for count in (1, 7):
        inputs = random_inputs(metadata, count)
        rows = TensorDict({name: value for name, value in inputs.items() if name != "noise"}, [count])
        if (history := metadata.get("history", 1)) > 1:
            rows = rows.apply(lambda values: values[:, 0])
            inputs |= {name: torch.stack([value] * history, 1) for name, value in rows.items()}
        if "noise" in inputs:
            inputs["noise"] = torch.randn(inputs["noise"].shape, generator=torch.Generator().manual_seed(count))
        policy.reset()
        torch.manual_seed(count)
        played = [policy(rows.unflatten_keys("."))["action"] for _ in range(metadata.get("execute", 1))]
        if "chunk" in metadata:
            torch.testing.assert_close(run(inputs)[:, : len(played)], torch.stack(played, 1), rtol=0, atol=atol)
        else:
            torch.testing.assert_close(run(inputs), played[0], rtol=0, atol=atol)
    assert not re.search(rb"\.py\W|site-packages|" + re.escape(bytes(ROOT) + b"/"), path.read_bytes())
    return metadata


@slow
@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_algorithm_exports_or_says_why(algo, suffix, train, tmp_path, run_command):
    folder, target = train(f"algo={algo}"), tmp_path / f"policy{suffix}"
    if algo in REFUSED:
        with pytest.raises(SystemExit, match=REFUSED[algo]):
            run_command(folder, target)
        assert not target.exists()
    else:
        run_command(folder, target)
        assert_acts_alike(target, rlpipe.load_policy(folder))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("algo", "suffix"),
    [
        pytest.param(algo, suffix, marks=() if algo in quick else slow)
        for suffix, quick in {".onnx": ["dqn"], ".pt2": ["iql", "sac", "awac", "discrete_cql"]}.items()
        for algo in sorted(path.parent.name for path in STORED.glob("*/config.yaml"))
        if algo not in REFUSED
    ],
)
def test_a_stored_run_exports(algo, suffix, tmp_path):
    export(rlpipe.load_policy(STORED / algo), target := tmp_path / f"policy{suffix}")
    # Trained for four updates, this denoiser differs from itself by 4e-4 between batch sizes.
    metadata = assert_acts_alike(target, rlpipe.load_policy(STORED / algo), 1e-2 if "diffusion" in algo else 1e-4)
    if algo == "dqn":
        assert (metadata["envs"], metadata["action_count"]) == (["CartPole-v0", "CartPole-v1"], 2)
        assert metadata["inputs"][1] == {"name": "info.env_index", "dtype": "int64", "shape": ["batch"]}


@pytest.mark.heavy
@pytest.mark.parametrize("suffix", [".onnx", pytest.param(".pt2", marks=slow)])
def test_act_takes_recorded_frames_and_returns_its_chunk(suffix, tmp_path, monkeypatch, run_command):
    monkeypatch.chdir(tmp_path)
    write_aloha(tmp_path / "episodes", cameras=("wrist", "top"))
    fit("algo=act_small", "data.path=episodes", "data.image_size=[13,18]", "data.holdout=0", "train.steps=2", "out=run")
    run_command("run", target := tmp_path / f"policy{suffix}")
    policy = rlpipe.load_policy("run")
    assert assert_acts_alike(target, policy) == {
        "rlpipe_format": 1,
        "step": 2,
        "inputs": [
            {"name": "observation.state", "dtype": "float32", "shape": ["batch", 4]},
            {"name": "observation.images.top", "dtype": "uint8", "shape": ["batch", 3, 24, 32]},
            {"name": "observation.images.wrist", "dtype": "uint8", "shape": ["batch", 3, 24, 32]},
        ],
        "outputs": [{"name": "action", "dtype": "float32", "shape": ["batch", 5, 4]}],
        "fps": 50,
        "parts": {"action": {"action": 4}, "observation/state": {"observations/qpos": 4}},
        "action_low": [-7] * 4,
        "action_high": [0] * 4,
    } | {"chunk": 5, "execute": 5, "ensemble": None, "history": 1}
    if suffix == ".onnx":
        sent, frames = [], {"top": frame(3), "wrist": frame(9)}
        exec(BLOCKS[2], {"robot": SimpleNamespace(read=lambda: (np.ones(4), frames), send=sent.append)})
        images = {camera: torch.from_numpy(pixels).permute(2, 0, 1) for camera, pixels in frames.items()}
        policy.reset()
        played = [policy(TensorDict(observation={"state": np.ones(4), "images": images}))["action"] for _ in range(7)]
        np.testing.assert_allclose(sent[:7], torch.stack(played), atol=1e-4)


@slow
@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("algo", "acting"), [("diffusion", {"sampler": "ddim", "sampling_steps": 2}), ("tdmpc", {"plan": False})]
)
def test_a_refusals_advice_works(algo, acting, suffix, tmp_path, run_command):
    data, target = write_aloha(tmp_path / "episodes"), tmp_path / f"policy{suffix}"
    if algo == "tdmpc":
        data = write_pickle(tmp_path, xarm_data())
    fit(f"algo={algo}", f"data.path={data}", "data.image_size=16", "train.steps=2", f"out={tmp_path / 'run'}")
    run_command(tmp_path / "run", target, *(f"algo.{name}={value}" for name, value in acting.items()))
    assert_acts_alike(target, rlpipe.load_policy(tmp_path / "run", **acting))


def test_a_history_runs_from_the_oldest_observation_to_the_newest():
    policy = rlpipe.load_policy(STORED / "diffusion_small", execute=1)
    older, newer = torch.randn(2, 3, 3)
    policy(older)
    torch.manual_seed(1)
    played = policy(newer)
    torch.manual_seed(1)
    planned = Standalone(policy)(torch.stack([older, newer], 1), torch.randn(3, 16, 1))
    torch.testing.assert_close(planned[:, 0], played)


def test_resizing_in_integers_gives_the_same_pixels():
    sizes = [(480, 640, 96, 128), (720, 1280, 3, 2), (96, 96, 224, 224), (9, 8, 9, 3), (9, 8, 1, 8), (1, 1, 2, 2)]
    for height, width, *size in sizes + torch.randint(1, 100, (100, 4)).tolist():
        frames = torch.randint(256, (2, 1, 3, height, width), dtype=torch.uint8)
        frames[1] = 255 * (frames[1] > 20)  # weights that were rounded up must not wrap white round to black
        assert torch.equal(resize_in_integers(frames, tuple(size)), resize(frames, tuple(size)))


@slow
def test_onnxruntime_resizes_to_the_same_pixels():
    class Resize(torch.nn.Module):
        def forward(self, frames):
            return resize_in_integers(frames, (96, 130))

    frames = torch.randint(256, (2, 3, 480, 640), dtype=torch.uint8)
    (found,) = torch.onnx.export(Resize().eval(), (frames,), opset_version=18)(frames)
    assert torch.equal(found, resize(frames, (96, 130)))


@pytest.mark.heavy
def test_actions_far_from_zero_stay_there_in_files_that_need_no_rlpipe(tmp_path, monkeypatch, run_command):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    actions, observations = np.r_[0, 100, rng.normal(70, 1, 498)], rng.normal(500, 50, (500, 3)).astype(np.float32)
    data = {"observations": observations, "actions": actions, "rewards": actions, "terminals": np.ones(500)}
    fit("algo=bc", f"data.path={write(tmp_path / 'data.hdf5', data)}", "train.steps=300", "algo.lr=3e-3", "out=run")
    expected = rlpipe.load_policy("run")(torch.from_numpy(observations)).numpy()
    for suffix in SUFFIXES:
        run_command("run", f"policy{suffix}")
    shutil.rmtree("run")
    np.save("observations.npy", observations)
    program = [
        "import sys; sys.modules.update(rlpipe=None, torchrl=None, tensordict=None)",
        *BLOCKS[:2],
        "x = np.load('observations.npy')",
        "np.save('actions.npy', [session.run(None, {'observation': x})[0], policy(torch.from_numpy(x)).numpy()])",
    ]
    subprocess.run([sys.executable, "-c", "\n".join(program)], check=True)
    for predicted in np.load("actions.npy"):
        assert np.abs(predicted - 70).mean() < 2
        np.testing.assert_allclose(predicted, expected, rtol=0, atol=1e-4)


@pytest.mark.heavy
@pytest.mark.parametrize("suffix", [".onnx", pytest.param(".pt2", marks=slow)])
def test_the_command_is_quiet_and_replaces_an_earlier_file(suffix, tmp_path):
    (target := tmp_path / f"my pölicy{suffix}").write_text("earlier")
    result = command("rlpipe.export", STORED / "td3_bc", target, "--checkpoint", "best")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines()[1:3] == [
        "  input   observation: float32 (batch, 3)",
        "  output  action: float32 (batch, 1)",
    ]
    assert list(tmp_path.iterdir()) == [target]
    assert assert_acts_alike(target, rlpipe.load_policy(STORED / "td3_bc", "best"))["fps"] == 30


@pytest.mark.heavy
@pytest.mark.parametrize("error", [1e-3, torch.nan])
def test_a_file_that_acts_otherwise_is_not_kept(error, tmp_path, monkeypatch):
    (target := tmp_path / "policy.pt2").write_text("earlier")
    forward = Standalone.forward
    monkeypatch.setattr(Standalone, "forward", lambda self, *tensors: forward(self, *tensors) + error)
    with pytest.raises(rlpipe.RlpipeError, match=f"up to {error} from"):
        export(rlpipe.load_policy(STORED / "bc"), target)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([STORED / "bc", "policy.pt"], r"must end in \.onnx, or in \.pt2"),
        (["nowhere", "policy.pt2"], "nowhere: no such run folder"),
        (["seeds", "policy.pt2"], "group of seeds.*seed-0"),
        ([STORED / "bc", "policy.pt2", "--checkpoint", "9"], "no checkpoint '9'. It has: last, best, 4"),
        ([STORED / "bc", "policy.onnx"], "onnxscript is needed.*`onnx` extra"),
        ([STORED / "bc", "seeds/seed-0/config.yaml/policy.pt2"], "cannot write .*policy.pt2"),
        ([STORED / "bc", "folder.pt2"], "cannot write folder.pt2: Is a directory"),
        ([STORED / "bc", "policy.pt2", "algo.plan=false"], "plan cannot change in this policy"),
        ([STORED / "bc", "policy.pt2", "device=cuda"], "device cannot change here"),
        ([STORED / "diffusion_small", "policy.pt2", "algo.sampler=ddpm"], REFUSED["diffusion"]),
        *(([STORED / algo, "policy.pt2"], REFUSED[algo]) for algo in ("dt", "comde", "tdmpc_small")),
    ],
)
def test_a_mistake_gets_a_short_message_and_leaves_nothing(arguments, message, tmp_path, monkeypatch, run_command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    shutil.copytree(STORED / "bc", "seeds/seed-0")
    (tmp_path / "folder.pt2").mkdir()
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run_command(*arguments)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["folder.pt2", "seeds"]


@pytest.mark.heavy
def test_the_examples_algorithm_reads_pixels_and_exports_once_it_is_named(tmp_path, monkeypatch, run_command):
    monkeypatch.syspath_prepend(ROOT / "examples")
    objective = importlib.import_module("own_algorithm").WeightedImitation
    data = arrays(range(4), terminals=[3]) | {"observations": {"images/top": np.stack([frame(n) for n in range(4)])}}
    folder, target = tmp_path / "run", tmp_path / "policy.pt2"
    fit("train.steps=2", "train.batch_size=2", f"out={folder}", data=data, objective=objective)
    with pytest.raises(SystemExit, match=r"not rlpipe's.*algo\._target_="):
        run_command(folder, target)
    run_command(folder, target, "algo._target_=own_algorithm.WeightedImitation")
    metadata = assert_acts_alike(target, rlpipe.load_policy(folder, objective=objective))
    assert [each["name"] for each in metadata["inputs"]] == ["observation.images.top"]


SEEING = rlpipe.Profile(
    observation_mean=torch.ones(2),
    observation_std=torch.ones(2),
    action_count=6,
    logged_actions=[1, 4, 5],
    vectors={("observation", "state"): (2,)},
    cameras={"top": Camera((5, 9), (10, 18))},
)
FLAT = replace(
    SEEING, action_count=None, action_low=-torch.ones(2), action_high=torch.ones(2), vectors=None, cameras={}
)


@pytest.mark.heavy
@pytest.mark.parametrize("suffix", [".onnx", pytest.param(".pt2", marks=slow)])
def test_an_encoder_and_the_logged_actions_are_inside_the_file(suffix, tmp_path):
    cloning = BC(SEEING, hidden=[], lr=1)
    cloning.actor.net.head.bias.data[0] = 99
    export(cloning.policy, target := tmp_path / f"policy{suffix}")
    metadata = assert_acts_alike(target, cloning.policy)
    assert metadata["inputs"][1] == {"name": "observation.images.top", "dtype": "uint8", "shape": ["batch", 3, 10, 18]}
    assert set(opened(target)[0](random_inputs(metadata, 50)).tolist()) <= {1, 4, 5}


@slow
def test_a_resnet_encoder_exports(tmp_path):
    profile = replace(SEEING, cameras={"top": Camera((40, 150), (40, 150))}, encoder=EncoderSettings("resnet18"))
    policy = BC(
        replace(profile, action_count=None, action_low=-torch.ones(2), action_high=torch.ones(2)), hidden=[], lr=1
    ).policy
    export(policy, target := tmp_path / "policy.onnx")
    assert_acts_alike(target, policy.requires_grad_(False))


class Doubled(rlpipe.Policy):
    def forward(self, tensordict):
        return tensordict.set("action", 2 * super().forward(tensordict)["action"])


@pytest.mark.heavy
@pytest.mark.parametrize("suffix", [pytest.param(".onnx", marks=slow), ".pt2"])
@pytest.mark.parametrize(
    ("make", "factor"),
    [
        (lambda actor: rlpipe.Policy(FLAT.unnormalized(), actor), 1),
        (lambda actor: Doubled(FLAT.unnormalized(), actor), 2),
        (lambda actor: TensorDictModule(actor, ["observation"], ["action"]), 1),
    ],
    ids=["actor", "subclass", "module"],
)
def test_a_users_own_policy_exports(make, factor, suffix, tmp_path):
    export(make(torch.nn.Tanh()), target := tmp_path / f"policy{suffix}", FLAT)
    observation = torch.randn(3, 2)
    torch.testing.assert_close(opened(target)[0]({"observation": observation}), factor * observation.tanh())


class Branching(torch.nn.Module):
    def forward(self, state):
        return state if state.sum() > 0 else -state


class Remembering(rlpipe.Policy):
    def forward(self, tensordict):
        self.memory = tensordict["observation"]
        return super().forward(tensordict)


@pytest.mark.parametrize(
    ("policy", "profile", "message"),
    [
        (rlpipe.Policy(FLAT, Branching()), None, "torch.export cannot trace it"),
        (Remembering(FLAT, torch.nn.Tanh()), None, "what it remembers"),
        (TensorDictModule(torch.nn.Tanh(), ["observation"], ["action"]), None, "without the profile"),
        (TensorDictModule(torch.nn.Tanh(), ["goal"], ["action"]), FLAT, "fails on a batch of observations alone"),
    ],
    ids=["branch", "memory", "profile", "input"],
)
def test_a_users_policy_that_cannot_be_exported_says_why(policy, profile, message, tmp_path):
    with pytest.raises(rlpipe.RlpipeError, match=message):
        export(policy, tmp_path / "policy.pt2", profile)
    assert not list(tmp_path.iterdir())
