"""Describe a policy in plain values and rebuild it from them, so that a checkpoint holds no code."""

import importlib
import json
import math
import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rlpipe import networks, policies, schema
from rlpipe.errors import RlpipeError
from rlpipe.networks.encoders import EncoderSettings, ObservationEncoder, encoders_in
from rlpipe.networks.registry import NETWORKS
from rlpipe.policies.inputs import Camera
from rlpipe.policies.policy import POLICIES, Policy
from rlpipe.policies.private_rng import PrivateRandomNumbers
from rlpipe.policies.profile import Profile
from rlpipe.policies.size_limit import SizeLimit

# Importing these modules registers all the classes that a checkpoint can ask for.
for _package in (networks, policies):
    for _module in pkgutil.iter_modules(_package.__path__, f"{_package.__name__}."):
        importlib.import_module(_module.name)

_OF_SOURCE = ("names", "parts", "instructions")
_MOST_PARTS = 10_000
_LARGEST_SIZE = 10**6
_UNSTORED_VALUES = 10**7  # for schedules, codes of positions and the like


def acting_names() -> tuple[str, ...]:
    """Return the settings that change how a trained policy acts, and none of its weights."""
    owners = (*POLICIES.values(), *NETWORKS.values())
    return tuple(sorted({name for owner in owners for name in getattr(owner, "acting_names", ())}))


def describe(policy: nn.Module) -> dict[str, Any] | None:
    """Return the plain values from which `rebuild` makes this policy, or None if it has classes of the user's."""
    if not isinstance(policy, Policy) or type(actor := policy.module.actor) not in NETWORKS.values():
        return None
    if type(policy) is not _policy_class(type(actor)) or not all(map(_is_built_in, encoders_in(actor))):
        return None
    description = {
        "actor": type(actor).__name__,
        "settings": actor.settings,
        "inputs": policy.inputs,
        "action_shape": policy.action_shape,
        "action_count": policy.action_count,
        "fps": policy.fps,
    }
    if policy.acting:
        description["acting"] = policy.acting
    if policy.logged_actions:
        description["logged_actions"] = policy.logged_actions
    if policy.coding:
        description["coding"] = policy.coding.to_json()
    if policy.has_action_mask:
        description["has_action_mask"] = True
    if source := {name: value for name in _OF_SOURCE if (value := getattr(policy, name))}:
        description["source"] = json.dumps(source)  # as one text, since it may be long
    if policy.reads_images or policy.cameras:
        description["cameras"] = {name: tuple(camera) for name, camera in policy.cameras.items()}
    if policy.optional_cameras:
        description["optional_cameras"] = policy.optional_cameras
    if policy.language:
        description["language"] = {"model": policy.language.model, "embeddings": policy.language.embeddings}
    if policy.recorded_actions is not None:
        description["recorded_actions"] = policy.recorded_actions.clone()
    if policy.module.action_range is not None:
        description["has_action_range"] = True
    if policy.relative_to:
        description["relative_to"] = policy.relative_to
    return description


def rebuild(description: dict[str, Any], weights: Mapping[str, Any], changes: Mapping[str, Any]) -> Policy:
    """Make the described policy, with its weights and statistics. It cannot be much larger than they are."""
    _require_modest(description)
    storages = (each.untyped_storage() for each in weights.values() if isinstance(each, Tensor))
    stored_bytes = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    try:
        # Loading a policy must not shift the caller's random numbers.
        with PrivateRandomNumbers(), SizeLimit(stored_bytes + _UNSTORED_VALUES, "the checkpoint's description"):
            policy = _blank_policy(description, changes)
        policy.load_state_dict(weights)
    except (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise RlpipeError(f"the checkpoint describes no policy that fits its weights: {error!s:.300}") from error
    return policy


def _require_modest(description: dict[str, Any]) -> None:
    # The logged actions may be many, and each is read just once.
    parts: list[Any] = [description | {"logged_actions": None} if isinstance(description, dict) else description]
    for part in parts:
        if isinstance(part, dict | list | tuple):
            parts += [*part, *part.values()] if isinstance(part, dict) else part
        if len(parts) > _MOST_PARTS or (isinstance(part, int) and abs(part) > _LARGEST_SIZE):
            raise RlpipeError(
                f"a checkpoint's description may have {_MOST_PARTS:,} parts, and sizes of up to {_LARGEST_SIZE:,}"
            )


def _blank_policy(description: dict[str, Any], changes: Mapping[str, Any]) -> Policy:
    if description["actor"] not in NETWORKS:
        raise RlpipeError(f"this version of rlpipe has no actor named {description['actor']!r}")
    settings, acting = dict(description["settings"]), dict(description.get("acting", {}))
    policy_class = _policy_class(NETWORKS[description["actor"]])
    changeable = [name for name in acting_names() if name in (*settings, *policy_class.acting_names)]
    for name, value in changes.items():
        if name not in changeable:
            raise RlpipeError(f"{name} cannot change in this policy. These can: {', '.join(changeable) or 'none'}")
        (settings if name in settings else acting)[name] = value
    profile = _blank_profile(description)
    for name, value in settings.items():
        if isinstance(value, dict):  # from `ObservationEncoder.describe`
            if not isinstance(value["name"], str | None):
                raise TypeError("an encoder's name must be text")
            settings[name] = ObservationEncoder(replace(profile, encoder=EncoderSettings(**value)))
    actor = NETWORKS[description["actor"]](**settings)
    return policy_class(profile, actor, **acting)


def _is_built_in(encoder: ObservationEncoder) -> bool:
    return type(encoder) is ObservationEncoder and not (encoder.keys and isinstance(encoder.settings.name, type))


def _policy_class(network: type[nn.Module]) -> type[Policy]:
    return next(POLICIES[base] for base in network.__mro__ if base in POLICIES)


def _blank_profile(description: dict[str, Any]) -> Profile:
    vectors = {key: shape for key, shape in description["inputs"].items() if not schema.within(key, schema.IMAGES)}
    if language := description.get("language", {}):
        del vectors[schema.INSTRUCTION]
    observation = torch.zeros(vectors.get(schema.OBSERVATION) or sum(map(math.prod, vectors.values())))
    bound = None if description["action_count"] else torch.zeros(description["action_shape"])
    return Profile(
        observation_mean=observation,
        observation_std=observation,
        action_low=bound,
        action_high=bound,
        action_count=description["action_count"],
        fps=description["fps"],
        vectors=vectors,
        logged_actions=description.get("logged_actions"),
        coding=description.get("coding"),
        has_action_mask=bool(description.get("has_action_mask")),
        **{name: value for name, value in json.loads(description.get("source", "{}")).items() if name in _OF_SOURCE},
        language_model=language.get("model"),
        instruction_embeddings=language.get("embeddings"),
        recorded_actions=description.get("recorded_actions"),
        action_range=torch.zeros(2, *description["action_shape"]) if description.get("has_action_range") else None,
        relative_to=description.get("relative_to"),
        optional_cameras=description.get("optional_cameras", ()),
        cameras={name: Camera(*sizes) for name, sizes in description.get("cameras", {}).items()},
    )
