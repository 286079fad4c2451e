"""Published normalised scores, by task and algorithm."""

import csv
import functools
from importlib import resources
from typing import NamedTuple

SOURCE = "CORL"
CITATION = "github.com/corl-team/CORL: the last checkpoint of full training on the official data, over 4 seeds"


class Published(NamedTuple):
    mean: float
    std: float


def published(task: str, algo: str) -> Published | None:
    return _scores().get((task, algo))


@functools.cache
def _scores() -> dict[tuple[str, str], Published]:
    lines = (resources.files("rlpipe.analysis.report") / "published.tsv").read_text(encoding="utf-8").splitlines()
    rows = csv.DictReader(lines, delimiter="\t")
    return {(row["task"], row["algo"]): Published(float(row["mean"]), float(row["std"])) for row in rows}
