"""rlpipe's algorithms in JAX, with its networks and its order of updates.

Each function takes the sizes of an observation, an action and the hidden layers.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from contender import BETA, DISCOUNT, EXPECTILE, MAX_WEIGHT
from jax.lax import stop_gradient
from jax_networks import ensemble, forward, forward_all, member, network, squashed

Weights = dict[str, Any]
Batch = dict[str, jax.Array]
Loss = Callable[[Weights, Weights, Batch, jax.Array], jax.Array]
"""Takes the weights, the target networks, a batch and a random key."""

gelu = partial(forward, activation=jax.nn.gelu)  # its default is the approximate one, which is the faster
gelu_all = partial(forward_all, activation=jax.nn.gelu)


class Algorithm(NamedTuple):
    weights: Weights
    tracked: tuple[str, ...]
    stages: list[tuple[Loss, tuple[str, ...]]]
    """Each loss, with the names of the weights that it steps."""
    delay: int = 1
    """The later stages and the targets move once in so many updates."""
    goals: bool = False


def td_target(batch: Batch, next_value: jax.Array) -> jax.Array:
    return stop_gradient(batch["reward"] + DISCOUNT * (1 - batch["terminal"]) * next_value)


def advantage_weights(advantage: jax.Array) -> jax.Array:
    return jnp.exp(BETA * stop_gradient(advantage)).clip(max=MAX_WEIGHT)


def smoothed(actor: Any, state: jax.Array, key: jax.Array) -> jax.Array:
    action = jnp.tanh(forward(actor, state))
    return (action + (0.2 * jax.random.normal(key, action.shape)).clip(-0.5, 0.5)).clip(-1, 1)


def iql(observed: int, acted: int, hidden: Sequence[int]) -> Algorithm:
    def losses(weights: Weights, targets: Weights, batch: Batch, _: jax.Array) -> jax.Array:
        state, action, log_std = batch["state"], batch["action"], weights["log_std"].clip(-20, 2)
        target = td_target(batch, forward(weights["value"], batch["next"]))
        advantage = forward_all(targets["critics"], state, action).min(0) - forward(weights["value"], state)
        deviation = (action - jnp.tanh(forward(weights["actor"], state))) * jnp.exp(-log_std)
        return (
            (jnp.where(advantage < 0, 1 - EXPECTILE, EXPECTILE) * advantage**2).mean()
            + ((forward_all(weights["critics"], state, action) - target) ** 2).mean()
            + (advantage_weights(advantage) * (deviation**2 / 2 + log_std).sum(-1, keepdims=True)).mean()
        )

    weights = {
        "value": network(observed, hidden, 1),
        "critics": ensemble(2, observed + acted, hidden, 1),
        "actor": network(observed, hidden, acted),
        "log_std": np.zeros(acted, np.float32),
    }
    return Algorithm(weights, ("critics",), [(losses, tuple(weights))])


def td3_bc(observed: int, acted: int, hidden: Sequence[int]) -> Algorithm:
    def critic_loss(weights: Weights, targets: Weights, batch: Batch, key: jax.Array) -> jax.Array:
        next_q = forward_all(targets["critics"], batch["next"], smoothed(targets["actor"], batch["next"], key))
        q = forward_all(weights["critics"], batch["state"], batch["action"])
        return ((q - td_target(batch, next_q.min(0))) ** 2).sum(0).mean()

    def actor_loss(weights: Weights, _: Weights, batch: Batch, __: jax.Array) -> jax.Array:
        chosen = jnp.tanh(forward(weights["actor"], batch["state"]))
        q = forward(weights["critics"][0], batch["state"], chosen)
        return -2.5 * q.mean() / stop_gradient(abs(q).mean()) + ((chosen - batch["action"]) ** 2).mean()

    weights = {"critics": ensemble(2, observed + acted, hidden, 1), "actor": network(observed, hidden, acted)}
    return Algorithm(weights, tuple(weights), [(critic_loss, ("critics",)), (actor_loss, ("actor",))], delay=2)


def rebrac(observed: int, acted: int, hidden: Sequence[int]) -> Algorithm:
    def critic_loss(weights: Weights, targets: Weights, batch: Batch, key: jax.Array) -> jax.Array:
        next_action = smoothed(targets["actor"], batch["next"], key)
        distance = ((next_action - batch["next_action"]) ** 2).sum(-1, keepdims=True)
        next_value = forward_all(targets["critics"], batch["next"], next_action).min(0) - 0.01 * distance
        q = forward_all(weights["critics"], batch["state"], batch["action"])
        return ((q - td_target(batch, next_value)) ** 2).sum(0).mean()

    def actor_loss(weights: Weights, _: Weights, batch: Batch, __: jax.Array) -> jax.Array:
        chosen = jnp.tanh(forward(weights["actor"], batch["state"]))
        q = forward_all(weights["critics"], batch["state"], chosen).min(0)
        return 0.01 * ((chosen - batch["action"]) ** 2).sum(-1).mean() - q.mean() / stop_gradient(abs(q).mean())

    critics = ensemble(2, observed + acted, hidden, 1, layer_norm=True)
    weights = {"critics": critics, "actor": network(observed, hidden, acted)}
    return Algorithm(weights, tuple(weights), [(critic_loss, ("critics",)), (actor_loss, ("actor",))], delay=2)


def _soft(acted: int, critics: Any, actor: Any, critic_loss: Loss, value: Callable[..., jax.Array]) -> Algorithm:
    """Return SAC, with the given loss for its critics and the given `value` of the actor's actions."""

    def actor_loss(weights: Weights, _: Weights, batch: Batch, key: jax.Array) -> jax.Array:
        action, log_density = squashed(weights["actor"], batch["state"], key)
        temperature, entropy = jnp.exp(weights["log_temperature"]), -log_density.mean()
        q = value(weights["critics"], batch["state"], action).mean()
        return -stop_gradient(temperature) * entropy - q + temperature * (stop_gradient(entropy) + acted)

    weights = {"critics": critics, "actor": actor, "log_temperature": np.float32(0)}
    return Algorithm(weights, ("critics",), [(critic_loss, ("critics",)), (actor_loss, ("actor", "log_temperature"))])


