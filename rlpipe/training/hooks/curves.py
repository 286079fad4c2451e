"""Draw a run's learning curves as one picture."""

import gc
import math
from pathlib import Path

from rlpipe.files import atomic
from rlpipe.training.hook import ClosingHook, Hook
from rlpipe.training.metrics_file import read_metrics
from rlpipe.training.trainer import Trainer


class DrawCurves(ClosingHook):
    def __init__(self, metrics: Path, picture: Path, *, title: str, every: int) -> None:
        self.metrics = metrics
        self.picture = picture
        self.title = title
        self.every = every

    def after_updates(self, trainer: Trainer) -> None:
        if not trainer.interrupted:
            draw_curves(self.metrics, self.picture, self.title)


class CollectGarbage(Hook):
    """Frees drawn figures. Each holds megabytes in cycles, which Python seldom looks for among PyTorch's objects."""

    def __init__(self, *, every: int) -> None:
        self.every = every

    def after_updates(self, trainer: Trainer) -> None:
        if not trainer.ending:
            gc.collect()


def draw_curves(metrics: Path, picture: Path, title: str) -> None:
    """Draw the score and each loss against updates. A dotted line marks where the run went online."""
    from matplotlib.figure import Figure  # slow to import
    from matplotlib.ticker import EngFormatter, MaxNLocator

    lines = read_metrics(metrics)
    logged = dict.fromkeys(name for line in lines for name in line)
    score = "eval/normalized_score" if "eval/normalized_score" in logged else "eval/return_mean"
    names = [name for name in (score, "eval/success_rate", "eval/crash_rate", "online/return_mean") if name in logged]
    names += ["eval/max_reward_mean"] if {"eval/success_rate", "eval/max_reward_mean"} <= set(logged) else []
    names += [
        name for name in logged if name.startswith(("eval/envs/", "eval/policies/")) and name.endswith("/return_mean")
    ]
    if "eval/policies/main/return_mean" in names and "eval/return_mean" in names:
        names.remove("eval/return_mean")  # it is the same
    names += [name for prefix in ("validation/", "loss") for name in logged if name.startswith(prefix)]
    if not names:
        return

    online_from = max((line["step"] for line in lines if "rows_sampled" in line and "env_steps" not in line), default=0)
    columns = min(len(names), 2)
    rows = math.ceil(len(names) / columns)
    figure = Figure(figsize=(5.5 * columns, 3.2 * rows + 0.4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for number, name in enumerate(names, start=1):
        points = [line for line in lines if line.get(name) is not None]
        axes = figure.add_subplot(rows, columns, number)
        axes.plot(
            [line["step"] for line in points],
            [line[name] for line in points],
            color="C1" if not name.startswith("loss") else "C0",
            marker="o" if len(points) < 30 else None,
            markersize=4,
        )
        label = name.removeprefix("eval/").removeprefix("envs/").removeprefix("policies/")
        axes.set_title(label.replace("_", " ").replace("/", " "), parse_math=False)
        if 0 < online_from < lines[-1]["step"]:
            axes.axvline(online_from, color="grey", linestyle=":")
        axes.set_xlabel("updates")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
    with atomic(picture) as partial:
        figure.savefig(partial, format="png", dpi=100)
