"""IQL in JAX, with rlpipe's networks and order of updates: many updates in one `lax.scan`, on one packed table."""

import os
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import contender
import jax
import jax.numpy as jnp
import numpy as np
import optax
from contender import BATCH_SIZE, BETA, DISCOUNT, EXPECTILE, HIDDEN, LR, MAX_WEIGHT, TAU

Layers = list[tuple[jax.Array, jax.Array]]
State = tuple[Any, ...]

# The fastest of the variants tried. Critics under vmap, a flat optimiser, oneDNN and fast math gained nothing.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_experimental_ynn_fusion_type=")

OPTIMIZER = optax.adam(LR)


def network(rng: np.random.Generator, inputs: int, outputs: int) -> Layers:
    def uniform(fan_in: int, *shape: int) -> jax.Array:
        return jnp.asarray(rng.uniform(-(fan_in**-0.5), fan_in**-0.5, shape), jnp.float32)

    return [(uniform(a, a, b), uniform(a, b)) for a, b in pairwise([inputs, *HIDDEN, outputs])]


def forward(layers: Layers, values: jax.Array) -> jax.Array:
    for weight, bias in layers[:-1]:
        values = jax.nn.relu(values @ weight + bias)
    return values @ layers[-1][0] + layers[-1][1]


def twins(critics: list[Layers], values: jax.Array) -> jax.Array:
    return jnp.stack([forward(layers, values) for layers in critics])


def loss(weights: dict[str, Any], targets: list[Layers], rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    observed, acted = len(weights["value"][0][0]), len(weights["log_std"])
    both, successor, reward, terminal = jnp.split(rows, np.cumsum([observed + acted, observed, 1]), axis=1)
    state, action = both[:, :observed], both[:, observed:]
    target = jax.lax.stop_gradient(reward + DISCOUNT * (1 - terminal) * forward(weights["value"], successor))
    advantage = twins(targets, both).min(0) - forward(weights["value"], state)
    log_std = weights["log_std"].clip(-20, 2)
    deviation = (action - jnp.tanh(forward(weights["actor"], state))) * jnp.exp(-log_std)
    surprise = (deviation**2 / 2 + log_std).sum(-1, keepdims=True)
    losses = jnp.stack(
        [
            (jnp.where(advantage < 0, 1 - EXPECTILE, EXPECTILE) * advantage**2).mean(),
            ((twins(weights["critics"], both) - target) ** 2).mean(),
            (jnp.exp(BETA * jax.lax.stop_gradient(advantage)).clip(max=MAX_WEIGHT) * surprise).mean(),
        ]
    )
    return losses.sum(), losses


@partial(jax.jit, static_argnames="updates", donate_argnames="state")
def train(state: State, table: jax.Array, updates: int) -> tuple[State, jax.Array]:
    def update(state: State, index: jax.Array) -> tuple[State, jax.Array]:
        weights, targets, moments = state
        gradients, losses = jax.grad(loss, has_aux=True)(weights, targets, table[index])
        changes, moments = OPTIMIZER.update(gradients, moments)
        weights = optax.apply_updates(weights, changes)
        return (weights, optax.incremental_update(weights["critics"], targets, TAU), moments), losses

    key, draw = jax.random.split(state[0])
    learned, losses = jax.lax.scan(
        update, state[1:], jax.random.randint(draw, (updates, BATCH_SIZE), 0, len(table)), unroll=2
    )
    return (key, *learned), losses


def packed() -> tuple[jax.Array, int, int]:
    """Return the table, and the sizes of an observation and an action."""
    data = contender.read(contender.arguments().data)
    columns = ("observations", "actions", "next_observations", "rewards", "terminals")
    table = jnp.asarray(np.column_stack([data[name] for name in columns]), jnp.float32)
    return table, data["observations"].shape[1], data["actions"].shape[1]


def serve(train: Callable[..., tuple[State, jax.Array]], weights: dict[str, Any], table: jax.Array) -> None:
    state = (jax.random.key(0), weights, jax.tree.map(jnp.copy, weights["critics"]), OPTIMIZER.init(weights))

    def loop(updates: int) -> None:
        nonlocal state
        state, losses = train(state, table, updates)
        assert np.isfinite(losses).all()

    contender.serve(loop)


def main() -> None:
    (table, observed, acted), rng = packed(), np.random.default_rng(0)
    weights = {
        "value": network(rng, observed, 1),
        "critics": [network(rng, observed + acted, 1) for _ in range(2)],
        "actor": network(rng, observed, acted),
        "log_std": jnp.zeros(acted),
    }
    serve(train, weights, table)


if __name__ == "__main__":
    main()
