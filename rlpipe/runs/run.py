"""Put one run together from its settings, train it, and write its summary."""

import logging
import secrets
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from rlpipe.buffers.batch_loader import RowSampler
from rlpipe.config import compose
from rlpipe.config.settings import Settings
from rlpipe.objectives import Objective
from rlpipe.runs import phases, resume
from rlpipe.runs.context import RunContext
from rlpipe.runs.evaluate import make_evaluator, make_validation, why_no_score
from rlpipe.runs.folder import RunFolder, noticing_a_full_disk
from rlpipe.training.distributed_trainer import DistributedTrainer
from rlpipe.training.hooks.base import Hook
from rlpipe.training.hooks.checkpointing import SaveCheckpoints
from rlpipe.training.hooks.curves import DrawCurves
from rlpipe.training.hooks.evaluation import Evaluate
from rlpipe.training.hooks.garbage import CollectGarbage
from rlpipe.training.hooks.logs import ForwardMetrics, LogMetrics
from rlpipe.training.hooks.stopping import StopAt
from rlpipe.training.meter import Diverged
from rlpipe.training.online import OnlinePhase
from rlpipe.training.trainer import Trainer
from rlpipe.training.updater import OptimizerOverrides

log = logging.getLogger(__name__)

Summary = dict[str, Any]


