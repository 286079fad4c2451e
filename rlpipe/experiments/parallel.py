"""One run on the several ranks of `torchrun`. The leader alone has the run folder, and evaluates."""

from collections.abc import Sequence
from contextlib import ExitStack

from torchrl.data import TensorDictReplayBuffer

from rlpipe.errors import RlpipeError
from rlpipe.experiments import phases, starts
from rlpipe.experiments.config import dotted
from rlpipe.experiments.ground import Ground
from rlpipe.experiments.preparation import ObjectiveFactory, prepare
from rlpipe.experiments.run import Run, Summary, make_trainer
from rlpipe.experiments.settings import Settings
from rlpipe.training.hook import Hook
from rlpipe.training.precision import choose_device
from rlpipe.training.ranks import RankLost, Ranks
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
    ground, objective = prepare(settings, data, factory, ranks)
    pool = phases.recorded_pool(settings, objective, ground)
    with ExitStack() as exits:
        if not ranks.leads:
            trainer = make_trainer(settings, ground, objective, pool, hooks, exits)
            starts.initialise(objective, settings, ground)
            starts.resume(trainer, settings, ground)
            _require_agreement(trainer, settings, ground)
            trainer.run()
            if trainer.interrupted:
                trainer.signals.pass_on()
            return ranks.of_each(Summary())[0]
        run = Run(settings, ground, objective, pool, hooks, exits)
        _require_agreement(run.trainer, settings, ground)
        run.announce(f"{settings.algo_name} on {ranks.count} ranks,", run.folder.path)
        try:
            return ranks.of_each(run.train(run.folder.path))[0]
        except RankLost as error:
            step = max(run.folder.checkpoints.steps(), default=0)
            raise RankLost(f"{error}. Continue from step {step:,} with resume={run.folder.path}") from error


def _require_divisible(settings: Settings, ranks: Ranks) -> None:
    if settings.online.steps:
        raise RlpipeError("online training runs in one process. Start it without torchrun")
    if settings.train.batch_size % ranks.count:
        raise RlpipeError(f"train.batch_size={settings.train.batch_size} cannot be split among {ranks.count} ranks")


def _require_agreement(trainer: Trainer, settings: Settings, ground: Ground) -> None:
    own = dotted(settings.model_dump(exclude=_OWN))  # type: ignore[arg-type]
    own |= {"the data's hash": ground.fingerprints.rows, "the checkpoint's step": trainer.step}
    own |= {f"the hash of {name}": each for name, each in ground.fingerprints.infos.items()}
    leader, *others = ground.ranks.of_each(own)
    for rank, other in enumerate(others, start=1):
        for key in leader | other:
            if leader.get(key) != other.get(key):
                raise RlpipeError(
                    f"all ranks train one run, but {key} is {leader.get(key)} on rank 0 "
                    f"and {other.get(key)} on rank {rank}"
                )
