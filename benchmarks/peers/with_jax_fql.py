"""FQL in JAX, with rlpipe's networks and order of updates: many updates in one `lax.scan`, on one packed table."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from contender import ALPHA, BATCH_SIZE, DISCOUNT, FLOW_STEPS, HIDDEN, TAU
from with_jax import OPTIMIZER, Layers, State, network, packed, serve


def forward(layers: Layers, *inputs: jax.Array, norms: Layers | None = None) -> jax.Array:
    values = jnp.concatenate(inputs, -1)
    for place, (weight, bias) in enumerate(layers[:-1]):
        values = jax.nn.gelu(values @ weight + bias)  # its default is the approximate one, which is the faster
        if norms:
            values = jax.nn.standardize(values) * norms[place][0] + norms[place][1]
    return values @ layers[-1][0] + layers[-1][1]


def twins(critics: list[tuple[Layers, Layers]], state: jax.Array, action: jax.Array) -> jax.Array:
    return jnp.stack([forward(layers, state, action, norms=norms) for layers, norms in critics])


def loss(weights: dict[str, Any], targets: Any, rows: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    acted = len(weights["actor"][-1][1])
    observed = len(weights["actor"][0][0]) - acted
    state, action, successor, reward, terminal = jnp.split(rows, np.cumsum([observed, acted, observed, 1]), axis=1)
    next_noise, start, noise = jax.random.normal(key, (3, *action.shape))
    time, fixed = jax.random.uniform(jax.random.fold_in(key, 1), reward.shape), jax.lax.stop_gradient(weights)
    next_value = twins(targets, successor, forward(fixed["actor"], successor, next_noise).clip(-1, 1)).mean(0)
    imitated = noise
    for step in range(FLOW_STEPS):
        imitated += forward(fixed["flow"], state, imitated, jnp.full_like(time, step / FLOW_STEPS)) / FLOW_STEPS
    chosen = forward(weights["actor"], state, noise)
    losses = jnp.stack(
        [
            ((twins(weights["critics"], state, action) - reward - DISCOUNT * (1 - terminal) * next_value) ** 2).mean(),
            ((forward(weights["flow"], state, start + time * (action - start), time) - (action - start)) ** 2).mean(),
            ALPHA * ((chosen - imitated.clip(-1, 1)) ** 2).mean(),
            -twins(fixed["critics"], state, chosen.clip(-1, 1)).mean(),
        ]
    )
    return losses.sum(), losses


@partial(jax.jit, static_argnames="updates", donate_argnames="state")
def train(state: State, table: jax.Array, updates: int) -> tuple[State, jax.Array]:
    def update(state: State, key: jax.Array) -> tuple[State, jax.Array]:
        weights, targets, moments = state
        draw, key = jax.random.split(key)
        rows = table[jax.random.randint(draw, (BATCH_SIZE,), 0, len(table))]
        gradients, losses = jax.grad(loss, has_aux=True)(weights, targets, rows, key)
        changes, moments = OPTIMIZER.update(gradients, moments)
        weights = optax.apply_updates(weights, changes)
        return (weights, optax.incremental_update(weights["critics"], targets, TAU), moments), losses

    keys = jax.random.split(state[0], updates + 1)
    learned, losses = jax.lax.scan(update, state[1:], keys[1:])
    return (keys[0], *learned), losses


def main() -> None:
    (table, observed, acted), rng = packed(), np.random.default_rng(0)
    weights = {
        "critics": [
            (network(rng, observed + acted, 1), [(jnp.ones(width), jnp.zeros(width)) for width in HIDDEN])
            for _ in range(2)
        ],
        "flow": network(rng, observed + acted + 1, acted),
        "actor": network(rng, observed + acted, acted),
    }
    serve(train, weights, table)


if __name__ == "__main__":
    main()
