"""Train what a command line asks for: one run or several seeds, new or resumed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchrl.data import TensorDictReplayBuffer

from rlpipe.config import compose
from rlpipe.config.resolve import with_absolute_paths
from rlpipe.config.settings import Settings
from rlpipe.runs import resume
from rlpipe.runs.build import build_runs
from rlpipe.runs.context import FitArguments
from rlpipe.runs.folder import RunFolder, new_folder, noticing_a_full_disk
from rlpipe.runs.objective import ObjectiveFactory
from rlpipe.runs.seeds import seed_settings, train_seeds
from rlpipe.training.hook import Hook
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
    overrides, given = tuple(compose.quote_paths(overrides)), FitArguments(data, objective, hooks)
    typed = compose.parse(overrides)
    if typed.get("resume") is None:
        if data is not None and "task" not in typed:
            overrides = (f"task={compose.CUSTOM}", *overrides)
        return train(compose.compose(overrides), given)
    resumed = resume.resumed_folder(typed)
    if folders := seed_folders(resumed):
        seeds = [with_absolute_paths(resume.resumed_settings(folder, typed)) for folder in folders]
        return train_seeds(seeds, resumed, given)
    return train(resume.resumed_settings(resumed, typed), given)


def train(settings: Settings, given: FitArguments) -> dict[str, Any]:
    settings = with_absolute_paths(settings)
    if settings.out is not None and not settings.resume:
        RunFolder(settings.out).require_unused(for_seeds=bool(settings.seeds))
    if settings.seeds:
        group = Path(settings.out or new_folder(settings)).expanduser()
        return train_seeds([seed_settings(settings, group, seed) for seed in settings.seeds], group, given)
    (run,) = build_runs(settings, given)
    with run.resources, noticing_a_full_disk(run.folder.path):
        run.begin()
        run.announce(run.settings.algo_name, run.folder.path)
        return run.train(run.folder.path)
