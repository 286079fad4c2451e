"""Plot predicted against recorded actions."""

import math
from pathlib import Path

import numpy as np

from rlpipe.files import atomic
from rlpipe.training.hooks.validation import Predictions

_MOST_PANELS = 32
_ENOUGH_STEPS = 300


def draw_predictions(predictions: Predictions, picture: Path) -> None:
    """Draw one panel per value of an action, over the first episodes that add up to a readable length."""
    from matplotlib.figure import Figure  # slow to import

    episode = predictions.episode.numpy()
    steps = int((episode <= episode[:_ENOUGH_STEPS][-1]).sum())
    borders = np.flatnonzero(np.diff(episode[:steps])) + 1
    panels = min(predictions.recorded.shape[1], _MOST_PANELS)
    columns = 1 if panels <= 3 else 2 if panels <= 16 else 4
    rows = math.ceil(panels / columns)
    figure = Figure(figsize=(max(9, 5 * columns), 1.6 * rows + 1.4), layout="constrained")
    for number in range(panels):
        axes = figure.add_subplot(rows, columns, number + 1)
        for name, color in (("recorded", "0.35"), ("predicted", "C1")):
            values = getattr(predictions, name)[:steps, number].float().numpy()
            # A gap between two episodes, which no line should join.
            points = (np.insert(series, borders, np.nan) for series in (np.arange(steps, dtype=float), values))
            axes.plot(*points, color=color, linewidth=1.2, label=name if number == 0 else None)
        axes.set_ylabel(f"action {number}")
        axes.grid(alpha=0.3)
    shown = np.unique(episode[:steps]).tolist()
    names = ", ".join(map(str, shown[:8])) + (", ..." if len(shown) > 8 else "")
    figure.supxlabel(f"steps of held-out episode{'s' * (len(shown) > 1)} {names}")
    figure.legend(loc="outside upper center", ncols=2)
    with atomic(picture) as partial:
        figure.savefig(partial, format="png", dpi=90)
