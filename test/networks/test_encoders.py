from dataclasses import replace

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchvision.models import resnet18

import rlpipe
from helpers import tiny
from rlpipe.config.compose import compose
from rlpipe.networks.encoders import EncoderSettings
from rlpipe.objectives import ObservationEncoder
from rlpipe.objectives.bc import BC
from rlpipe.policies.inputs import Camera
from rlpipe.policies.stored import describe, rebuild
from rlpipe.runs.objective import build_objective

PROFILE = rlpipe.Profile(
    observation_mean=torch.ones(2),
    observation_std=torch.full((2,), 1.999),
    action_low=-torch.ones(1),
    action_high=torch.ones(1),
    vectors={("observation", "state"): (2,)},
    cameras={"top": Camera((9, 20), (18, 40)), "wrist": Camera((1, 1), (1, 1))},
)
SEEN = {"state": [3, 5], "top": torch.full((3, 9, 20), 51), "wrist": torch.full((3, 1, 1), 255)}


class MeanColour(nn.Module):
    def __init__(self, scale=1):
        super().__init__()
        self.scale = scale

    def forward(self, frames):
        return self.scale * frames.mean((2, 3), keepdim=True)


def with_encoder(name, **kwargs):
    return replace(PROFILE, encoder=EncoderSettings(name, kwargs))


def test_features_are_the_state_and_then_each_cameras_over_any_batch_axes():
    encoder = ObservationEncoder(profile := with_encoder(MeanColour, scale=10))
    frames = {name: SEEN[name].to(torch.uint8).expand(4, 5, -1, -1, -1) for name in ("top", "wrist")}
    observation = rlpipe.Policy(profile, encoder).preprocess(
        TensorDict(state=torch.tensor([3.0, 5]).expand(4, 5, 2), images=frames)
    )
    assert encoder.size == 8
    torch.testing.assert_close(encoder(observation), torch.tensor([1.0, 2, 2, 2, 2, 10, 10, 10]).expand(4, 5, 8))


def test_only_an_actor_with_an_encoder_makes_its_policy_read_cameras():
    assert list(rlpipe.Policy(PROFILE, nn.Sequential(ObservationEncoder(PROFILE))).cameras) == ["top", "wrist"]
    blind = rlpipe.Policy(PROFILE, nn.Linear(2, 1))
    assert (blind.cameras, blind.inputs) == ({}, {("observation", "state"): (2,)})
    with pytest.raises(rlpipe.RlpipeError, match=r"takes policy\.preprocess"):
        ObservationEncoder(PROFILE)(torch.zeros(2))


def test_a_users_encoder_may_have_lazy_layers_and_is_never_described():
    class Lazy(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Flatten(), nn.LazyLinear(5), nn.BatchNorm1d(5))

    policy = BC(with_encoder(Lazy), hidden=[], lr=1).policy
    assert all(module.training for module in policy.modules())
    assert policy.act(SEEN).shape == (1,)
    assert describe(policy) is None


def test_resnet_loads_pretrained_weights_and_is_rebuilt_without_them(tmp_path):
    torch.save((model := resnet18()).state_dict(), file := tmp_path / "weights.pth")
    profile = replace(
        with_encoder("resnet18", pretrained=str(file), features=3), cameras={"top": PROFILE.cameras["top"]}
    )
    cloning = BC(profile, hidden=[], lr=1)
    cloning.load_pretrained()
    file.unlink()
    with pytest.raises(rlpipe.RlpipeError, match=r"as encoder\.kwargs\.pretrained"):
        cloning.load_pretrained()
    rebuilt = rebuild(describe(cloning.policy), cloning.policy.state_dict(), {})
    assert torch.equal(next(rebuilt.parameters()), model.conv1.weight)
    assert rebuilt.act(SEEN) == cloning.policy.act(SEEN)


@pytest.mark.parametrize("name", ["os.system", ["conv"]])
def test_a_checkpoint_can_name_only_a_built_in_encoder(name):
    policy = BC(PROFILE, hidden=[], lr=1).policy
    description = describe(policy)
    description["settings"]["inputs"]["name"] = name
    with pytest.raises(rlpipe.RlpipeError, match="must be"):
        rebuild(description, policy.state_dict(), {})


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("vit", {}, "encoder.name=vit must be conv, resnet18, .* or your own"),
        (None, {"depth": 2}, "encoder.kwargs.depth: .*conv takes: channels, features"),
        ("conv", {"features": 0}, "encoder.kwargs.features: .*greater than 0"),
        (dict, {}, "dict is not a subclass of torch.nn.Module"),
        (MeanColour, {"depth": 2}, "cannot build MeanColour .*depth"),
        (nn.Linear, {"in_features": 7, "out_features": 1}, r"Linear must map frames of shape \(2, 3, 9, 20\).*raised"),
        (nn.Flatten, {"start_dim": 0}, r"but it gave \(1080,\)"),
    ],
)
def test_a_wrong_encoder_is_refused_by_name(name, kwargs, message):
    with pytest.raises(rlpipe.RlpipeError, match=message):
        ObservationEncoder(with_encoder(name, **kwargs))


@pytest.mark.parametrize("algo", ["act", "diffusion", "tdmpc"])
def test_an_algorithm_with_its_own_vision_refuses_a_named_encoder(algo):
    with pytest.raises(rlpipe.RlpipeError, match=f"{algo} has a vision network of its own"):
        build_objective(compose(["task=custom", f"algo={algo}"]).algo | tiny(algo), with_encoder("conv"))
