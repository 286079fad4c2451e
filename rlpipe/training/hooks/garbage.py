"""Keep a long run's memory flat."""

import gc

from rlpipe.training.hook import Hook
from rlpipe.training.trainer import Trainer


class CollectGarbage(Hook):
    """A drawn figure holds megabytes in cycles, and among PyTorch's many objects Python seldom looks for old ones."""

    def __init__(self, *, every: int) -> None:
        self.every = every

    def after_updates(self, trainer: Trainer) -> None:
        if not trainer.ending:
            gc.collect()
