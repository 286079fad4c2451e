"""Put a run together from its settings, train it, and write its summary."""

import logging
import secrets
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from torchrl.data import TensorDictReplayBuffer

from rlpipe.analysis.curves import DrawCurves
from rlpipe.errors import RlpipeError
from rlpipe.experiments import config, phases, starts
from rlpipe.experiments.dataset import Dataset, split, windows_for
from rlpipe.experiments.folder import RunFolder, locked
from rlpipe.experiments.preparation import ObjectiveFactory, prepare
from rlpipe.experiments.scoring import make_evaluator, make_validation, why_no_score
from rlpipe.experiments.settings import Settings
from rlpipe.hub import is_hub_id
from rlpipe.tasks import TASKS, is_minari_id
from rlpipe.training.checkpoints import SaveCheckpoints
from rlpipe.training.compiler import WORTH_COMPILING, has_compiler
from rlpipe.training.evaluation import Evaluate
from rlpipe.training.hook import Hook
from rlpipe.training.logs import ForwardMetrics, LogMetrics
from rlpipe.training.meter import Diverged
from rlpipe.training.online import OnlinePhase
from rlpipe.training.precision import Precision, choose_device
from rlpipe.training.stopping import StopAt
from rlpipe.training.trainer import Trainer
from rlpipe.training.updater import Tuning

log = logging.getLogger(__name__)


def fit(
    *overrides: str,
    data: TensorDictReplayBuffer | None = None,
    objective: ObjectiveFactory | None = None,
    hooks: Sequence[Hook] = (),
) -> dict[str, Any]:
    """Train as `python -m rlpipe.train` does, and return the run's summary.

    Args:
        overrides: As on the command line, such as `"task=walker2d-demo", "train.steps=1000"`.
        data: A buffer from `rlpipe.load`, in place of the task's data.
        objective: Makes an objective from the data's `Profile`, in place of `algo`.
        hooks: Your own hooks.

    To resume, pass the same `data`, `objective` and `hooks` again. After SIGTERM or Ctrl-C the run is saved, and
    the signal then takes its usual course.
    """
    overrides = tuple(config.quote_paths(overrides))
    given = config.parse(overrides)
    if given.get("resume") is not None:
        return run(starts.resumed_settings(given), data, objective, hooks)
    if data is not None and "task" not in given:
        overrides = (f"task={config.CUSTOM}", *overrides)
    return run(config.compose(overrides), data, objective, hooks)


def run(
    settings: Settings,
    data: TensorDictReplayBuffer | None = None,
    factory: ObjectiveFactory | None = None,
    hooks: Sequence[Hook] = (),
) -> dict[str, Any]:
    # Whatever can be refused is refused before the folder is made, so that the corrected command can use it.
    settings = _with_absolute_paths(settings)
    if settings.out is not None and not settings.resume:
        RunFolder(settings.out).require_unused()
    precision = Precision(choose_device(settings.device), settings.amp)
    phases.settle(settings, data_given=data is not None or settings.data.path is not None)
    settings.compile = _choose_compile(settings)
    dataset, profile, objective = prepare(settings, data, factory)
    table = dataset.table if dataset else None
    recorded = split(dataset, windows_for(objective, profile, dataset.table), settings) if dataset else None
    fingerprint = dataset.fingerprint if dataset else ""

    with ExitStack() as stack:
        folder = RunFolder(settings.out or _new_folder(settings))
        evaluate = None
        if evaluator := make_evaluator(settings):
            stack.enter_context(closing(evaluator))
            if settings.eval.env is not None:
                evaluator.require_fit(objective.policy)
            evaluate = Evaluate(
                evaluator, folder.checkpoints, folder.videos, every=settings.eval.every, video=settings.eval.video
            )
        validate = make_validation(settings, folder, recorded, decides_best=evaluate is None) if recorded else None
        stop = StopAt(**settings.stop.model_dump()) if settings.stop.metric else None
        trainer = Trainer(
            objective,
            stack.enter_context(phases.of_run(settings, objective, profile, precision, dataset, recorded)),
            precision,
            tuning=Tuning(settings.train.clip, settings.train.schedule, settings.train.warmup),
            compile=settings.compile,
            hooks=_all_hooks(settings, folder, fingerprint, [*filter(None, [evaluate, validate, stop]), *hooks]),
        )
        if not settings.resume:
            starts.initialise(objective, settings, table)
        stack.enter_context(locked(folder.path))
        if settings.resume:
            starts.resume(trainer, settings, folder, table, fingerprint)
        else:
            folder.require_unused()  # again, now that no other run can slip in
        folder.write_settings(settings)
        folder.summary.unlink(missing_ok=True)
        folder.videos.mkdir(exist_ok=True)

        plan = _describe(settings, dataset)
        log.info(
            "Training %s %s (%s, %s), into %s", settings.algo_name, plan, precision.device, precision.name, folder.path
        )
        if evaluate is None:
            log.info("This run will have no score: %s", why_no_score(settings))
        _train(trainer, folder)
        summary = _summary(settings, trainer, dataset, evaluate.results if evaluate else {"episodes": 0})
        summary |= {"simulator": evaluator.versions()} if evaluator else {}
        summary |= {"acting": acting} if (acting := getattr(objective.policy, "acting", None)) else {}
        summary |= {"validation": validate.results} if validate else {}
        summary |= {"stopped_by": stop.reached} if stop and stop.reached else {}
        folder.write_json(folder.summary, summary)
    return summary | {"out": str(folder.path)}


