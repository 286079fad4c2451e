"""The estimate that `rlpipe ope` leaves in a run's folder, and how such numbers are shown."""

import logging
import math
from typing import Protocol

from pydantic import BaseModel

from rlpipe.config.settings import explained
from rlpipe.errors import RlpipeError
from rlpipe.runs.folder import RunFolder

log = logging.getLogger(__name__)

ESTIMATE_FILE = "ope.json"
LOGGED = "logged behaviour"


class HasInterval(Protocol):
    @property
    def value(self) -> float: ...
    @property
    def low(self) -> float: ...
    @property
    def high(self) -> float: ...


class StoredValue(BaseModel, allow_inf_nan=False):
    value: float
    low: float
    high: float
    warnings: list[str]


class StoredEstimate(BaseModel):
    data: str
    discount: float
    step: int
    logged: StoredValue
    policy: StoredValue


def read_estimate(folder: RunFolder) -> StoredEstimate | None:
    if not (path := folder.path / ESTIMATE_FILE).exists():
        return None
    try:
        with explained():
            return StoredEstimate.model_validate(folder.read_json(path))
    except RlpipeError as error:
        log.warning("Leaving out %s: %s", path, error)
        return None


def with_interval(estimate: HasInterval, size: float, *, sign: str = "") -> str:
    """Show an estimate with as many decimals as give `size` four digits."""
    digits = min(max(3 - math.floor(math.log10(size)), 0), 12) if size else 0
    value, low, high = (f"{each:{sign}z,.{digits}f}" for each in (estimate.value, estimate.low, estimate.high))
    return f"{value} [{low}, {high}]"