def cql(observed: int, acted: int, hidden: Sequence[int], samples: int = 10) -> Algorithm:
    def critic_loss(weights: Weights, targets: Weights, batch: Batch, key: jax.Array) -> jax.Array:
        state, keys = batch["state"], jax.random.split(key, 4)
        next_action, _ = squashed(weights["actor"], batch["next"], keys[0])
        target = td_target(batch, forward_all(targets["critics"], batch["next"], next_action).min(0))
        here, here_density = squashed(weights["actor"], state, keys[1], samples)
        there, there_density = squashed(weights["actor"], batch["next"], keys[2], samples)
        uniform = jax.random.uniform(keys[3], here.shape, minval=-1)
        actions = jnp.concatenate([batch["action"][None], here, there, uniform])
        densities = jnp.concatenate([here_density, there_density, jnp.full_like(here_density, acted * np.log(0.5))])
        values = forward_all(weights["critics"], jnp.tile(state, (len(actions), 1)), actions.reshape(-1, acted))
        values = values.reshape(2, len(actions), -1, 1)
        gap = (jax.nn.logsumexp(values[:, 1:] - densities, 1) - values[:, 0]).mean()
        return ((values[:, 0] - target) ** 2).sum(0).mean() + 20 * gap

    critics, actor = ensemble(2, observed + acted, hidden, 1), network(observed, hidden, 2 * acted)
    return _soft(acted, critics, actor, critic_loss, lambda *inputs: forward_all(*inputs).min(0))


def rlpd(observed: int, acted: int, hidden: Sequence[int], count: int = 10) -> Algorithm:
    values = partial(forward_all, norm_first=True)

    def critic_loss(weights: Weights, targets: Weights, batch: Batch, key: jax.Array) -> jax.Array:
        noise, choice = jax.random.split(key)
        next_action, log_density = squashed(weights["actor"], batch["next"], noise)
        chosen = jax.random.choice(choice, count, (2,), replace=False)
        members = [member(targets["critics"], place) for place in chosen]
        next_q = values(members, batch["next"], next_action).min(0)
        target = td_target(batch, next_q - jnp.exp(weights["log_temperature"]) * log_density)
        return ((values(weights["critics"], batch["state"], batch["action"]) - target) ** 2).mean()

    critics = ensemble(count, observed + acted, hidden, 1, layer_norm=True)
    return _soft(acted, critics, network(observed, hidden, 2 * acted), critic_loss, values)


