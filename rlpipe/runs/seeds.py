"""Train several seeds on one copy of the data: stacked where the algorithm allows it, or else one after another."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from rlpipe.config.settings import Settings, validated
from rlpipe.errors import RlpipeError
from rlpipe.runs.build import PER_SEED, build_runs
from rlpipe.runs.context import FitArguments
from rlpipe.runs.folder import RunFolder, noticing_a_full_disk, writing_in
from rlpipe.runs.run import Run, Summary
from rlpipe.training.distributed import Ranks
from rlpipe.training.hook import Hook, acts_inside_the_update
from rlpipe.training.meter import Diverged
from rlpipe.training.multi_seed import SeedTrainer, train_multi_seed
from rlpipe.training.seed_folders import seed_folder, seed_folders

log = logging.getLogger(__name__)

Outcomes = Iterator[tuple[int, Summary | Diverged]]


def seed_settings(settings: Settings, group: Path, seed: int) -> Settings:
    """Return the settings of one seed's run. Where `init` holds seeds too, each starts from the same seed there."""
    own: dict[str, Any] = {"seed": seed, "seeds": None, "out": str(seed_folder(group, seed))}
    if settings.init is not None and seed_folders(Path(settings.init)):
        own["init"] = str(seed_folder(Path(settings.init), seed))
    return settings.replace(own)


def train_seeds(seeds: Sequence[Settings], group: Path, given: FitArguments) -> dict[str, Any]:
    """Return the summaries of the seeds that finished as `runs`, and the errors of the others, by seed, as `failed`."""
    if Ranks.of_launcher().world_size > 1:
        raise RlpipeError("torchrun spreads one run over its ranks. Start seeds and sweeps without it")
    if stateful := [type(hook).__name__ for hook in given.hooks if type(hook).state_dict is not Hook.state_dict]:
        raise RlpipeError(f"the hook {stateful[0]} keeps state, which the seeds would mix. Call fit once per seed")
    alike: dict[str, list[Settings]] = {}
    for settings in seeds:
        if not settings.resume:
            RunFolder(str(settings.out)).require_unused()
        # A seed that was resumed alone may have other settings by now.
        alike.setdefault(settings.model_dump_json(exclude=PER_SEED), []).append(settings)
    given = replace(given, several_seeds=len(seeds) > 1)
    outcomes: dict[int, Summary | Diverged] = {}
    with noticing_a_full_disk(group):
        for each in alike.values():
            for seed, outcome in _train(each, group, given):
                outcomes[seed] = outcome
                if isinstance(outcome, Diverged):
                    log.warning("Seed %d failed: %s", seed, outcome)
    ordered = {settings.seed: outcomes[settings.seed] for settings in seeds}
    return {
        "runs": [outcome for outcome in ordered.values() if not isinstance(outcome, Diverged)],
        "failed": {seed: str(outcome) for seed, outcome in ordered.items() if isinstance(outcome, Diverged)},
        "out": str(group),
    }


def _train(seeds: list[Settings], group: Path, given: FitArguments) -> Outcomes:
    # A seed that has waited for its turn has a folder by then, and is resumed from it.
    others = (each.replace({"resume": each.out}) if _recorded(each) else each for each in seeds[1:])
    runs = build_runs(seeds[0], given, others)
    first = next(runs)
    with first.resources:
        if not any(settings.resume for settings in seeds):
            RunFolder(group).require_unused(for_seeds=True)  # a single run may have taken it while the data loaded
        if len(seeds) > 1 and not (obstacle := _obstacle_to_stacking(first)):
            yield from _stacked(chain([first], runs), group)
            return
        if len(seeds) > 1:
            log.info("The seeds run one after another, because %s", obstacle)
        waiting = [first.settings.replace(each.model_dump(include=PER_SEED)) for each in seeds[1:] if not each.resume]
        with _starting(group, [first.settings, *waiting]):
            first.begin()
            for settings in waiting:
                _reserve(settings)
        for run in chain([first], runs):
            with run.resources:
                if run is not first:
                    run.begin()
                run.announce(f"seed {run.settings.seed} of {run.settings.algo_name}", run.folder.path)
                try:
                    yield run.settings.seed, run.train(group)
                except Diverged as error:
                    yield run.settings.seed, error


def _obstacle_to_stacking(run: Run) -> str | None:
    trainer = run.trainer
    obstacles = {
        f"{run.settings.algo_name} does not stack": not trainer.objective.stacks,
        "each collects its own rows online": run.settings.online.steps,
        "mps runs only eager updates": trainer.precision.device.type == "mps",
        "each has its own priorities": trainer.phases[0].sampler.prioritized,
        "a hook acts inside the update and is not marked pure": any(
            acts_inside_the_update(hook) and not hook.pure for hook in trainer.hooks
        ),
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def _stacked(built: Iterable[Run], group: Path) -> Outcomes:
    with ExitStack() as exits:
        runs: dict[SeedTrainer, Run] = {}
        for run in built:
            exits.enter_context(run.resources)
            runs[SeedTrainer(run.trainer)] = run
        with _starting(group, [run.settings for run in runs.values()]):
            for run in runs.values():
                run.begin()
        run.announce(f"{len(runs)} stacked seeds of {run.settings.algo_name}", group)
        with closing(train_multi_seed(list(runs))) as ended:
            for each in ended:
                if each.error is not None:
                    yield each.trainer.seed, runs[each].fail(each.error)
                elif each.trainer.finished:
                    yield each.trainer.seed, runs[each].finish()
        for each, run in runs.items():
            if each.error is None:
                run.pass_on_signal(group)


@contextmanager
def _starting(group: Path, seeds: Sequence[Settings]) -> Iterator[None]:
    """Keep a list of the new seeds in the group until each has its own folder, in case the process ends before."""
    if len(new := [each.model_dump() for each in seeds if not each.resume]) < 2:
        yield
        return
    folder = RunFolder(group)
    with writing_in(folder.path):
        folder.write_json(listed := folder.path / f".starting-{new[0]['seed']}.json", {"seeds": new})
    yield
    listed.unlink()


def complete_group(group: Path) -> None:
    """Give a folder to each seed that was interrupted before it had one."""
    for listed in sorted(group.glob(".starting-*.json")):
        for values in RunFolder(group).read_json(listed).get("seeds", ()):
            settings = validated(values)
            if not _recorded(settings := settings.replace({"out": str(seed_folder(group, settings.seed))})):
                _reserve(settings)
        listed.unlink()


def _recorded(settings: Settings) -> bool:
    return RunFolder(str(settings.out)).config.exists()


def _reserve(settings: Settings) -> None:
    """Record a run that has yet to start, so that resuming the group finds it."""
    folder = RunFolder(str(settings.out))
    with folder.lock(new=True):
        folder.write_settings(settings)
