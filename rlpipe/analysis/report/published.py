"""Published normalised scores, by task and algorithm."""

import csv
from pathlib import Path
from typing import NamedTuple

SOURCE = "CORL"
CITATION = "github.com/corl-team/CORL: the last checkpoint of full training on the official data, over 4 seeds"


class Published(NamedTuple):
    mean: float
    std: float


_ROWS = csv.DictReader(Path(__file__).with_suffix(".tsv").read_text(encoding="utf-8").splitlines(), delimiter="\t")
_SCORES = {(row["task"], row["algo"]): Published(float(row["mean"]), float(row["std"])) for row in _ROWS}


def published(task: str, algo: str) -> Published | None:
    return _SCORES.get((task, algo))
