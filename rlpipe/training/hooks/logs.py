"""Write metrics to `metrics.jsonl`, and to TensorBoard or Weights & Biases."""

import json
import math
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchrl.record.loggers import Logger, TensorboardLogger, WandbLogger

from rlpipe.errors import import_extra
from rlpipe.files import offline, write_text
from rlpipe.training.hook import Hook
from rlpipe.training.metrics_file import read_metrics
from rlpipe.training.trainer import Trainer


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
    """Hands every line to TorchRL's logger for `service`, "tensorboard" or "wandb"."""

    logger: Logger

    def __init__(self, service: str, folder: Path, *, project: str, config: dict[str, Any]) -> None:
        import_extra(service, service)
        self.service = service
        self.folder = folder
        self.project = project
        self.config = config
        self.run_id = uuid.uuid4().hex

    def on_start(self, trainer: Trainer) -> None:
        if self.service == "tensorboard":
            self.logger = TensorboardLogger("tensorboard", log_dir=str(self.folder))
        else:
            options = {"mode": "offline"} if offline() else {}
            self.logger = WandbLogger(
                "/".join(self.folder.parts[-2:]) if self.folder.name.startswith("seed-") else self.folder.name,
                save_dir=self.folder,
                id=self.run_id,
                project=self.project,
                config=self.config,
                log_env_packages=False,
                reinit="create_new",  # stacked seeds log side by side
                **options,
            )

    def on_metrics(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        self.logger.log_metrics({name: value for name, value in metrics.items() if name != "step"}, step=trainer.step)

    def on_end(self, trainer: Trainer) -> None:
        experiment = self.logger.experiment
        experiment.close() if self.service == "tensorboard" else experiment.finish()

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self.run_id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.run_id = state["run_id"]
