"""Train what a command line asks for: one run or several seeds, new or resumed."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium

from rlpipe.buffers.loading import Loadable
from rlpipe.config import compose
from rlpipe.config.paths import with_absolute_paths
from rlpipe.config.settings import TARGET, Settings
from rlpipe.envs.make import EnvSpec, make_env
from rlpipe.errors import RlpipeError
from rlpipe.runs import resume, tables
from rlpipe.runs.build import build_runs
from rlpipe.runs.context import FitArguments
from rlpipe.runs.folder import RunFolder, new_folder, noticing_a_full_disk
from rlpipe.runs.isolation import isolated
from rlpipe.runs.objective import ObjectiveFactory, named_factory, parameters_of, with_recorded_settings
from rlpipe.runs.seeds import complete_group, seed_settings, train_seeds
from rlpipe.training.hook import Hook
from rlpipe.training.seed_folders import seed_folders

log = logging.getLogger(__name__)


def fit(
    *overrides: str,
    data: Loadable | None = None,
    objective: ObjectiveFactory | None = None,
    hooks: Sequence[Hook] = (),
    env: Callable[..., gymnasium.Env] | None = None,
) -> dict[str, Any]:
    """Train as `rlpipe train` does, and return the run's summary.

    Args:
        overrides: As on the command line, such as `"task=walker2d-demo", "train.steps=1000"`.
        data: Anything that `rlpipe.load` takes, in place of the task's data. Batches are drawn through the sampler
            and the transform of a replay buffer.
        objective: A class or a function that makes an objective from the data's `Profile`, in place of `algo`.
            It gets the overrides `algo.NAME` as keyword arguments.
        hooks: Your own hooks.
        env: A function that makes a Gymnasium environment, in place of `env.id`.

    With `seeds`, it returns the finished seeds' summaries as `runs`, and the others' errors, by seed, as `failed`.
    Under `torchrun`, every rank runs `hooks` and returns the same summary.

    To resume, pass the same `data`, `objective`, `hooks` and `env` again. After SIGTERM or Ctrl-C the run is saved,
    and the signal then takes its usual course. The caller's random state is left as it was.
    """
    arguments, search_path = compose.use_config_dir(overrides)
    arguments = compose.quote_paths(arguments)
    typed = compose.parse(arguments)
    if data is not None and typed.get("data.path") is not None:
        log.warning("data.path has no effect, because data= replaces it")
    # Paths are recorded, so that the run resumes without them.
    paths = {"data.path": found} if (found := _paths_in(data)) else {}
    given = FitArguments(typed, None if paths else data, objective, env, hooks)
    with isolated():
        if typed.get("resume") is not None:
            return _resume(replace(given, typed=typed | paths))
        if objective is not None:
            arguments, given = _with_typed_arguments(arguments, given, objective)
        custom = [f"task={compose.CUSTOM}"] * ((data is not None or env is not None) and "task" not in typed)
        settings = compose.compose([*search_path, *(custom or compose.implied_task(arguments)), *arguments]).replace(
            paths
        )
        return train(_with_env_function(settings, given), given)


def train(settings: Settings, given: FitArguments) -> dict[str, Any]:
    settings = with_absolute_paths(settings)
    if settings.out is not None and not settings.resume:
        RunFolder(settings.out).require_unused(for_seeds=bool(settings.seeds))
    if settings.seeds:
        group = Path(settings.out or new_folder(tables.decided_early(settings, given))).expanduser()
        return train_seeds([seed_settings(settings, group, seed) for seed in settings.seeds], group, given)
    (run,) = build_runs(settings, given)
    with run.resources, noticing_a_full_disk(run.folder.path):
        run.begin()
        run.announce(run.settings.algo_name, run.folder.path)
        return run.train(run.folder.path)


def _resume(given: FitArguments) -> dict[str, Any]:
    complete_group(path := resume.resumed_folder(given.typed))
    folders, target = seed_folders(path), f"algo.{TARGET}"
    if target in given.typed and TARGET not in RunFolder((folders or [path])[0]).recorded().algo:
        typed = {key: value for key, value in given.typed.items() if key != target}
        given = replace(given, typed=typed, objective=given.objective or named_factory(given.typed[target]))
    own = given.objective is not None
    runs = [resume.resumed_settings(each, given.typed, own_objective=own) for each in folders or [path]]
    runs = [with_absolute_paths(_with_env_function(settings, given)) for settings in runs]
    if given.objective is not None:
        given = replace(given, objective=with_recorded_settings(given.objective, runs[0].algo))
    return train_seeds(runs, path, given) if folders else train(runs[0], given)


def _paths_in(data: Any) -> str | list[str] | None:
    if isinstance(data, list | tuple):
        return list(map(os.fspath, data)) if all(isinstance(each, str | os.PathLike) for each in data) else None
    return os.fspath(data) if isinstance(data, str | os.PathLike) else None


def _with_typed_arguments(
    arguments: list[str], given: FitArguments, factory: ObjectiveFactory
) -> tuple[list[str], FitArguments]:
    """Bind the overrides `algo.NAME` that an objective's class or function takes, and return the others."""
    taken = {f"algo.{name}": name for name in parameters_of(factory) if f"algo.{name}" in given.typed}
    if bound := sorted(set(taken.values()).intersection(getattr(factory, "keywords", ()))):
        log.warning("algo.%s has no effect, because objective= has set it", ", algo.".join(bound))
    if others := [key for key in given.typed if key.startswith("algo.") and key not in taken]:
        log.warning("%s has no effect, because objective= takes no such argument", ", ".join(others))
    factory = partial(factory, **{name: given.typed[key] for key, name in taken.items() if name not in bound})
    rest = [each for each in arguments if each.lstrip("+").partition("=")[0] not in taken]
    return rest, replace(given, objective=factory)


def _with_env_function(settings: Settings, given: FitArguments) -> Settings:
    """Replace the task's environment by the name of the one that `env=` makes."""
    if given.env is None:
        return settings
    if not callable(given.env) or hasattr(given.env, "step") and not isinstance(given.env, type):  # noqa: RUF021
        raise RlpipeError("env= must be a function that makes an environment, such as lambda: gymnasium.make(NAME)")
    if given.typed.get("env.id"):
        raise RlpipeError("give either env= or env.id, and not both")
    kwargs = {
        name: value
        for name, value in settings.env.kwargs.items()
        if settings.env.function or {f"env.kwargs.{name}", "env.kwargs"} & set(given.typed)
    }
    with make_env(EnvSpec("env=", kwargs, factory=given.env)) as env:
        name = env.unwrapped.spec.id if env.unwrapped.spec else type(env.unwrapped).__name__
    if settings.resume and settings.env.ids not in ([], [name]):
        log.warning("The run has trained in %s, and goes on in %s", ", ".join(settings.env.ids), name)
    padding = settings.env.pad_observation if settings.env.function else given.typed.get("env.pad_observation", 0)
    return settings.replace(
        {"env.id": None, "env.function": name, "env.kwargs": kwargs, "env.pad_observation": padding}
    )
