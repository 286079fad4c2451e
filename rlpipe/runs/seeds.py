"""Train several seeds on one copy of the data: stacked where the algorithm allows it, or else one after another."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from torchrl.data import TensorDictReplayBuffer

from rlpipe.config.settings import Settings
from rlpipe.errors import RlpipeError
from rlpipe.objectives import Objective
from rlpipe.runs import phases
from rlpipe.runs.context import RunContext
from rlpipe.runs.folder import RunFolder, noticing_a_full_disk
from rlpipe.runs.preparation import ObjectiveFactory, prepare, seeded_objective
from rlpipe.runs.run import Run, Summary
from rlpipe.training.distributed import Ranks
from rlpipe.training.hooks.base import Hook, acts_inside_the_update
from rlpipe.training.meter import Diverged
from rlpipe.training.multi_seed import Member, train_multi_seed
from rlpipe.training.seed_folders import seed_folder, seed_folders

log = logging.getLogger(__name__)

Outcomes = Iterator[tuple[int, Summary | Diverged]]

_OWN = {"seed", "out", "resume", "init"}


def member(settings: Settings, group: Path, seed: int) -> Settings:
    """Return the settings of one seed's run. Where `init` holds seeds too, each starts from its namesake."""
    own: dict[str, Any] = {"seed": seed, "seeds": None, "out": str(seed_folder(group, seed))}
    if settings.init is not None and seed_folders(Path(settings.init)):
        own["init"] = str(seed_folder(Path(settings.init), seed))
    return settings.model_copy(update=own, deep=True)


def train_seeds(
    members: Sequence[Settings],
    group: Path,
    data: TensorDictReplayBuffer | None = None,
    factory: ObjectiveFactory | None = None,
    hooks: Sequence[Hook] = (),
) -> dict[str, Any]:
    """Return the summaries of the seeds that finished as `runs`, and the errors of the others, by seed, as `failed`."""
    if Ranks.of_launcher().world_size > 1:
        raise RlpipeError("torchrun spreads one run over its ranks. Start seeds and sweeps without it")
    if keepers := [type(hook).__name__ for hook in hooks if type(hook).state_dict is not Hook.state_dict]:
        raise RlpipeError(f"the hook {keepers[0]} keeps state, which the seeds would mix. Call fit once per seed")
    cohorts: dict[str, list[Settings]] = {}
    for settings in members:
        if not settings.resume:
            RunFolder(str(settings.out)).require_unused()
        # A seed that was resumed alone may have other settings by now.
        cohorts.setdefault(settings.model_dump_json(exclude=_OWN), []).append(settings)
    outcomes: dict[int, Summary | Diverged] = {}
    for cohort in cohorts.values():
        for seed, outcome in _train(cohort, group, data, factory, hooks):
            outcomes[seed] = outcome
            if isinstance(outcome, Diverged):
                log.warning("Seed %d failed: %s", seed, outcome)
    ordered = {settings.seed: outcomes[settings.seed] for settings in members}
    return {
        "runs": [outcome for outcome in ordered.values() if not isinstance(outcome, Diverged)],
        "failed": {seed: str(outcome) for seed, outcome in ordered.items() if isinstance(outcome, Diverged)},
        "out": str(group),
    }


def _train(
    cohort: Sequence[Settings],
    group: Path,
    data: TensorDictReplayBuffer | None,
    factory: ObjectiveFactory | None,
    hooks: Sequence[Hook],
) -> Outcomes:
    context, objective = prepare(cohort[0], data, factory)
    if not any(settings.resume for settings in cohort):
        RunFolder(group).require_unused(for_seeds=True)  # a lone run may have taken it while the data loaded
    if len(cohort) > 1 and not (obstacle := _obstacle(cohort[0], objective, hooks)):
        if context.precision.name == "fp16":
            raise RlpipeError("seeds are not stacked in fp16. Use amp=bf16, or sweep them: -m seed=0,1,2")
        return _stacked(cohort, group, context, objective, factory, hooks)
    if len(cohort) > 1:
        log.info("The seeds run one after another, because %s", obstacle)
    return _in_turn(cohort, group, context, objective, factory, hooks)


def _obstacle(settings: Settings, objective: Objective, hooks: Sequence[Hook]) -> str | None:
    obstacles = {
        f"{settings.algo_name} does not stack": not objective.stacks,
        "each collects its own rows online": settings.online.steps,
        "each has its own priorities": settings.replay.prioritized,
        "a hook acts inside the update and is not marked pure": any(
            acts_inside_the_update(hook) and not hook.pure for hook in hooks
        ),
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def _settled(cohort: Sequence[Settings]) -> list[Settings]:
    """Give all what preparing the first has filled in."""
    return [cohort[0].model_copy(update=own.model_dump(include=_OWN), deep=True) for own in cohort]


def _stacked(
    cohort: Sequence[Settings],
    group: Path,
    context: RunContext,
    objective: Objective,
    factory: ObjectiveFactory | None,
    hooks: Sequence[Hook],
) -> Outcomes:
    pool = phases.recorded_pool(cohort[0], objective, context)
    with noticing_a_full_disk(group), ExitStack() as exits:
        runs: dict[Member, Run] = {}
        for settings in _settled(cohort):
            run = Run(settings, context, seeded_objective(settings, context.profile, factory), pool, hooks, exits)
            run.trainer.among_others = True
            runs[Member(run.trainer)] = run
        for run in runs.values():
            run.begin()
        run.announce(f"{len(runs)} stacked seeds of {settings.algo_name}", group)
        with closing(train_multi_seed(list(runs))) as ended:
            for each in ended:
                if each.error is not None:
                    yield each.trainer.seed, runs[each].fail(each.error)
                elif each.trainer.finished:
                    yield each.trainer.seed, runs[each].finish()
        for each, run in runs.items():
            if each.error is None:
                run.pass_on_signal(group)


def _in_turn(
    cohort: Sequence[Settings],
    group: Path,
    context: RunContext,
    objective: Objective,
    factory: ObjectiveFactory | None,
    hooks: Sequence[Hook],
) -> Outcomes:
    queue = list(cohort)
    for number in range(len(queue)):
        settings = queue[number]
        objective = seeded_objective(settings, context.profile, factory) if number else objective
        pool = phases.recorded_pool(settings, objective, context)
        with noticing_a_full_disk(group), ExitStack() as exits:
            run = Run(settings, context, objective, pool, hooks, exits)
            if not number:
                queue = _settled(cohort)
                for waiting in queue[1:]:
                    if not waiting.resume:
                        _reserve(waiting)
            run.announce(f"seed {settings.seed} of {settings.algo_name}", run.folder.path)
            try:
                yield settings.seed, run.train(group)
            except Diverged as error:
                yield settings.seed, error


def _reserve(settings: Settings) -> None:
    """Record a run that has yet to start, so that resuming the group finds it."""
    folder = RunFolder(str(settings.out))
    with folder.claimed(new=True):
        folder.write_settings(settings)
    settings.resume = settings.out
