"""Frozen encoders and their cached features. Random weights in a file stand in for the hub's."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import rlpipe
from helpers import fit, learned, need
from rlpipe.networks.image_encoders import DINOv2, ResNet18
from rlpipe.networks.vision import IMAGENET


def frames_data():
    frames = np.random.default_rng(0).integers(256, size=(13, 8, 8, 3), dtype=np.uint8)
    return rlpipe.Recording(
        source="frames",
        observations={"images/top": frames[:-1]},
        next_observations={"images/top": frames[1:]},
        actions=np.linspace(-1, 1, 12, dtype=np.float32)[:, None],
        rewards=np.ones(12, np.float32),
        episode_lengths=[6, 6],
    )


@pytest.mark.heavy
def test_cached_features_train_as_the_frames_do(tmp_path, caplog, monkeypatch, device):
    monkeypatch.setattr("rlpipe.networks.image_encoders.RESNET_18", [2])  # its first stage is enough
    monkeypatch.setattr("rlpipe.networks.image_encoders._RESNET_STRIDE", 4)
    monkeypatch.setenv("RLPIPE_HOME", str(tmp_path))
    stored = ResNet18((8, 8), pretrained="").backbone.resnet.state_dict()
    save_file(stored, tmp_path / "weights.safetensors")
    options = ["algo=iql", "encoder.name=resnet18", "+encoder.kwargs.frozen=true", "train.batch_size=8"]
    options += [f"+encoder.kwargs.pretrained={tmp_path / 'weights.safetensors'}", "train.steps=3", f"device={device}"]
    fit(*options, f"out={tmp_path / 'cached'}", data=frames_data())
    assert "training reads its cached features" in caplog.text
    assert [path.stat().st_size for path in tmp_path.glob("frames/*.v1.float16")] == [(12 + 2) * 64 * 2 * 2 * 2]
    fit(*options, f"out={tmp_path / 'live'}", "encoder.cache=false", data=frames_data())
    cached, live = (learned(tmp_path / name)["objective"] for name in ("cached", "live"))
    torch.testing.assert_close(cached, live, atol=2e-4, rtol=0)
    assert torch.equal(
        next(cached[name] for name in cached if name.endswith("resnet.conv1.weight")), stored["conv1.weight"]
    )
    assert rlpipe.load_policy(tmp_path / "cached").act(np.ones((8, 8, 3), np.uint8)).shape == (1,)
    fit(*options, f"out={tmp_path / 'changed'}", "augment.hue=0.1", "train.steps=1", data=frames_data())
    assert "not cached, because encoder.shift or augment.* changes the frames" in caplog.text


def test_random_weights_are_not_frozen():
    with pytest.raises(rlpipe.RlpipeError, match="frozen needs weights to keep"):
        ResNet18((8, 8), frozen=True)


@pytest.mark.slow
def test_dinov2_gives_what_transformers_does(tmp_path):
    need("timm")
    from transformers import Dinov2Config, Dinov2Model

    oracle = Dinov2Model(Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=70, patch_size=14)).eval()
    oracle.save_pretrained(tmp_path)
    (encoder := DINOv2((28, 42), pretrained=str(tmp_path))).load_pretrained()
    frames, (mean, std) = torch.rand(2, 3, 28, 42), torch.tensor(IMAGENET)[..., None, None]
    expected = oracle((frames - mean) / std).last_hidden_state[:, 1:]
    torch.testing.assert_close(encoder.backbone(frames).flatten(2).mT, expected, atol=1e-4, rtol=1e-4)
    assert encoder(frames).shape == (2, 64)
