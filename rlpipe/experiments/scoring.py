"""Evaluate as a run's settings say, during training or afterwards."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from rlpipe import schema
from rlpipe.envs.evaluator import Evaluator
from rlpipe.errors import RlpipeError
from rlpipe.experiments import config
from rlpipe.experiments.folder import RunFolder
from rlpipe.experiments.profiling import require_fit
from rlpipe.experiments.settings import Settings
from rlpipe.tasks import TASKS
from rlpipe.training.checkpoints import policy_of
from rlpipe.training.precision import Precision, choose_device

_CHANGEABLE = ("eval.*", "env.*", "device", "amp")


def make_evaluator(settings: Settings) -> Evaluator | None:
    spec, task = settings.env.spec, TASKS.get(settings.task)
    if spec is None or not settings.eval.episodes:
        return None
    return Evaluator(
        spec,
        episodes=settings.eval.episodes,
        batch_size=settings.eval.batch_size,
        seed=settings.eval.seed,
        max_steps=settings.eval.max_steps,
        reference_returns=task.reference_returns if task else None,
        video=bool(settings.eval.video),
    )


def why_no_score(settings: Settings) -> str:
    if settings.env.id is not None:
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
    settings = folder.read_settings({"device": "auto"} | overrides, _CHANGEABLE)
    if not settings.eval.episodes and "eval.episodes" not in overrides:  # the run itself was not evaluated
        settings.eval.episodes = config.compose([]).eval.episodes
    precision = Precision(choose_device(settings.device), settings.amp)
    checkpoint = folder.checkpoints.load(which)
    policy = policy_of(checkpoint).to(precision.device)

    if (evaluator := make_evaluator(settings)) is None:
        remedy = "" if settings.env.id else ". Add env.id=NAME"
        raise RlpipeError(f"nothing to evaluate: {why_no_score(settings)}{remedy}")
    with closing(evaluator), precision.autocast(frozen=True):
        require_fit(evaluator.envs[0], policy.inputs[schema.OBSERVATION], policy.action_shape, "the policy")
        results = evaluator(policy, precision.device, folder.videos / f"eval-{checkpoint['step']:09d}.mp4")
    report = {"task": settings.task, "env": settings.env.id, "checkpoint": which, "step": checkpoint["step"], **results}
    folder.write_json(folder.path / "eval.json", report)
    return report
