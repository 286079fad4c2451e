"""Measure a data set for its objective, and check that it fits the environment."""

import logging
from typing import Any

import gymnasium
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from rlpipe import schema
from rlpipe.buffers.table import Table
from rlpipe.errors import DataError, RlpipeError
from rlpipe.policies.profile import Profile

log = logging.getLogger(__name__)

Bound = float | list[float] | None


def profile_of(table: Table, env: gymnasium.Env | None = None, low: Bound = None, high: Bound = None) -> Profile:
    """Action bounds come from `low` and `high`, or else the environment, or else the data."""
    observations, actions = table.columns[schema.OBSERVATION], table.columns[schema.ACTION]
    space = None if env is None else env.action_space
    discrete = not actions.is_floating_point() if space is None else isinstance(space, Discrete)
    if env is not None:
        action_shape = () if actions.shape[1:].numel() == 1 and discrete else actions.shape[1:]
        require_fit(env, observations.shape[1:], action_shape, table.source)

    action_fields: dict[str, Any] = {}
    if discrete:
        action_fields["action_count"] = _action_count(actions, space, table.source)
    else:
        action_fields["action_low"], action_fields["action_high"] = _bounds(actions, space, low, high, table.source)
    std, mean = torch.std_mean(observations, dim=0, correction=0)
    returns = table.returns() if schema.REWARD in table.columns else None
    return Profile(
        observation_mean=mean,
        observation_std=std,
        return_span=None if returns is None else float(returns.max() - returns.min()),
        fps=float(fps) if env is not None and (fps := env.metadata.get("render_fps")) else None,
        **action_fields,
    )


def require_fit(env: gymnasium.Env, observation: tuple[int, ...], action: tuple[int, ...], source: str) -> None:
    """Check the shapes of one observation and one action. A discrete action has the shape ()."""
    name = env.spec.id if env.spec else str(env)
    for what, shape, space in (
        ("observations", observation, env.observation_space),
        ("actions", action, env.action_space),
    ):
        if not (isinstance(space, Box) or (what == "actions" and isinstance(space, Discrete) and space.start == 0)):
            raise RlpipeError(f"{name} has {what} in {space}. rlpipe needs a Box or, for actions, a Discrete from 0")
        if tuple(shape) != space.shape:
            given = f"have shape {tuple(shape)}" if shape else "are discrete"
            wanted = f"shape {space.shape}" if space.shape else str(space)
            raise DataError(f"{source} does not fit the environment {name}: its {what} {given}, and {name}'s {wanted}")


def _action_count(actions: Tensor, space: gymnasium.Space | None, source: str) -> int:
    count = int(space.n) if isinstance(space, Discrete) else max(int(actions.max()) + 1, 1)
    actions = actions.flatten()
    if len(rows := ((actions < 0) | (actions >= count) | (actions % 1 != 0)).nonzero()):
        row = int(rows[0])
        raise DataError(
            f"{source}: discrete actions must be whole numbers from 0 to {count - 1}, "
            f"but row {row} holds {actions[row]:g}"
        )
    return count


def _bounds(actions: Tensor, space: gymnasium.Space | None, low: Bound, high: Bound, source: str) -> list[Tensor]:
    extremes = actions.aminmax(dim=0)
    bounds = []
    for side, given, bound in zip(("low", "high"), (low, high), extremes, strict=True):
        if given is not None:
            if isinstance(given, list) and len(given) != bound.numel():
                raise RlpipeError(f"action.{side} has {len(given)} values, but an action has {bound.numel()}")
            bound = torch.tensor(given).expand(bound.numel()).reshape(bound.shape)
        elif space is not None:
            declared = torch.tensor(getattr(space, side), dtype=torch.float32)
            bound = declared.where(declared.isfinite(), bound)
        bounds.append(bound)
    if (bounds[0] > bounds[1]).any():
        raise RlpipeError(f"action.low {bounds[0].tolist()} lies above action.high {bounds[1].tolist()}")
    warn_if_out_of_bounds(actions, *bounds, source=source)
    return bounds


def warn_if_out_of_bounds(actions: Tensor, low: Tensor, high: Tensor, *, source: str) -> None:
    slack = 1e-3 * (high - low)
    if share := float(((actions < low - slack) | (actions > high + slack)).flatten(1).any(1).float().mean()):
        log.warning(
            "%s: %.3g%% of the actions lie outside the policy's bounds of %g to %g, so it cannot repeat them",
            *(source, 100 * share, low.min(), high.max()),
        )