class Run:
    """Whatever can be refused is refused before its folder is made, so that the corrected command can use it.

    Args:
        pool: The recorded rows to draw on.
        exits: Holds its environments and its folder's lock.
    """

    def __init__(
        self,
        settings: Settings,
        context: RunContext,
        objective: Objective,
        pool: RowSampler | None,
        hooks: Sequence[Hook],
        exits: ExitStack,
    ) -> None:
        self.settings, self.dataset = settings, context.dataset
        self.folder = folder = RunFolder(settings.out or new_folder(settings))
        self.evaluate = self._evaluation(objective, exits)
        recorded = context.recorded
        self.validate = recorded and make_validation(settings, folder, recorded, decides_best=self.evaluate is None)
        self.stop = StopAt(**settings.stop.model_dump()) if settings.stop.metric else None
        self.trainer = make_trainer(settings, context, objective, pool, self._hooks(hooks, context), exits)
        resume.initialise(objective, settings, context)
        exits.enter_context(folder.claimed(new=not settings.resume))
        resume.resume(self.trainer, settings, context)

    def begin(self) -> None:
        """Record that it is under way, and its settings."""
        self.folder.summary.unlink(missing_ok=True)
        self.folder.failure.unlink(missing_ok=True)
        self.folder.write_settings(self.settings)
        self.folder.videos.mkdir(exist_ok=True)

    def announce(self, subject: str, folder: Path) -> None:
        settings, precision = self.settings, self.trainer.precision
        parts = ["on {rows:,} rows in {episodes:,} episodes".format(**self.dataset.summary())] if self.dataset else []
        if settings.online.steps:
            parts.append(f"online for {settings.online.steps:,} steps of {', '.join(settings.env.ids)}")
        plan = ", and ".join(parts)
        log.info("Training %s %s (%s, %s), into %s", subject, plan, precision.device, precision.name, folder)
        if self.evaluate is None:
            log.info("This run will have no score: %s", why_no_score(settings))

    def train(self, resumable: Path) -> Summary:
        """Train it alone. `resumable` is the folder to name if it is interrupted."""
        with noticing_a_full_disk(resumable):
            self.begin()
            try:
                self.trainer.run()
            except Diverged as error:
                raise self.fail(error) from None
            self.pass_on_signal(resumable)
            return self.finish()

    def pass_on_signal(self, resumable: Path) -> None:
        if self.trainer.interrupted:
            name = self.trainer.signals.signal_name
            log.warning("%s: saved at step %d. Continue with resume=%s", name, self.trainer.step, resumable)
            self.trainer.signals.pass_on()

    def fail(self, error: Diverged) -> Diverged:
        """Mark the folder, and return the error to show."""
        checkpoints = self.folder.checkpoints
        self.folder.write_json(self.folder.failure, {"error": str(error)})
        saved = [step for step in checkpoints.steps() if step < self.trainer.step]
        kept = f"The last good checkpoint is {checkpoints.path(saved[-1])}" if saved else "None was saved yet"
        return Diverged(f"{error}, so the run has stopped. {kept}")

    def finish(self) -> Summary:
        settings, trainer = self.settings, self.trainer
        no_data = {"source": None, "rows": 0, "episodes": 0, "official": False}
        summary = {
            "task": settings.task,
            "algo": settings.algo_name,
            "seed": settings.seed,
            "steps": trainer.step,
            "updates_per_second": trainer.step / trainer.seconds_updating if trainer.step else 0.0,
            "device": str(trainer.precision.device),
            "precision": trainer.precision.name,
            "compiled": trainer.compiled,
            "env": settings.eval.env or settings.env.id,
            "dataset": self.dataset.summary() if self.dataset else no_data,
            "eval": dict(self.evaluate.results) if self.evaluate else {"episodes": 0},
        }
        optional = {
            **{phase.name: phase.summary() for phase in trainer.phases if isinstance(phase, OnlinePhase)},
            "simulator": self.evaluate and self.evaluate.evaluator.versions(),
            "acting": getattr(trainer.objective.policy, "acting", None),
            "validation": self.validate and self.validate.results,
            "stopped_by": self.stop and self.stop.reached,
        }
        summary |= {name: value for name, value in optional.items() if value}
        self.folder.write_json(self.folder.summary, summary)
        return summary | {"out": str(self.folder.path)}

    def _evaluation(self, objective: Objective, exits: ExitStack) -> Evaluate | None:
        if (evaluator := make_evaluator(self.settings)) is None:
            return None
        exits.enter_context(closing(evaluator))
        wanted = self.settings.eval
        if wanted.env is not None:
            evaluator.require_fit(objective.policy)
        return Evaluate(evaluator, self.folder.checkpoints, self.folder.videos, every=wanted.every, video=wanted.video)

    def _hooks(self, users: Sequence[Hook], context: RunContext) -> list[Hook]:
        settings, folder = self.settings, self.folder
        hooks: list[Hook] = [LogMetrics(folder.metrics, every=settings.log.every)]
        hooks += [*filter(None, [self.evaluate, self.validate, self.stop]), *users]
        if service := settings.log.logger:
            hooks.append(
                ForwardMetrics(service, folder.path, project=settings.log.project, config=settings.model_dump())
            )
        every, keep = settings.checkpoint.every, settings.checkpoint.keep
        subject = ", ".join(settings.env.ids) if settings.task == compose.CUSTOM else settings.task
        sources = ", ".join(Path(each).name for each in settings.data.sources[:3])
        title = f"{settings.algo_name} on {sources or subject or 'its data'}"
        seldom = max(every, settings.eval.every, 1000)
        return [
            *hooks,
            SaveCheckpoints(folder.checkpoints, every=every, keep=keep, fingerprints=context.fingerprints),
            DrawCurves(folder.metrics, folder.curves, title=title, every=seldom),
            CollectGarbage(every=seldom),
        ]


def make_trainer(
    settings: Settings,
    context: RunContext,
    objective: Objective,
    pool: RowSampler | None,
    hooks: Sequence[Hook],
    exits: ExitStack,
) -> Trainer:
    return (Trainer if context.ranks.world_size == 1 else DistributedTrainer)(
        objective,
        exits.enter_context(phases.of_run(settings, objective, context, pool)),
        context.precision,
        seed=settings.seed,
        tuning=OptimizerOverrides(settings.train.clip, settings.train.schedule, settings.train.warmup),
        compile=bool(settings.compile),
        capture=context.capture,
        hooks=hooks,
        ranks=context.ranks,
    )


def new_folder(settings: Settings) -> str:
    # The random part keeps apart runs that start in the same second.
    return f"runs/{settings.task}-{settings.algo_name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
