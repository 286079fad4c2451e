"""Measure a data set or an environment for an objective, and check that the two fit."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from rlpipe import schema
from rlpipe.buffers.table import Table
from rlpipe.buffers.transforms import as_written
from rlpipe.coding import Coding
from rlpipe.data.statistics import Statistics
from rlpipe.envs.observing import offered_by, require_fit, robot_in
from rlpipe.envs.spaces import is_frame
from rlpipe.errors import DataError, RlpipeError
from rlpipe.images import ImageSize, choose_cameras, target_size
from rlpipe.policies.profile import Camera, Profile
from rlpipe.schema import Key

log = logging.getLogger(__name__)

Bound = float | list[float] | None

_RENDERED_SIDE = 84


def profile_of_tables(
    tables: Iterable[Table], env: gymnasium.Env | None, *, first_held_out: bool = False, **options: Any
) -> Profile:
    """Return what `profile_of` would give for all the rows, holding one table at a time."""
    profile, rows, returns = None, 0, torch.empty(0)
    for table in tables:
        own = profile_of(table, env, **options)
        rows += 0 if first_held_out and profile is None else len(table)
        if own.return_span is not None:
            returns = torch.stack(torch.cat([returns, table.returns()]).aminmax())
        profile = own if profile is None else _merged(profile, own, len(table) / rows)
        del table
    assert profile is not None
    return replace(profile, **_return_fields(returns))


def _return_fields(returns: Tensor) -> dict[str, Any]:
    if not len(returns):
        return {"return_span": None, "best_return": None}
    return {"return_span": float(returns.max() - returns.min()), "best_return": float(returns.max())}


def _merged(old: Profile, new: Profile, share: float) -> Profile:
    """`share` is the new rows' share of all."""
    fields: dict[str, Any] = {}
    if old.action_count:
        fields["action_count"] = max(old.action_count, new.action_count or 0)
        fields["logged_actions"] = sorted({*(old.logged_actions or ()), *(new.logged_actions or ())})
    for kind in ("observation", *["action"] * (old.action_count is None)):
        before, after = (
            Statistics(*(getattr(each, f"{kind}_{name}") for name in Statistics._fields)) for each in (old, new)
        )
        fields |= before.merged(after, share).named(kind)
    if old.recorded_actions is not None and new.recorded_actions is not None:
        fields["recorded_actions"] = torch.stack(torch.cat([old.recorded_actions, new.recorded_actions]).aminmax(dim=0))
    fields["info_ranges"] = {
        key: torch.stack(torch.cat([bounds, new.info_ranges[key]]).aminmax(dim=0))
        for key, bounds in old.info_ranges.items()
        if key in new.info_ranges and new.info_ranges[key].shape == bounds.shape
    }
    return replace(old, **fields)