def _with_absolute_paths(settings: Settings) -> Settings:
    """Let the run resume from any working directory."""
    settings = settings.model_copy(deep=True)
    if sources := settings.data.path:
        listed = [sources] if isinstance(sources, str) else sources
        found = [each if _is_name(each) else _absolute(each) for each in listed]
        settings.data.path = found[0] if isinstance(sources, str) else found
    if settings.init is not None:
        settings.init = _absolute(settings.init)
    if isinstance(table := settings.algo.get("table"), str):
        settings.algo["table"] = _absolute(table)
    settings.eval.policies = {name: _absolute(folder) for name, folder in settings.eval.policies.items()}
    return settings


def _is_name(source: str) -> bool:
    return is_hub_id(source) or is_minari_id(source) or (source in TASKS and not Path(source).exists())


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _choose_compile(settings: Settings) -> bool:
    if settings.compile is True and not has_compiler():
        raise RlpipeError("compile=true needs a C++ compiler. Install g++, or use compile=false")
    if settings.compile != "auto":
        choice, reason = settings.compile, "as recorded" if settings.resume else "as asked"
    elif phases.updates(settings) < WORTH_COMPILING:
        choice, reason = False, f"compile=auto; fewer than {WORTH_COMPILING:,} updates would not repay compiling"
    else:
        choice = has_compiler()
        reason = "compile=auto; the run is long enough" if choice else "compile=auto; no C++ compiler, such as g++"
    log.info("Running %s (%s)", "compiled" if choice else "eager", reason)
    return choice


def _describe(settings: Settings, dataset: Dataset | None) -> str:
    parts = ["on {rows:,} rows in {episodes:,} episodes".format(**dataset.summary())] if dataset else []
    if settings.online.steps:
        parts.append(f"online for {settings.online.steps:,} steps of {', '.join(settings.env.ids)}")
    return ", and ".join(parts)


def _new_folder(settings: Settings) -> str:
    # The random part keeps apart runs that start in the same second.
    return f"runs/{settings.task}-{settings.algo_name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def _all_hooks(settings: Settings, folder: RunFolder, fingerprint: str, others: Sequence[Hook]) -> list[Hook]:
    hooks = [LogMetrics(folder.metrics, every=settings.log.every), *others]
    if service := settings.log.logger:
        hooks.append(ForwardMetrics(service, folder.path, project=settings.log.project, config=settings.model_dump()))
    every, keep = settings.checkpoint.every, settings.checkpoint.keep
    subject = ", ".join(settings.env.ids) if settings.task == config.CUSTOM else settings.task
    sources = [settings.data.path] if isinstance(settings.data.path, str) else settings.data.path or []
    title = f"{settings.algo_name} on {', '.join(Path(each).name for each in sources[:3]) or subject or 'its data'}"
    return [
        *hooks,
        SaveCheckpoints(folder.checkpoints, every=every, keep=keep, fingerprint=fingerprint),
        DrawCurves(folder.metrics, folder.curves, title=title, every=max(every, settings.eval.every, 1000)),
    ]


def _train(trainer: Trainer, folder: RunFolder) -> None:
    try:
        trainer.run()
    except Diverged as error:
        saved = [step for step in folder.checkpoints.steps() if step < trainer.step]
        kept = f"The last good checkpoint is {folder.checkpoints.path(saved[-1])}" if saved else "None was saved yet"
        raise Diverged(f"{error}, so the run has stopped. {kept}") from None
    if trainer.interrupted:
        name = str(trainer.signals.signal_name)
        log.warning("%s: saved at step %d. Continue with resume=%s", name, trainer.step, folder.path)
        signal.raise_signal(signal.Signals[name])
        raise RlpipeError(f"stopped by {name}")  # where the caller's own handler lets the program go on


def _summary(
    settings: Settings, trainer: Trainer, dataset: Dataset | None, results: Mapping[str, Any]
) -> dict[str, Any]:
    return {
        "task": settings.task,
        "algo": settings.algo_name,
        "seed": settings.seed,
        "steps": trainer.step,
        "updates_per_second": trainer.step / trainer.seconds_updating if trainer.step else 0.0,
        "device": str(trainer.precision.device),
        "precision": trainer.precision.name,
        "compiled": trainer.compiled,
        "env": settings.eval.env or settings.env.id,
        "dataset": dataset.summary() if dataset else {"source": None, "rows": 0, "episodes": 0, "official": False},
        "eval": dict(results),
    } | {phase.name: phase.summary() for phase in trainer.phases if isinstance(phase, OnlinePhase)}
