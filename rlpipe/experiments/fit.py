"""Train what a command line asks for: one run or several seeds, new or resumed."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torchrl.data import TensorDictReplayBuffer

from rlpipe.experiments import config, phases, seeds, starts
from rlpipe.experiments.folder import RunFolder
from rlpipe.experiments.parallel import train_on_ranks
from rlpipe.experiments.preparation import ObjectiveFactory, prepare, with_absolute_paths
from rlpipe.experiments.run import Run, new_folder
from rlpipe.experiments.settings import Settings
from rlpipe.training.groups import seed_folders
from rlpipe.training.hook import Hook
from rlpipe.training.ranks import Ranks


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
    overrides = tuple(config.quote_paths(overrides))
    given = config.parse(overrides)
    if given.get("resume") is None:
        if data is not None and "task" not in given:
            overrides = (f"task={config.CUSTOM}", *overrides)
        return train(config.compose(overrides), data, objective, hooks)
    resumed = starts.resumed_folder(given)
    if folders := seed_folders(resumed):
        members = [with_absolute_paths(starts.resumed_settings(folder, given)) for folder in folders]
        return seeds.train_seeds(members, resumed, data, objective, hooks)
    return train(starts.resumed_settings(resumed, given), data, objective, hooks)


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
    if not (ranks := Ranks.of_launcher()).alone:
        return train_on_ranks(ranks, settings, data, factory, hooks)
    ground, objective = prepare(settings, data, factory)
    pool = phases.recorded_pool(settings, objective, ground)
    with ExitStack() as exits:
        run = Run(settings, ground, objective, pool, hooks, exits)
        run.announce(settings.algo_name, run.folder.path)
        return run.train(run.folder.path)
