import pytest
import torch
from safetensors.torch import save_file
from torchvision.models import resnet18

import rlpipe
from helpers import fit, learned, metrics
from recordings import write_aloha
from rlpipe.networks.vision import Backbone, crop, spatial_softmax


@pytest.fixture(scope="module")
def resnet():
    torch.manual_seed(0)
    model = resnet18()
    model(torch.rand(4, 3, 32, 32))  # gives batch norm some statistics
    return model.eval()


@pytest.mark.parametrize(("name", "save"), [("weights.pth", torch.save), ("weights.safetensors", save_file)])
def test_a_pretrained_backbone_is_torchvisions_resnet(resnet, tmp_path, name, save):
    save(resnet.state_dict(), tmp_path / name)
    backbone, frames = Backbone([2, 2, 2, 2], imagenet=True).train(), torch.rand(2, 3, 64, 96)
    backbone.load_pretrained(str(tmp_path / name))
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    expected = torch.nn.Sequential(*list(resnet.children())[:-2])((frames - mean) / std)
    torch.testing.assert_close(backbone(frames), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("imagenet", [False, True])
def test_a_backbone_has_the_gradients_of_torchvisions_own_forward_pass(imagenet):
    torch.manual_seed(0)
    backbone, frames = Backbone([2, 1], imagenet=imagenet).double(), torch.rand(2, 3, 20, 28, dtype=torch.float64)
    for statistics in backbone.resnet.buffers():
        statistics.uniform_(0.5, 1.5)
    both = backbone(frames), backbone.resnet((frames - backbone.mean) / backbone.std)
    torch.testing.assert_close(
        *([maps, *torch.autograd.grad(maps.sin().sum(), backbone.parameters())] for maps in both)
    )


@pytest.mark.heavy
@pytest.mark.parametrize("algo", ["act", "diffusion"])
def test_a_run_starts_from_the_weights_at_their_own_rate_and_resumes_without_them(resnet, tmp_path, algo):
    torch.save(resnet.state_dict(), file := tmp_path / "weights.pth")
    options = (f"algo={algo}", f"data.path={write_aloha(tmp_path / 'data')}", "train.steps=2", "train.batch_size=2")
    options += (f"algo.pretrained={file}", "algo.blocks=[2]", "algo.backbone_lr=0")
    fit(*options, f"out={tmp_path / 'run'}")
    file.unlink()
    rlpipe.fit(f"resume={tmp_path / 'run'}", "train.steps=3")
    fit(*options, f"init={tmp_path / 'run'}", f"out={tmp_path / 'tuned'}")
    assert torch.equal(
        learned(tmp_path / "tuned")["objective"]["actor.backbone.resnet.conv1.weight"], resnet.conv1.weight
    )
    line = metrics(tmp_path / "tuned")[0]
    assert line["lr/actor.backbone"] == 0 < line["lr/actor"]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("source", "message"),
    [("timm/resnet18.a1_in1k", "RLPIPE_OFFLINE forbids"), ("absent.pth", "cannot get"), (__file__, "does not hold")],
    ids=["hub", "absent", "other"],
)
def test_weights_that_cannot_be_had_are_an_error(tmp_path, source, message):
    options = ("algo=act", f"data.path={write_aloha(tmp_path / 'data')}", "algo.blocks=[2]", f"out={tmp_path / 'run'}")
    with pytest.raises(rlpipe.RlpipeError, match=message):
        fit(*options, f"algo.pretrained='{source}'")
    assert not (tmp_path / "run").exists()


def test_spatial_softmax_finds_a_peak():
    maps = torch.zeros(1, 2, 3, 5)
    maps[0, 0, 0, 3] = 100
    torch.testing.assert_close(spatial_softmax(maps), torch.tensor([[[0.5, -1], [0, 0]]]))


def test_crops_are_central_or_reach_every_place():
    frames = torch.arange(16.0).reshape(4, 4).expand(200, 3, 4, 4)
    assert crop(frames, 0.5, at_random=False)[0, 0].tolist() == [[5, 6], [9, 10]]
    crops = crop(frames, 0.5, at_random=True)
    assert set(crops[:, 0, 0, 0].tolist()) == {0, 1, 2, 4, 5, 6, 8, 9, 10}
    assert (crops - crops[:, :1, :1, :1] == torch.tensor([[0, 1], [4, 5]])).all()
