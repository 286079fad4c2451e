"""CQL's losses and gradients against a plain rendering of its equations, with PyTorch's distributions."""

import math

import pytest
import torch
from torch.distributions import Independent, Normal, TanhTransform, TransformedDistribution

import rlpipe

SAMPLES = 3
ANTMAZE = {"target_gap": 0.8, "gap_floor": 1.5, "backup_samples": 4, "reward_scale": 10.0, "reward_shift": -5.0}


def draw(actor, state, count):
    mean, spread = actor.net(state).chunk(2, -1)
    normal = Normal(mean, (-5 + 3.5 * (spread.tanh() + 1)).exp())
    squashed = Independent(TransformedDistribution(normal, TanhTransform(cache_size=1)), 1)
    actions = squashed.rsample(count)
    return actions, squashed.log_prob(actions)


def oracle(cql, batch, target_gap=None, gap_floor=-math.inf, backup_samples=1, reward_scale=1, reward_shift=0):
    state, next_state = (cql.policy.normalize(batch[key]) for key in ("observation", ("next", "observation")))
    with torch.no_grad():
        next_actions, _ = draw(cql.actor, next_state, [backup_samples])
        backups = [torch.minimum(*cql.critic_target(next_state, action)) for action in next_actions]
        future = torch.stack(backups).max(0).values * ~batch["next", "terminal"]
        target = (reward_scale * batch["next", "reward"] + reward_shift + 0.99 * future)[:, 0]
        proposals = [*zip(*draw(cql.actor, state, [SAMPLES]), strict=True)]
        proposals += zip(*draw(cql.actor, next_state, [SAMPLES]), strict=True)
        proposals += [(action, math.log(1 / 4)) for action in torch.empty(SAMPLES, len(state), 2).uniform_(-1, 1)]
    critic_loss = multiplier_loss = 0
    for critic in range(2):
        q = cql.critic(state, cql.policy.to_unit(batch["action"]))[critic, :, 0]
        weighted = sum((cql.critic(state, action)[critic, :, 0] - density).exp() for action, density in proposals)
        gap = (weighted.log() - q).clamp(min=gap_floor).mean()
        if target_gap is not None:
            multiplier_loss -= cql.log_multiplier.exp() * 10 * (gap.detach() - target_gap) / 2
            gap = math.e * (gap - target_gap)
        critic_loss += (q - target).square().mean() + 10 * gap
    action, density = draw(cql.actor, state, [])
    actor_loss = (0.5 * density - torch.minimum(*cql.critic(state, action))[:, 0]).mean()
    return critic_loss + multiplier_loss, actor_loss - (cql.log_temperature * (density.detach() - 2)).mean()


@pytest.mark.parametrize("changes", [{}, ANTMAZE], ids=["gym", "antmaze"])
def test_losses_and_gradients_match(changes):
    rows = {"observations": torch.randn(16, 3), "next_observations": torch.randn(16, 3), "rewards": torch.rand(16)}
    rows |= {"actions": 70 + 5 * torch.randn(16, 2), "terminals": torch.rand(16) < 0.3}
    buffer = rlpipe.load({name: values.numpy() for name, values in rows.items()})
    sizes = {"hidden": [8], "actor_hidden": [8], "action_samples": SAMPLES, "temperature": 0.5}
    cql, batch = rlpipe.make_objective("cql", buffer, **sizes, **changes), buffer[:]
    for network in (cql.critic, cql.critic_target):
        network.net.head.weight.data.normal_()

    torch.manual_seed(1)
    expected = oracle(cql, batch, **changes)
    torch.manual_seed(1)
    for stage, wanted in zip(cql.stages(), expected, strict=False):
        loss = sum(value for name, value in stage.evaluate(batch).items() if name.startswith("loss"))
        stepped = [tensor for owner in stage.groups for tensor in getattr(owner, "parameters", [owner].copy)()]
        found = [(value, torch.autograd.grad(value, stepped)) for value in (loss, wanted)]
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