def profile_of(
    table: Table,
    env: gymnasium.Env | None = None,
    low: Bound = None,
    high: Bound = None,
    count: int | None = None,
    *,
    images: bool = True,
    cameras: Sequence[str] | None = None,
    untrained: Tensor | None = None,
) -> Profile:
    """Describe a table for an objective, and check that it fits the environment.

    Action bounds, or the `count` of choices, are the given ones, or else the environment's, or else the data's.
    The `untrained` episodes stay out of the statistics of observations and actions.
    """
    chosen = choose_cameras(table.cameras, cameras if images else [], table.source)
    seen = {
        name: Camera((frames.pixels.shape[2], frames.pixels.shape[3]), frames.recorded_size)
        for name, frames in table.cameras.items()
        if name in chosen
    }
    optional = [name for name in seen if schema.mask_key(schema.camera_key(name)) in table.columns]
    keys = _vector_keys(table.final_observations, bool(seen))
    vectors = {key: tuple(table.columns[key].shape[1:]) for key in keys}
    if keys == [schema.OBSERVATION]:
        observations = table.columns[schema.OBSERVATION]
    else:
        observations = torch.cat([torch.empty(len(table), 0), *(table.columns[key].flatten(1) for key in keys)], dim=1)
    trained: Any = slice(None)
    if untrained is not None and len(untrained):
        trained = ~torch.isin(table.columns[schema.EPISODE], untrained)

    actions, space = table.columns[schema.ACTION], None if env is None else env.action_space
    coding, roles = Coding.of(table.metadata), table.metadata.get("columns")
    has_mask = schema.ACTION_MASK in table.columns and bool(
        coding or (isinstance(roles, Mapping) and "action_mask" in roles)
    )
    if coding and coding.labels and space is None:
        count = count or len(coding.labels)
    elif has_mask and space is None:
        count = count or table.columns[schema.ACTION_MASK].shape[-1]
    discrete = bool(count) or not actions.is_floating_point() if space is None else isinstance(space, Discrete)
    if count and (actions.shape[1:].numel() > 1 or (space is not None and getattr(space, "n", None) != count)):
        raise RlpipeError(
            f"action.count={count} does not fit actions in {space or f'the shape {tuple(actions.shape[1:])}'}"
        )
    if env is not None:
        action_shape = () if actions.shape[1:].numel() == 1 and discrete else actions.shape[1:]
        sizes = {name: camera.recorded_size for name, camera in seen.items()}
        require_fit(env, vectors, sizes, action_shape, table.source, optional)

    fields: dict[str, Any] = {}
    if discrete:
        fields["action_count"] = _action_count(actions, Discrete(count) if count else space, table.source)
        fields["logged_actions"] = actions.long().unique().tolist()
        coding = coding and _with_choices(coding, fields["action_count"], has_env=env is not None)
    else:
        fields |= Statistics.of(actions[trained].float()).named("action")
        fields["recorded_actions"] = torch.stack([fields["action_low"], fields["action_high"]])
        fields["action_low"], fields["action_high"] = _bounds(actions[trained], space, low, high)
    fields |= Statistics.of(observations[trained]).named("observation")
    if coding:  # dividing by its spread would make a rare label outweigh all else
        fields["observation_std"] = fields["observation_std"] * torch.tensor(coding.is_number)
    infos = {key: column.numpy() for key, column in table.columns.items() if schema.within(key, schema.INFO)}
    fields["info_ranges"] = {
        key: torch.tensor(np.array([info.min(0), info.max(0)], float)) for key, info in infos.items()
    }
    fields |= _return_fields(table.returns() if schema.REWARD in table.columns else torch.empty(0))
    return Profile(
        vectors=vectors,
        cameras=seen,
        has_action_mask=has_mask and discrete,
        coding=coding.to_json() if coding else None,
        **_source_fields(table.metadata),
        optional_cameras=optional,
        fps=_rate(table.metadata.get("fps") or (env.metadata.get("render_fps") if env is not None else None)),
        **fields,
    )


def _with_choices(coding: Coding, count: int, *, has_env: bool) -> Coding:
    """Give a table's coding a label for each action that the environment or `action.count` offers."""
    if coding.labels is None:
        raise DataError(f"these actions must be discrete, so name {coding.action[0]!r} in data.columns.categorical")
    if coding.labels == tuple(range(len(coding.labels))):
        return coding if count == len(coding.labels) else replace(coding, labels=tuple(range(count)))
    if count != len(coding.labels):
        raise DataError(f"there are to be {count} actions, but the table has {len(coding.labels)}: {coding.labels}")
    if has_env:
        log.warning("The environment is given each action as its place in %s, from 0", list(coding.labels))
    return coding


def reward_scale_of(table: Table) -> float:
    """Return the factor that gives the rewards a standard deviation of 1, or a size of 1 if all are equal."""
    rewards = as_written(table.columns[schema.REWARD])
    return 1 / (float(rewards.std(correction=0)) or float(rewards.abs().max()) or 1)


