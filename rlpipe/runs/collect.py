"""Record a trained policy's episodes in D4RL's layout."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from tensordict.nn import TensorDictModuleBase

from rlpipe import schema
from rlpipe.config.settings import Section, Seed, explained
from rlpipe.envs.collector import Arrays, Collector
from rlpipe.envs.evaluator import evaluating
from rlpipe.envs.make import make_env
from rlpipe.envs.policy_runner import PolicyInputs, require_policy_fit, routing_inputs
from rlpipe.errors import RlpipeError
from rlpipe.files import new_output
from rlpipe.formats import d4rl
from rlpipe.formats.writer import FORMAT, MARK
from rlpipe.objectives.losses import Share
from rlpipe.progress import progress_bar
from rlpipe.runs.evaluate import ACTING_SETTINGS, load_for_acting
from rlpipe.runs.folder import RunFolder
from rlpipe.training.precision import Precision

_RUN_SETTINGS = ("env.", "algo.", "encoder.", "device", "amp")


class CollectSettings(Section):
    run: str
    out: str
    episodes: PositiveInt = 50
    checkpoint: str = "last"
    seed: Seed = 0
    epsilon: Share = 0
    max_steps: PositiveInt | None = None


def record(overrides: Mapping[str, Any]) -> tuple[CollectSettings, list[tuple[float, int]]]:
    """Record the policy's episodes in one file. Return the settings, and each episode's return and length."""
    changes = {key: value for key, value in overrides.items() if key.startswith(_RUN_SETTINGS)}
    with explained():
        wanted = CollectSettings.model_validate({key: overrides[key] for key in overrides if key not in changes})
    target, folder = Path(wanted.out).expanduser(), RunFolder(wanted.run)
    if target.suffix not in (".hdf5", ".h5"):
        raise RlpipeError(f"out={target} must name a file that ends in .hdf5")
    settings = folder.read_settings({"device": "auto"} | changes, ACTING_SETTINGS, builds=("env",))
    if settings.env.id is None:
        raise RlpipeError(f"{folder.path} names no environment to collect in. Add env.id=NAME")
    policy, step, precision = load_for_acting(folder, settings, wanted.checkpoint, changes)
    for spec in settings.env.specs:
        with make_env(spec) as env:
            require_policy_fit(env, policy, "the policy")
            needs = PolicyInputs.of(policy, env)
    collector = Collector(
        settings.env.specs,
        **needs._asdict(),
        seed=wanted.seed,
        stream=Collector.RECORDING,
        max_steps=wanted.max_steps or settings.eval.max_steps,
    )
    metadata = {MARK: FORMAT, "env": ",".join(settings.env.ids), "algo": settings.algo_name, "step": step}
    with closing(collector), evaluating(policy, precision.device, wanted.seed), new_output(target):
        d4rl.write(target, _episodes(policy, collector, precision, wanted), metadata)
    return wanted, collector.finished


def _episodes(
    policy: TensorDictModuleBase, collector: Collector, precision: Precision, settings: CollectSettings
) -> Iterator[dict[str, Any]]:
    space, names = collector.action_space, [spec.id for spec in collector.specs]
    space.seed(settings.seed)
    for number in progress_bar("Collecting", iterable=range(settings.episodes), unit="episode"):
        rows: list[Arrays] = []
        routing = routing_inputs(policy, names[number % len(names)], 1)
        while len(collector.finished) <= number:
            with precision.autocast(frozen=True):
                action = policy(collector.inputs().update(routing).to(precision.device))[schema.ACTION].cpu()
            action = action.float() if action.is_floating_point() else action
            if space.np_random.random() < settings.epsilon:
                action = torch.as_tensor(space.sample(), dtype=action.dtype)[None]
            rows.append(collector.step(action.numpy()))
        yield d4rl.named({key: np.concatenate([row[key] for row in rows]) for key in rows[0]})
