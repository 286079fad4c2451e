"""Multilayer perceptrons and the other parts that the JAX peers share."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Network = dict[str, list[tuple[jax.Array, jax.Array]]]
Activation = Callable[[jax.Array], jax.Array]

_rng = np.random.default_rng(0)


def network(inputs: int, hidden: Sequence[int], outputs: int, *, layer_norm: bool = False) -> Network:
    def uniform(fan_in: int, *shape: int) -> np.ndarray:
        return _rng.uniform(-(fan_in**-0.5), fan_in**-0.5, shape).astype(np.float32)

    return {
        "layers": [(uniform(a, a, b), uniform(a, b)) for a, b in pairwise([inputs, *hidden, outputs])],
        "norms": [(np.ones(width, np.float32), np.zeros(width, np.float32)) for width in hidden if layer_norm],
    }


def ensemble(count: int, *sizes: Any, **options: Any) -> Any:
    """Return a list of twins, or more networks with stacked weights, from which some can be drawn."""
    members = [network(*sizes, **options) for _ in range(count)]
    return members if count == 2 else jax.tree.map(lambda *each: np.stack(each), *members)


def member(stacked: Network, place: int | jax.Array) -> Network:
    return jax.tree.map(lambda each: each[place], stacked)


def forward(net: Network, *inputs: jax.Array, activation: Activation = jax.nn.relu, norm_first: bool = False) -> Any:
    values = jnp.concatenate(inputs, -1)
    for place, (weight, bias) in enumerate(net["layers"][:-1]):
        values = values @ weight + bias
        values = values if norm_first else activation(values)
        if net["norms"]:
            values = jax.nn.standardize(values) * net["norms"][place][0] + net["norms"][place][1]
        values = activation(values) if norm_first else values
    return values @ net["layers"][-1][0] + net["layers"][-1][1]


def forward_all(members: Any, *inputs: jax.Array, **options: Any) -> jax.Array:
    """Run the networks one by one, which is faster on a CPU than `vmap` or `lax.map`."""
    if not isinstance(members, list):
        members = [member(members, place) for place in range(len(members["layers"][0][0]))]
    return jnp.stack([forward(net, *inputs, **options) for net in members])


def squashed(actor: Network, state: jax.Array, key: jax.Array, *count: int) -> tuple[jax.Array, jax.Array]:
    """Return samples of the tanh of a Gaussian, and their log-densities."""
    mean, spread = jnp.split(forward(actor, state), 2, -1)
    log_std, noise = -5 + 3.5 * (jnp.tanh(spread) + 1), jax.random.normal(key, (*count, *mean.shape))
    raw = mean + jnp.exp(log_std) * noise
    log_slope = 2 * (np.log(2) - raw - jax.nn.softplus(-2 * raw))
    return jnp.tanh(raw), (-(noise**2) / 2 - log_std - np.log(2 * np.pi) / 2 - log_slope).sum(-1, keepdims=True)