def _source_fields(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the names, the joined columns and the instructions. A source may have other things under these keys."""

    def entries(key: str, kind: Any) -> dict[Any, Any]:
        found = metadata.get(key)
        return (
            {name: each for name, each in found.items() if isinstance(each, kind)} if isinstance(found, Mapping) else {}
        )

    return {
        "names": {key: list(map(str, names)) for key, names in entries("names", list | tuple | np.ndarray).items()},
        "parts": {key: {str(name): int(own[name]) for name in own} for key, own in entries("parts", Mapping).items()},
        "instructions": list(entries("tasks", str).values()),
    }


def profile_of_env(
    env: gymnasium.Env, low: Bound, high: Bound, *, cameras: Sequence[str] | None, image_size: ImageSize, images: bool
) -> Profile:
    """Describe an environment for an objective. Only observations of whole numbers are scaled, by their range."""
    name, offered = env.unwrapped.spec.id if env.unwrapped.spec else type(env.unwrapped).__name__, offered_by(env)
    if schema.OBSERVATION in offered:
        del offered[schema.STATE]
    sizes = {key[-1]: space.shape[:2] for key, space in offered.items() if schema.within(key, schema.IMAGES)}
    if robot := robot_in(env):
        side = image_size or _RENDERED_SIDE
        sizes = dict.fromkeys(robot.cameras, (side, side) if isinstance(side, int) else tuple(side))
        cameras = [robot.main_camera] if cameras is None else cameras
    recorded = {
        camera: (sizes[camera][0], sizes[camera][1])
        for camera in choose_cameras(sizes, cameras if images else [], name)
    }
    keys = [key for key in _vector_keys(offered, bool(recorded)) if not (recorded and is_frame(offered[key]))]
    if not recorded and any(is_frame(offered[key]) for key in keys):
        advice = f"To read them with an image encoder, set data.cameras=[{','.join(sizes)}]"
        log.warning("%s gives frames, which the policy reads as plain numbers. %s", name, advice)
    vectors = {key: offered[key].shape for key in keys}
    require_fit(env, vectors, recorded, env.action_space.shape or (), name)

    ranges = torch.cat([torch.empty(2, 0), *(_range(offered[key]) for key in keys)], dim=1)
    ranges = ranges.unflatten(1, vectors[schema.OBSERVATION]) if keys == [schema.OBSERVATION] else ranges
    fields: dict[str, Any] = {}
    if isinstance(space := env.action_space, Discrete):
        fields["action_count"] = int(space.n)
    else:
        unknown = torch.full((1, *(space.shape or ())), torch.nan)
        fields["action_low"], fields["action_high"] = _bounds(unknown, space, low, high)
        if (fields["action_low"] + fields["action_high"]).isnan().any():
            raise RlpipeError(f"{name} declares no bounds for its actions. Give them as action.low and action.high")
    return Profile(
        observation_mean=ranges.mean(0),
        observation_std=(ranges[1] - ranges[0]) / 2,
        vectors=vectors,
        cameras={camera: Camera(target_size(size, image_size), size) for camera, size in recorded.items()},
        fps=_rate(env.metadata.get("render_fps")),
        **fields,
    )


def _vector_keys(keys: Iterable[Key], has_cameras: bool) -> list[Key]:
    # Objects' poses stand in for cameras. Beside them, a policy would learn to lean on what a real robot lacks.
    unused = (schema.IMAGES, schema.ENVIRONMENT_STATE) if has_cameras else (schema.IMAGES,)
    used = [key for key in keys if not any(schema.within(key, group) for group in unused)]
    # One order whatever the source, so that a run can start from the weights of another.
    return sorted(used, key=lambda key: (key != schema.STATE, key))


def _range(space: Box) -> Tensor:
    """Return (2, values) bounds. They are zeros for floats and for one-hot codes, which need no scaling."""
    bounds = torch.tensor(np.array([space.low, space.high], np.float32)).flatten(1)
    return bounds.where((bounds[1] - bounds[0] > 1) & (bounds.abs().amax(0) < 2**16) & (space.dtype.kind != "f"), 0)


def _rate(fps: object) -> float | None:
    return float(fps) if isinstance(fps, int | float) else None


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


def _bounds(actions: Tensor, space: gymnasium.Space | None, low: Bound, high: Bound) -> list[Tensor]:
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
    return bounds


def warn_if_out_of_bounds(actions: Tensor, low: Tensor, high: Tensor, *, source: str) -> None:
    slack = 1e-3 * (high - low)
    if len(actions) and (
        share := float(((actions < low - slack) | (actions > high + slack)).flatten(1).any(1).float().mean())
    ):
        log.warning(
            "%s: %.3g%% of the actions lie outside the policy's bounds of %g to %g, so it cannot repeat them",
            *(source, 100 * share, low.min(), high.max()),
        )
