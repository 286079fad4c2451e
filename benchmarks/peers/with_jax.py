"""Train one of `jax_algorithms`: many updates in one `lax.scan`, on one packed table."""

import os
from functools import partial
from typing import Any

import contender
import jax
import jax.numpy as jnp
import jax_algorithms
import numpy as np
import optax
from contender import DISCOUNT, LR, TAU
from jax_algorithms import Algorithm, Batch

State = tuple[Any, Any, list[Any]]
"""The weights, the target networks, and each stage's moments."""

# A flat optimiser, oneDNN and fast math gained nothing.
OPTIMIZER = optax.adam(LR)
SUBGOAL_STEPS = 25


class Table:
    def __init__(self, data: dict[str, np.ndarray]) -> None:
        columns = {
            "state": data["observations"],
            "action": data["actions"],
            "next": data["next_observations"],
            "next_action": np.roll(data["actions"], -1, 0),
            "reward": data["rewards"][:, None],
            "terminal": data["terminals"][:, None],
        }
        self.widths = {name: column.shape[1] for name, column in columns.items()}
        lasts = np.flatnonzero(data["terminals"] | data["timeouts"])
        ends = lasts[lasts.searchsorted(np.arange(len(data["rewards"])))]
        self.arrays = jnp.asarray(np.hstack(list(columns.values())), jnp.float32), jnp.asarray(ends, jnp.int32)

    def sample(self, arrays: tuple[jax.Array, jax.Array], key: jax.Array, size: int, *, goals: bool) -> Batch:
        (rows, ends), keys = arrays, jax.random.split(key)
        index = jax.random.randint(keys[0], (size,), 0, len(rows))
        batch = dict(zip(self.widths, jnp.split(rows[index], np.cumsum([*self.widths.values()])[:-1], 1), strict=True))
        if not goals:
            return batch
        end, (kind, geometric, other, ahead) = ends[index], jax.random.uniform(keys[1], (4, size))
        later = jnp.minimum(index + 1 + (jnp.log1p(-geometric) / np.log(DISCOUNT)).astype(int), end)
        goal = jnp.where(kind < 0.2, index, jnp.where(kind < 0.7, later, (other * len(rows)).astype(int)))
        near, far = jnp.minimum(index + SUBGOAL_STEPS, end), index + jnp.ceil(ahead * (end - index)).astype(int)
        places = {"goal": goal, "near": near, "far": far, "subgoal": jnp.minimum(near, far)}
        found = {name: rows[place, : self.widths["state"]] for name, place in places.items()}
        return batch | found | {"reached": (goal == index)[:, None]}


def update(algorithm: Algorithm, state: State, batch: Batch, key: jax.Array, *, whole: bool) -> tuple[State, Any]:
    """Take the first stage's step. With `whole`, also take the others' and move the targets."""
    (weights, targets, moments), total = state, 0.0
    moments = list(moments)
    for number, (loss, names) in enumerate(algorithm.stages if whole else algorithm.stages[:1]):
        own, others = {name: weights[name] for name in names}, (targets, batch, jax.random.fold_in(key, number))
        value, gradients = jax.value_and_grad(lambda own: loss(weights | own, *others))(own)  # noqa: B023
        changes, moments[number] = OPTIMIZER.update(gradients, moments[number])
        weights, total = weights | optax.apply_updates(own, changes), total + value
    if whole:
        targets = optax.incremental_update({name: weights[name] for name in targets}, targets, TAU)
    return (weights, targets, moments), total


def main() -> None:
    args = contender.arguments()
    os.environ["XLA_FLAGS"] = args.xla_flags
    work, table = contender.WORK[args.algo], Table(contender.read(args.data))
    algorithm = getattr(jax_algorithms, args.algo)(table.widths["state"], table.widths["action"], work.hidden)

    @partial(jax.jit, static_argnames="periods", donate_argnames="state")
    def train(state: State, arrays: Any, seed: int, periods: int) -> tuple[State, jax.Array]:
        def period(state: State, keys: jax.Array) -> tuple[State, jax.Array]:
            for place, (draw, noise) in enumerate(keys, start=1):
                batch = table.sample(arrays, draw, work.batch_size, goals=algorithm.goals)
                state, loss = update(algorithm, state, batch, noise, whole=place == algorithm.delay)
            return state, loss

        keys = jax.random.split(jax.random.key(seed), (periods, algorithm.delay, 2))
        return jax.lax.scan(period, state, keys, unroll=2 if args.algo == "iql" else 1)  # only IQL gains

    weights = jax.tree.map(jnp.asarray, algorithm.weights)
    targets = {name: jax.tree.map(jnp.copy, weights[name]) for name in algorithm.tracked}
    moments = [OPTIMIZER.init({name: weights[name] for name in names}) for _, names in algorithm.stages]
    state, seeds = (weights, targets, moments), iter(range(10**9))

    def loop(updates: int) -> None:
        nonlocal state
        state, losses = train(state, table.arrays, next(seeds), max(1, updates // algorithm.delay))
        assert np.isfinite(losses).all()

    contender.serve(loop)


if __name__ == "__main__":
    main()
