"""Fill in the settings that depend on other settings. A run records the result, and never changes it."""

import logging
from collections.abc import Callable
from typing import Any

from rlpipe.config.compose import FINETUNING, preset
from rlpipe.config.settings import Settings
from rlpipe.errors import RlpipeError
from rlpipe.training.compile.cxx import has_compiler
from rlpipe.training.online import UpdateSchedule

log = logging.getLogger(__name__)

_LONGEST_WARMUP = 5000
# A run repays its compilation a few times over if it has this many updates, or this many operations in its matmuls.
WORTH_COMPILING, _MANY_OPERATIONS = 10_000, 2e13
_FEWEST_UPDATES = 100
# With this many pixels in a batch, a CPU is busy with convolutions. Compiling then takes minutes, and gains far less.
_MANY_PIXELS, _MANY_OPERATIONS_BESIDE_PIXELS = 500_000, 1e15


def resolve(settings: Settings, *, data_given: bool, own_objective: bool) -> Settings:
    """Return the settings with the online defaults decided."""
    has_data = bool(settings.train.steps) or data_given or settings.data.path is not None
    settings = settings.replace(_online_defaults(settings, has_data, own_objective))
    if (online := settings.online).steps:
        if not update_schedule(settings).updates:
            raise RlpipeError(
                f"online.updates_per_step={online.updates_per_step} gives no update in {online.steps} steps"
            )
        if online.capacity < online.envs:
            raise RlpipeError(f"online.capacity={online.capacity} cannot hold one step of online.envs={online.envs}")
    if total_updates(settings) >= 2**63:
        raise RlpipeError("train.steps, online.steps and online.updates_per_step come to too many updates to count")
    return settings


def with_compile_decided(
    settings: Settings, *, device: str, pixels: int = 0, operations: Callable[[], float] = lambda: 0
) -> Settings:
    """Decide `compile=auto`, from the run's length, the `pixels` in one observation and an update's `operations`."""
    if device == "mps":
        log.log(logging.WARNING if settings.compile is True else logging.INFO, "Running eager (mps is never compiled)")
        return settings.replace({"compile": False})
    updates = total_updates(settings)

    def repays() -> bool:
        if device == "cpu" and pixels * settings.train.batch_size >= _MANY_PIXELS:
            return updates >= _FEWEST_UPDATES and updates * operations() >= _MANY_OPERATIONS_BESIDE_PIXELS
        if updates >= WORTH_COMPILING:
            return True
        return device == "cpu" and updates >= _FEWEST_UPDATES and updates * operations() >= _MANY_OPERATIONS

    capture = settings.cuda.graph and device == "cuda"
    return settings.replace({"compile": _should_compile(settings, repays, capture=capture)})


def update_schedule(settings: Settings) -> UpdateSchedule:
    online = settings.online
    return UpdateSchedule(
        steps=online.steps,
        warmup=online.warmup or 0,
        updates_per_step=online.updates_per_step,
        by_episode=online.collect == "episode",
    )


def total_updates(settings: Settings) -> int:
    return settings.train.steps + (update_schedule(settings).updates if settings.online.steps else 0)


def _online_defaults(settings: Settings, has_data: bool, own_objective: bool) -> dict[str, Any]:
    online, changes = settings.online, dict[str, Any]()
    if online.steps and online.ratio is None:
        tuned = {} if settings.starts_untrained or own_objective else preset(settings.algo_name, FINETUNING)
        changes["online.ratio"] = tuned.get("online.ratio", 0.5) if has_data else 1.0
    if online.steps and online.schedule is None:
        changes["online.schedule"] = "continue" if settings.starts_untrained else "restart"
    if online.steps and (online.warmup is None or online.warmup >= online.steps):
        changes["online.warmup"] = usual = min(_LONGEST_WARMUP, online.steps // 10) if settings.starts_untrained else 0
        if online.warmup is not None:
            log.warning("online.warmup=%d would leave none of the steps for updates, so it is %d", online.warmup, usual)
    return changes


def _should_compile(settings: Settings, repays: Callable[[], bool], *, capture: bool) -> bool:
    if capture and not settings.compile:
        raise RlpipeError("cuda.graph=true captures the compiled update. Add compile=true")
    if settings.compile is True and not has_compiler():
        raise RlpipeError("compile=true needs a C++ compiler. Install g++, or use compile=false")
    if settings.compile != "auto":
        choice, reason = settings.compile, "as recorded" if settings.resume else "as asked"
    elif capture:
        choice, reason = True, "cuda.graph=true"
    elif not repays():
        choice, reason = False, "compile=auto; so little work would not repay compiling"
    else:
        choice = has_compiler()
        reason = "compile=auto; the run is long enough" if choice else "compile=auto; no C++ compiler, such as g++"
    log.info("Running %s (%s)", "compiled" if choice else "eager", reason)
    return choice
