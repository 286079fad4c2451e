"""ACT and Diffusion Policy, against their papers' formulas, and on tasks that they must learn."""

import math

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.distributions import Normal, kl_divergence

import rlpipe
from helpers import fit, point_data, roll_out, slow_but, tiny
from rlpipe.networks.act import _Layer


def build(algo, **changes):
    objective = rlpipe.make_objective(algo, rlpipe.load(point_data()), **tiny(algo) | changes).eval()
    return objective, rlpipe.load(point_data(), windows=objective.windows)[[0, 17, 19]]


def test_acts_loss_is_l1_on_real_actions_and_ten_times_the_kl():
    act, batch = build("act", latent_size=2)
    with torch.no_grad():
        act.actor.head.weight[:], act.actor.head.bias[:] = 0, 0.5
        act.actor.latent_head.weight[:], act.actor.latent_head.bias[:] = 0, torch.tensor([1, -2, 0.5, -1])
    actions = point_data()["actions"][:, 0]
    real = ((actions - actions.mean()) / actions.std())[[0, 1, 2, 3, 4, 17, 18, 19, 19]]
    divergence = kl_divergence(Normal(torch.tensor([1, -2]), torch.tensor([0.5, -1]).exp().sqrt()), Normal(0, 1))
    losses = act(batch)
    assert losses["loss_l1"].item() == pytest.approx(np.abs(real - 0.5).mean(), rel=1e-5)
    assert losses["loss_kl"].item() == pytest.approx(10 * divergence.sum().item(), rel=1e-5)
    assert act.policy(torch.zeros(2)).item() == pytest.approx(actions.mean() + 0.5 * actions.std(), rel=1e-4)


def test_padded_actions_reach_neither_the_latent_nor_the_loss():
    act, batch = build("act", latent_layers=2)
    results = []
    for padding in (0, 100):
        batch["action"][~batch["mask", "action"]] = padding
        torch.manual_seed(0)
        results.append(act(batch).to_dict())
    torch.testing.assert_close(*results)


def test_without_positions_acts_layer_is_pytorchs():
    ours, theirs = _Layer(8, 2, 16, 0, cross=True), torch.nn.TransformerDecoderLayer(8, 2, 16, 0, batch_first=True)
    theirs.self_attn, theirs.multihead_attn = ours.attention, ours.cross_attention
    theirs.linear1, theirs.linear2 = ours.feedforward[0], ours.feedforward[3]
    tokens, memory = torch.randn(2, 5, 8), torch.randn(2, 3, 8)
    zeros = torch.zeros(8)
    torch.testing.assert_close(ours(tokens, zeros, memory=(memory, zeros, None)), theirs(tokens, memory))


def kept_shares():
    """The cosine schedule's running product of 1 - beta."""
    curve = [math.cos((step / 100 + 0.008) / 1.008 * math.pi / 2) ** 2 for step in range(101)]
    return torch.tensor([max(curve[step + 1] / curve[step], 0.001) for step in range(100)]).cumprod(0)


@pytest.mark.heavy
@pytest.mark.parametrize("prediction", ["epsilon", "sample"])
def test_a_denoiser_that_knows_the_answer_has_no_loss_and_samples_it(prediction):
    for sampler, steps in (("ddpm", 100), ("ddim", 10)):
        diffusion, batch = build("diffusion", prediction=prediction, sampler=sampler, sampling_steps=steps)
        clean = diffusion.policy.to_unit(batch["action"])

        def perfect(noisy, step, condition, clean=clean):
            kept = kept_shares()[step, None, None]
            return (noisy - kept.sqrt() * clean) / (1 - kept).sqrt() if prediction == "epsilon" else clean

        assert diffusion(batch)["loss_denoising"] > 0.1
        diffusion.actor.denoise = perfect
        assert diffusion(batch)["loss_denoising"] < 1e-8
        plan = diffusion.policy.predict_chunk(batch)
        torch.testing.assert_close(plan[0], torch.tensor(point_data()["actions"][:15]), atol=0.02, rtol=0)


@pytest.mark.heavy
@pytest.mark.parametrize(("algo", "millions"), [("act", 52), ("diffusion", 263)])
def test_published_sizes(algo, millions):
    """LeRobot's models have these sizes: ACT for ALOHA, and Diffusion Policy for PushT."""
    joints = 14 if algo == "act" else 2
    observations = {"state": np.zeros((2, joints)), "images/top": np.zeros((2, 3, 8, 8), np.uint8)}
    buffer = rlpipe.load(rlpipe.Recording(source="made", observations=observations, actions=np.zeros((2, joints))))
    objective = rlpipe.make_objective(algo, buffer, pretrained=None)
    assert round(sum(weight.numel() for weight in objective.parameters()) / 1e6) == millions


@pytest.mark.heavy
@pytest.mark.parametrize("algo", slow_but(["act_small"], ["act_small", "diffusion_small"]))
def test_it_matches_an_expert(tmp_path, algo):
    data = roll_out("Point-v0", lambda observation, _: np.clip(-3 * observation[:1], -2, 2), 50)
    options = ("env.id=Point-v0", "eval.video=false", "eval.episodes=30", "train.steps=400", "algo.lr=1e-2")
    result = fit(f"algo={algo}", *options, "algo.execute=4", f"out={tmp_path}", data=rlpipe.load(data))
    assert result["eval"]["return_mean"] > data["rewards"].sum() / 50 - 1.5  # standing still is 9 below


@pytest.mark.heavy
def test_diffusion_keeps_two_ways_apart(tmp_path):
    """Half of the episodes go left and half go right, from the same state. Their mean would go nowhere."""
    actions = np.repeat([-1.0, 1.0] * 10, 4)[:, None]
    recording = rlpipe.Recording(source="made", observations=0 * actions, actions=actions, episode_lengths=[4] * 20)
    options = ("algo.horizon=4", "algo.execute=3", "algo.sampling_steps=10", "train.steps=300", "algo.lr=1e-2")
    fit("algo=diffusion_small", *options, "data.holdout=0", f"out={tmp_path}", data=rlpipe.load(recording))
    chosen = rlpipe.load_policy(tmp_path)(TensorDict(observation=torch.zeros(200, 1), batch_size=[200]))["action"]
    assert (chosen < -0.7).float().mean() > 0.3 < (chosen > 0.7).float().mean()
    assert (chosen.abs() > 0.7).float().mean() > 0.9


@pytest.mark.heavy
@pytest.mark.parametrize("algo", ["act_small", "diffusion_small"])
def test_it_learns_from_a_camera_alone(tmp_path, algo):
    """The action is the frame's colour: red for -1, and blue for 1."""
    rng = np.random.default_rng(0)
    blue = np.repeat(rng.integers(2, size=40), 3)
    frames = rng.integers(100, size=(120, 3, 16, 16), dtype=np.uint8)
    frames[np.arange(120), 2 * blue] += 150
    observations, actions = {"images/eye": frames}, 2.0 * blue[:, None] - 1
    recording = rlpipe.Recording(source="made", observations=observations, actions=actions, episode_lengths=[3] * 40)
    options = ("train.steps=150", "train.batch_size=16", "algo.lr=1e-2", "train.warmup=5", f"out={tmp_path}")
    assert fit(f"algo={algo}", *options, data=rlpipe.load(recording))["validation"]["action_error"] < 0.25