def fql(observed: int, acted: int, hidden: Sequence[int], flow_steps: int = 10) -> Algorithm:
    def critic_loss(weights: Weights, targets: Weights, batch: Batch, key: jax.Array) -> jax.Array:
        following = gelu(weights["actor"], batch["next"], jax.random.normal(key, batch["action"].shape))
        target = td_target(batch, gelu_all(targets["critics"], batch["next"], following.clip(-1, 1)).mean(0))
        return ((gelu_all(weights["critics"], batch["state"], batch["action"]) - target) ** 2).mean()

    def actor_losses(weights: Weights, _: Weights, batch: Batch, key: jax.Array) -> jax.Array:
        state, action, keys = batch["state"], batch["action"], jax.random.split(key)
        start, noise = jax.random.normal(keys[0], (2, *action.shape))
        time, imitated = jax.random.uniform(keys[1], batch["reward"].shape), noise
        for step in range(flow_steps):
            velocity = gelu(stop_gradient(weights["flow"]), state, imitated, jnp.full_like(time, step / flow_steps))
            imitated += velocity / flow_steps
        chosen = gelu(weights["actor"], state, noise)
        return (
            ((gelu(weights["flow"], state, start + time * (action - start), time) - (action - start)) ** 2).mean()
            + 10 * ((chosen - imitated.clip(-1, 1)) ** 2).mean()
            - gelu_all(weights["critics"], state, chosen.clip(-1, 1)).mean()
        )

    weights = {
        "critics": ensemble(2, observed + acted, hidden, 1, layer_norm=True),
        "flow": network(observed + acted + 1, hidden, acted),
        "actor": network(observed + acted, hidden, acted),
    }
    return Algorithm(weights, ("critics",), [(critic_loss, ("critics",)), (actor_losses, ("flow", "actor"))])


def hiql(observed: int, acted: int, hidden: Sequence[int], goal_size: int = 10) -> Algorithm:
    def represent(net: Weights, state: jax.Array, goal: jax.Array) -> jax.Array:
        values = gelu(net["representation"], state, goal)
        return values * jax.lax.rsqrt((values**2).mean(-1, keepdims=True) + 1e-12)

    def value(net: Weights, state: jax.Array, goal: jax.Array) -> jax.Array:
        return gelu_all(net["twins"], state, represent(net, state, goal))

    def losses(weights: Weights, targets: Weights, batch: Batch, _: jax.Array) -> jax.Array:
        state, successor, goal, near, far, subgoal = (
            batch[name] for name in ("state", "next", "goal", "near", "far", "subgoal")
        )
        old = value(targets["value"], jnp.vstack([successor, state]), jnp.vstack([goal, goal]))
        next_values, old_values = jnp.split(old, 2, 1)
        wanted = (DISCOUNT * next_values - 1) * ~batch["reached"]
        is_better = wanted.min(0) >= old_values.mean(0)
        fixed, starts = stop_gradient(weights["value"]), jnp.vstack([state, successor, state, subgoal, state])
        ends = represent(fixed, starts, jnp.vstack([near, near, far, far, subgoal]))
        compared = jnp.split(gelu_all(fixed["twins"], starts[: -len(state)], ends[: -len(state)]).mean(0), 4)
        low_gain, high_gain = compared[1] - compared[0], compared[3] - compared[2]
        errors = ((wanted - value(weights["value"], state, goal)) ** 2).sum(0)
        low = gelu(weights["low"], state, ends[: len(state)]) - batch["action"]
        high = gelu(weights["high"], state, far) - ends[-len(state) :]
        return (
            (jnp.where(is_better, EXPECTILE, 1 - EXPECTILE) * errors).mean()
            + (advantage_weights(low_gain) * (low**2).sum(-1, keepdims=True) / 2).mean()
            + (advantage_weights(high_gain) * (high**2).sum(-1, keepdims=True) / 2).mean()
        )

    weights = {
        "value": {
            "representation": network(2 * observed, hidden, goal_size, layer_norm=True),
            "twins": ensemble(2, observed + goal_size, hidden, 1, layer_norm=True),
        },
        "low": network(observed + goal_size, hidden, acted),
        "high": network(2 * observed, hidden, goal_size),
    }
    return Algorithm(weights, ("value",), [(losses, tuple(weights))], goals=True)
