"""One run on the several ranks of `torchrun`. The leader alone has the run folder, and evaluates."""

from collections.abc import Sequence
from contextlib import ExitStack

from torchrl.data import TensorDictReplayBuffer

from rlpipe.config.compose import dotted
from rlpipe.config.settings import Settings
from rlpipe.errors import RlpipeError
from rlpipe.runs import phases, resume
from rlpipe.runs.context import RunContext
from rlpipe.runs.preparation import ObjectiveFactory, prepare
from rlpipe.runs.run import Run, Summary, make_trainer
from rlpipe.training.distributed import RankLost, Ranks
from rlpipe.training.hooks.base import Hook
from rlpipe.training.precision import choose_device
from rlpipe.training.trainer import Trainer

# Paths may differ from machine to machine.
_OWN = {"out": True, "resume": True, "init": True, "data": {"path"}}


def train_on_ranks(
    ranks: Ranks,
    settings: Settings,
    data: TensorDictReplayBuffer | None,
    factory: ObjectiveFactory | None,
    hooks: Sequence[Hook],
) -> Summary:
    """Every rank returns the leader's summary."""
    _require_divisible(settings, ranks)
    ranks.join(choose_device(settings.device, ranks.local))
    context, objective = prepare(settings, data, factory, ranks)
    pool = phases.recorded_pool(settings, objective, context)
    with ExitStack() as exits:
        if not ranks.is_main:
            trainer = make_trainer(settings, context, objective, pool, hooks, exits)
            resume.initialise(objective, settings, context)
            resume.resume(trainer, settings, context)
            _require_agreement(trainer, settings, context)
            trainer.run()
            if trainer.interrupted:
                trainer.signals.pass_on()
            return ranks.all_gather_object(Summary())[0]
        run = Run(settings, context, objective, pool, hooks, exits)
        _require_agreement(run.trainer, settings, context)
        run.announce(f"{settings.algo_name} on {ranks.world_size} ranks,", run.folder.path)
        try:
            return ranks.all_gather_object(run.train(run.folder.path))[0]
        except RankLost as error:
            step = max(run.folder.checkpoints.steps(), default=0)
            raise RankLost(f"{error}. Continue from step {step:,} with resume={run.folder.path}") from error


def _require_divisible(settings: Settings, ranks: Ranks) -> None:
    if settings.online.steps:
        raise RlpipeError("online training runs in one process. Start it without torchrun")
    if settings.train.batch_size % ranks.world_size:
        raise RlpipeError(
            f"train.batch_size={settings.train.batch_size} cannot be split among {ranks.world_size} ranks"
        )


def _require_agreement(trainer: Trainer, settings: Settings, context: RunContext) -> None:
    own = dotted(settings.model_dump(exclude=_OWN))  # type: ignore[arg-type]
    own |= {"the data's hash": context.fingerprints.rows, "the checkpoint's step": trainer.step}
    own |= {f"the hash of {name}": each for name, each in context.fingerprints.infos.items()}
    leader, *others = context.ranks.all_gather_object(own)
    for rank, other in enumerate(others, start=1):
        for key in leader | other:
            if leader.get(key) != other.get(key):
                raise RlpipeError(
                    f"all ranks train one run, but {key} is {leader.get(key)} on rank 0 "
                    f"and {other.get(key)} on rank {rank}"
                )
