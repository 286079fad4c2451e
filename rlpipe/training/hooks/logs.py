"""Write metrics to `metrics.jsonl`, and to TensorBoard or Weights & Biases."""

import json
import logging
import math
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchrl.record.loggers import WandbLogger

from rlpipe.errors import import_extra
from rlpipe.files import offline, write_text
from rlpipe.training.hook import Hook
from rlpipe.training.metrics_file import read_metrics
from rlpipe.training.trainer import Trainer

log = logging.getLogger(__name__)


class LogMetrics(Hook):
    """Reports the mean training metrics every `every` updates, and writes every hook's metrics to the file."""

    def __init__(self, path: Path, *, every: int) -> None:
        self.path = path
        self.every = every

    def on_start(self, trainer: Trainer) -> None:
        # Steps after the checkpoint that a run resumes from are about to be made again.
        kept = [line for line in read_metrics(self.path) if line["step"] <= trainer.step]
        write_text(self.path, "".join(json.dumps(line) + "\n" for line in kept))

    def measure(self, trainer: Trainer) -> Mapping[str, float]:
        if not (means := trainer.meter.read()):
            return {}
        return means | {"rows_sampled": trainer.step * trainer.batch_size} | trainer.phase.report()

    def on_metrics(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        numbers = {name: value if isinstance(value, int) else float(value) for name, value in metrics.items()}
        line = {name: value if math.isfinite(value) else None for name, value in numbers.items()}  # JSON has no NaN
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")


class ForwardMetrics(Hook):
    """Hands every line to `service`, which is "tensorboard" or "wandb"."""

    writer: Any

    def __init__(self, service: str, folder: Path, *, project: str, config: dict[str, Any]) -> None:
        import_extra(service, service)
        self.service = service
        self.folder = folder
        self.project = project
        self.config = config
        self.run_id = uuid.uuid4().hex

    def on_start(self, trainer: Trainer) -> None:
        self.writer = self._tensorboard(trainer.step) if self.service == "tensorboard" else self._wandb()

    def on_metrics(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        values = {name: value for name, value in metrics.items() if name != "step"}
        if self.service == "wandb":
            self.writer.log_metrics(values, step=trainer.step)
            return
        for name, value in values.items():
            self.writer.add_scalar(name, value, trainer.step)
        self.writer.flush()  # a run that is killed must not lose what its checkpoint has behind it

    def on_end(self, trainer: Trainer) -> None:
        self.writer.close() if self.service == "tensorboard" else self.writer.experiment.finish()

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self.run_id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.run_id = state["run_id"]

    def _tensorboard(self, step: int) -> Any:
        """Open a writer that hides what was logged after `step`, since those updates are about to be made again."""
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(self.folder / "tensorboard", purge_step=step + 1)

    def _wandb(self) -> WandbLogger:
        logger = WandbLogger(
            "/".join(self.folder.parts[-2:]) if self.folder.name.startswith("seed-") else self.folder.name,
            save_dir=self.folder,
            id=self.run_id,
            project=self.project,
            config=self.config,
            log_env_packages=False,
            reinit="create_new",  # stacked seeds log side by side
            **({"mode": "offline"} if offline() else {}),
            settings={"silent": True},
        )
        log.info("Weights & Biases has this run at %s", logger.experiment.url or Path(logger.experiment.dir).parent)
        return logger
