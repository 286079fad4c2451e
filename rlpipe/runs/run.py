"""Train one run that has been built, and write its summary."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from rlpipe import schema
from rlpipe.config.settings import Settings
from rlpipe.runs.dataset import Dataset, ShardedDataset
from rlpipe.runs.evaluate import why_no_score
from rlpipe.runs.folder import RunFolder
from rlpipe.tasks import TASKS
from rlpipe.training.distributed import RankLost
from rlpipe.training.hooks.evaluation import Evaluate
from rlpipe.training.hooks.stopping import StopAt
from rlpipe.training.hooks.validation import Validate
from rlpipe.training.meter import Diverged
from rlpipe.training.online import OnlinePhase
from rlpipe.training.trainer import Trainer

log = logging.getLogger(__name__)

Summary = dict[str, Any]
Kind = TypeVar("Kind")


@dataclass(frozen=True)
class Run:
    """One training run. Of several ranks, only the main one writes to the folder."""

    settings: Settings
    folder: RunFolder
    dataset: Dataset | None
    trainer: Trainer
    resources: ExitStack
    """Closes its environments, and releases its folder's lock."""

    def begin(self) -> None:
        """Create the folder of a new run, and record the settings."""
        if not self.trainer.ranks.is_main:
            return
        if not self.settings.resume:
            self.resources.enter_context(self.folder.lock(new=True))
        self.folder.summary.unlink(missing_ok=True)
        self.folder.failure.unlink(missing_ok=True)
        self.folder.write_settings(self.settings)
        self.folder.videos.mkdir(exist_ok=True)

    def announce(self, subject: str, folder: Path) -> None:
        settings, precision = self.settings, self.trainer.precision
        parts = []
        if self.dataset:
            found = self.dataset.summary()
            parts.append(f"on {found['rows']:,} rows in {found['episodes']:,} episode{'s' * (found['episodes'] != 1)}")
        if settings.online.steps:
            parts.append(f"online for {settings.online.steps:,} steps of {', '.join(settings.env.ids)}")
        plan = ", and ".join(parts)
        subject += f" on {count} ranks," if (count := self.trainer.ranks.world_size) > 1 else ""
        log.info("Training %s %s (%s, %s), into %s", subject, plan, precision.device, precision.name, folder)
        if self._hook(Evaluate) is None and self.trainer.ranks.is_main:
            log.info("This run will have no score: %s", why_no_score(settings))

    def train(self, resumable: Path) -> Summary:
        """Train after `begin`, and return the summary on every rank. Advice to resume names `resumable`."""
        ranks = self.trainer.ranks
        if not ranks.is_main:
            self.trainer.run()
            if self.trainer.interrupted:
                self.trainer.signals.pass_on()
            return ranks.all_gather_object(Summary())[0]
        try:
            self.trainer.run()
            self.pass_on_signal(resumable)
            return ranks.all_gather_object(self.finish())[0]
        except Diverged as error:
            raise self.fail(error) from None
        except RankLost as error:
            step = max(self.folder.checkpoints.steps(), default=0)
            raise RankLost(f"{error}. Continue from step {step:,} with resume={resumable}") from error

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
        evaluate, validate, stop = self._hook(Evaluate), self._hook(Validate), self._hook(StopAt)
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
            "env": settings.eval.env or settings.env.id or settings.env.function,
            "dataset": self.dataset.summary() if self.dataset else no_data,
            "eval": dict(evaluate.results) if evaluate else {"episodes": 0},
        }
        optional = {
            **{phase.name: phase.summary() for phase in trainer.phases if isinstance(phase, OnlinePhase)},
            "simulator": evaluate and evaluate.evaluator.versions(),
            "data_score": self._data_score(),
            "acting": getattr(trainer.objective.policy, "acting", None),
            "validation": validate and validate.results,
            "stopped_by": stop and stop.reached,
        }
        summary |= {name: value for name, value in optional.items() if value}
        self.folder.write_json(self.folder.summary, summary)
        return summary | {"out": str(self.folder.path)}

    def _data_score(self) -> float | None:
        """Return the mean normalised score of the data's episodes, if they ended as the task's own do."""
        task, dataset, evaluate = TASKS.get(self.settings.task), self.dataset, self._hook(Evaluate)
        if not (task and task.recorded_with_limit and evaluate and evaluate.evaluator.reference_returns):
            return None
        if dataset is None or isinstance(dataset, ShardedDataset) or schema.REWARD not in dataset.table.columns:
            return None
        low, high = evaluate.evaluator.reference_returns
        return 100 * (float(dataset.table.returns().mean()) - low) / (high - low)

    def _hook(self, kind: type[Kind]) -> Kind | None:
        return next((hook for hook in self.trainer.hooks if isinstance(hook, kind)), None)
