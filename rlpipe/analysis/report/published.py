"""Published scores, by task and algorithm."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

CITATIONS = {
    "CORL": "github.com/corl-team/CORL: the last checkpoint of full training on the official data, over 4 seeds",
    "OGBench": "Park et al., 2025, Table 2: the success over five goals, after full training on the official data",
    "FQL": "Park, Li and Levine, 2025, Table 2: the mean success over all five tasks of the data set, without chunks",
}


class Published(NamedTuple):
    mean: float
    std: float | None
    source: str

    def __str__(self) -> str:
        return f"{self.mean:.1f}{'' if self.std is None else f' ± {self.std:.1f}'} ({self.source})"


_ROWS = csv.DictReader(Path(__file__).with_suffix(".tsv").read_text(encoding="utf-8").splitlines(), delimiter="\t")
_SCORES = {
    (row["task"], row["algo"]): Published(float(row["mean"]), float(row["std"]) if row["std"] else None, row["source"])
    for row in _ROWS
}


def published(task: str, algo: str) -> Published | None:
    return _SCORES.get((re.sub(r"(?<=singletask)-task\d", "", task), algo))
