"""Cameras that some of the data lacks."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict

import rlpipe
from helpers import fit
from recordings import SIZE, frame, write_aloha
from rlpipe.networks.act import ACTNetwork
from rlpipe.networks.diffusion import DiffusionNetwork
from rlpipe.networks.encoders import EncoderSettings
from rlpipe.networks.image_encoders import ImageEncoder
from rlpipe.networks.world import Encoder

VISION = {"state_size": 2, "action_size": 3, "blocks": [1], "imagenet": False}


def inputs(size=16):
    """Two rows, of which the first lacks the second camera."""
    frames = torch.rand(2, 2, 1, 3, size, size)
    frames[1, 0] = 0
    return torch.randn(2, 1, 2), list(frames)


def test_act_gives_what_it_would_without_the_absent_cameras_tokens():
    sizes = {"chunk": 4, "width": 8, "heads": 2, "feedforward": 8, "dropout": 0, "latent_size": 2}
    layers = {"latent_layers": 1, "encoder_layers": 2, "decoder_layers": 2, "distinct_queries": True}
    network = ACTNetwork(**VISION, **sizes, **layers, cameras=2, optional=[1])
    state, images = inputs()
    actions, with_one = network(state, images), network(state, images[:1])
    torch.testing.assert_close(actions[0], with_one[0])
    assert not torch.allclose(actions[1], with_one[1])
    network.optional = []
    torch.testing.assert_close(actions[1], network(state, images)[1])


def test_diffusion_has_zeros_for_an_absent_camera():
    sizes = {"history": 1, "horizon": 4, "widths": [8], "kernel": 3, "step_size": 4, "condition_hidden": []}
    noise = {"noise_steps": 4, "prediction": "epsilon", "sampler": "ddim", "sampling_steps": 2}
    network = DiffusionNetwork(**VISION, **sizes, **noise, keypoints=4, crop_share=0.9, cameras=2, optional=[1])
    features = network.condition(*inputs())[:, 2:].unflatten(1, (2, 8))
    assert features.ne(0).any(-1).tolist() == [[True, False], [True, True]]


def test_an_image_encoder_has_zeros_and_no_gradient_for_an_absent_camera():
    encoder, frames = ImageEncoder(EncoderSettings(), (16, 16), optional=True), inputs()[1][1]
    assert encoder(frames).ne(0).any(-1).tolist() == [[False], [True]]
    encoder(frames[:1]).sum().backward()
    assert not any(weight.grad.any() for weight in encoder.parameters())


def test_a_world_model_takes_the_mean_of_what_is_there():
    encoder = Encoder(2, [(64, 64)] * 2, 4, width=8, channels=4, optional=[1])
    state, images = inputs(64)
    state, images = state[:, 0], [frames[:, 0] for frames in images]
    parts = [encoder.state(state), *(own(frames - 0.5) for own, frames in zip(encoder.cameras, images, strict=True))]
    expected = torch.stack([(parts[0] + parts[1])[0] / 2, sum(parts)[1] / 3])
    torch.testing.assert_close(encoder(state, images), expected)


class TopOnly(gymnasium.Env):
    observation_space = Dict(state=Box(-9, 9, (4,)), images=Dict(top=Box(0, 255, (*SIZE, 3), np.uint8)))
    action_space = Box(-9, 9, (4,))

    def reset(self, **_):
        return {"state": np.zeros(4, np.float32), "images": {"top": frame(0)}}, {}

    def step(self, action):
        return self.reset()[0], 1.0, True, False, {}


@pytest.mark.heavy
@pytest.mark.parametrize("algo", ["bc", "act", "diffusion"])
def test_a_policy_acts_without_a_camera_that_a_source_lacked(tmp_path, caplog, algo):
    paths = [str(write_aloha(tmp_path / own[-1], cameras=own)) for own in (["top"], ["top", "wrist"])]
    options = (f"data.path={paths}", "data.weights=[1,1]", "data.cameras=[top,wrist]", "train.steps=2")
    options += ("eval.episodes=1", "eval.max_steps=2", "eval.video=false", f"out={tmp_path / 'run'}")
    assert fit(f"algo={algo}", *options, env=TopOnly)["eval"]["return_mean"] == 1
    policy = rlpipe.load_policy(tmp_path / "run")

    def act(**cameras):
        torch.manual_seed(0)
        policy.reset()
        return policy.act({"state": np.ones(4), **cameras})

    without = act(top=frame(1))
    assert "no camera 'wrist', so the policy acts without it" in caplog.text
    np.testing.assert_array_equal(without, act(top=frame(1), wrist=0 * frame(1)))
    assert not np.array_equal(without, act(top=frame(1), wrist=frame(2)))
    with pytest.raises(rlpipe.DataError, match=r"lacks observation\.images\.top"):
        act(wrist=frame(2))
