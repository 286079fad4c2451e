"""Train what a command line asks for: one run or several seeds, new or resumed."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torchrl.data import TensorDictReplayBuffer

from rlpipe.config import compose
from rlpipe.config.settings import Settings
from rlpipe.runs import phases, resume, seeds
from rlpipe.runs.distributed import train_on_ranks
from rlpipe.runs.folder import RunFolder
from rlpipe.runs.preparation import ObjectiveFactory, prepare, with_absolute_paths
from rlpipe.runs.run import Run, new_folder
from rlpipe.training.distributed import Ranks
from rlpipe.training.hooks.base import Hook
from rlpipe.training.seed_folders import seed_folders


def fit(
    *overrides: str,
    data: TensorDictReplayBuffer | None = None,
    objective: ObjectiveFactory | None = None,
    hooks: Sequence[Hook] = (),
) -> dict[str, Any]:
    """Train as `python -m rlpipe.train` does, and return the run's summary.

    Args:
        overrides: As on the command line, such as `"task=walker2d-demo", "train.steps=1000"`.
        data: A buffer from `rlpipe.load`, in place of the task's data.
        objective: Makes an objective from the data's `Profile`, in place of `algo`.
        hooks: Your own hooks.

    With `seeds`, it returns the finished seeds' summaries as `runs`, and the others' errors, by seed, as `failed`.

    Under `torchrun`, every rank runs `hooks` and returns the same summary.

    To resume, pass the same `data`, `objective` and `hooks` again. After SIGTERM or Ctrl-C the run is saved, and
    the signal then takes its usual course.
    """
    overrides = tuple(compose.quote_paths(overrides))
    given = compose.parse(overrides)
    if given.get("resume") is None:
        if data is not None and "task" not in given:
            overrides = (f"task={compose.CUSTOM}", *overrides)
        return train(compose.compose(overrides), data, objective, hooks)
    resumed = resume.resumed_folder(given)
    if folders := seed_folders(resumed):
        members = [with_absolute_paths(resume.resumed_settings(folder, given)) for folder in folders]
        return seeds.train_seeds(members, resumed, data, objective, hooks)
    return train(resume.resumed_settings(resumed, given), data, objective, hooks)


def train(
    settings: Settings,
    data: TensorDictReplayBuffer | None = None,
    factory: ObjectiveFactory | None = None,
    hooks: Sequence[Hook] = (),
) -> dict[str, Any]:
    settings = with_absolute_paths(settings)
    if settings.out is not None and not settings.resume:
        RunFolder(settings.out).require_unused(for_seeds=bool(settings.seeds))
    if settings.seeds:
        group = Path(settings.out or new_folder(settings)).expanduser()
        members = [seeds.member(settings, group, seed) for seed in settings.seeds]
        return seeds.train_seeds(members, group, data, factory, hooks)
    if (ranks := Ranks.of_launcher()).world_size > 1:
        return train_on_ranks(ranks, settings, data, factory, hooks)
    context, objective = prepare(settings, data, factory)
    pool = phases.recorded_pool(settings, objective, context)
    with ExitStack() as exits:
        run = Run(settings, context, objective, pool, hooks, exits)
        run.announce(settings.algo_name, run.folder.path)
        return run.train(run.folder.path)
