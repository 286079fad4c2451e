"""Evaluate as a run's settings say, during training or afterwards."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import torch

from rlpipe.buffers.instructions import with_instructions
from rlpipe.buffers.table import Table
from rlpipe.buffers.windows import Windows
from rlpipe.config import compose
from rlpipe.config.settings import Settings
from rlpipe.envs.evaluator import Evaluator
from rlpipe.envs.make import EnvSpec
from rlpipe.envs.multi_agent import MAIN, RANDOM, AgentMapping
from rlpipe.errors import DataError, RlpipeError
from rlpipe.policies.policy import Policy
from rlpipe.policies.stored import acting_names
from rlpipe.runs.dataset import open_dataset
from rlpipe.runs.folder import RunFolder
from rlpipe.runs.policy import OWN_CLASSES, acting_in, load_policy, open_policy
from rlpipe.schema import NEXT_OBSERVATION
from rlpipe.tasks import TASKS
from rlpipe.training.devices import choose_device
from rlpipe.training.hooks.checkpointing import Best
from rlpipe.training.hooks.predictions import draw_predictions
from rlpipe.training.hooks.validation import Validate, predict
from rlpipe.training.precision import Precision

log = logging.getLogger(__name__)

ACTING_SETTINGS = ("env.*", "device", "amp", *OWN_CLASSES, *(f"algo.{name}" for name in acting_names()))


def make_evaluator(settings: Settings, specs: Sequence[EnvSpec]) -> Evaluator | None:
    task = TASKS.get(settings.task)
    if not settings.has_simulator or not settings.eval.episodes:
        return None
    return Evaluator(
        specs if settings.eval.env is None else [_agent_mapping(settings)],
        episodes=settings.eval.episodes,
        steps=settings.eval.steps,
        epsilon=settings.eval.epsilon,
        batch_size=settings.eval.batch_size,
        seed=settings.seed if settings.eval.seed is None else settings.eval.seed,
        max_steps=settings.eval.max_steps,
        reference_returns=settings.eval.reference_returns or (task.reference_returns if task else None),
        video=bool(settings.eval.video),
        delay=settings.eval.delay,
    )


def _agent_mapping(settings: Settings) -> AgentMapping:
    wanted = settings.eval
    if taken := wanted.policies.keys() & {MAIN, RANDOM}:
        raise RlpipeError(f"eval.policies.{min(taken)}: that name is taken. Choose another")
    others = {name: load_policy(folder) for name, folder in wanted.policies.items()}
    return AgentMapping(str(wanted.env), wanted.env_kwargs, wanted.agents, wanted.mapping, others)


def make_validation(
    settings: Settings, folder: RunFolder, windows: Windows[Table], episodes: torch.Tensor, *, decides_best: bool
) -> Validate:
    # A TD loss can be low for a bad policy, so only imitation's may choose the best one.
    decides_best &= not windows.reads(NEXT_OBSERVATION)
    best = Best(folder.checkpoints, "validation_loss") if decides_best else None
    draw = partial(draw_predictions, picture=folder.predictions)
    return Validate(windows, episodes, every=settings.eval.every, best=best, draw=draw)


def why_no_score(settings: Settings) -> str:
    if settings.has_simulator:
        return "evaluation is off (eval.episodes=0)"
    task = TASKS.get(settings.task)
    return f"{task.name} has no matching simulator" if task and task.env is None else "no env.id was given"


def evaluate_run(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Evaluate a checkpoint of the folder `run`, and write `eval.json` there."""
    overrides = dict(overrides)
    if overrides.get("run") is None:
        raise RlpipeError("say which run to evaluate: run=FOLDER")
    folder = RunFolder(str(overrides.pop("run")))
    which = overrides.pop("eval.checkpoint", "last")
    changeable = ("eval.*", "data.path", *ACTING_SETTINGS)
    settings = folder.read_settings({"device": "auto"} | overrides, changeable, builds=("env", "eval"))
    if not settings.eval.episodes and "eval.episodes" not in overrides:  # the run itself was not evaluated
        settings = settings.replace({"eval.episodes": compose.compose([]).eval.episodes})
    settings = settings.replace({"env.function": None})  # only a program can give that again
    policy, step, precision = load_for_acting(folder, settings, which, overrides)
    if settings.eval.delay and not settings.has_simulator:
        raise RlpipeError("eval.delay needs a simulator. Add env.id=NAME")
    if "env.instruction" in overrides and not getattr(policy, "language", None):
        log.warning("env.instruction has no effect, because the policy reads no instruction")
    if not (writable := folder.is_writable()):
        log.warning("%s cannot be written to, so the result, pictures and videos are not saved", folder.path)

    with precision.autocast(frozen=True):
        if evaluator := make_evaluator(settings, settings.env.specs):
            with closing(evaluator):
                evaluator.require_fit(policy)
                results = evaluator(
                    policy, precision.device, folder.videos / f"eval-{step:09d}.mp4" if writable else None
                )
        else:
            results = _validate(policy, settings, folder, precision.device, draw=writable)
    report = {"task": settings.task, "env": settings.eval.env or settings.env.id, "checkpoint": which, "step": step}
    report |= ({"acting": acting} if (acting := acting_in(overrides)) else {}) | results
    report |= {"delay": settings.eval.delay} if settings.eval.delay else {}
    report |= {"instruction": settings.env.instruction} if settings.env.instruction else {}
    try:
        if writable:
            folder.write_json(folder.path / "eval.json", report)
    except OSError as error:
        log.warning("The result is not saved: %s", error)
    return report


def load_for_acting(
    folder: RunFolder, settings: Settings, which: str | int, overrides: Mapping[str, Any]
) -> tuple[Policy, int, Precision]:
    """Return the checkpoint's policy on its device, and its step."""
    precision = Precision(choose_device(settings.device), settings.amp)
    policy, step, _ = open_policy(folder.path, which, overrides)
    return policy.to(precision.device), step, precision


def _validate(
    policy: Policy, settings: Settings, folder: RunFolder, device: torch.device, *, draw: bool
) -> dict[str, Any]:
    """With no simulator, compare the policy's actions with those of the run's held-out episodes."""
    if settings.data.holdout and (settings.data.path or settings.task in TASKS):
        dataset = open_dataset(settings, None, images=bool(policy.cameras))
        table = dataset.table
        if dataset.fingerprint != folder.checkpoints.load("last")["fingerprint"]:
            raise DataError(f"{table.source} differs from the data that the run was trained on")
        if len(episodes := dataset.held_out(settings.data.holdout)):
            if policy.language:
                table = with_instructions(table, policy.instructions, policy.language.embeddings)
            predictions = predict(policy, table, episodes, device, batch_size=settings.train.batch_size)
            if draw:
                draw_predictions(predictions, folder.path / "eval-predictions.png")
            return {"validation": {"episodes": len(episodes), "action_error": predictions.error}}
    remedy = "" if settings.has_simulator else ". Add env.id=NAME"
    raise RlpipeError(f"nothing to evaluate: {why_no_score(settings)}{remedy}")
