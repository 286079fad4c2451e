"""rlpipe's whole training loop, as the command runs it with these arguments. A hook waits for the orders."""

import sys
import tempfile
from typing import Any

import contender

import rlpipe
from rlpipe.training.compile import matmul

WITHOUT_KERNEL = "--without-kernel"


class Obey(rlpipe.Hook):
    every = 1

    def after_updates(self, trainer: Any) -> None:
        if not (updates := contender.orders()):
            sys.exit()
        self.every = trainer.step + updates


def main(*settings: str) -> None:
    if settings[-1] == WITHOUT_KERNEL:
        settings, matmul.is_faster = settings[:-1], lambda: False
    # Drawing the curves and saving come once in 10,000 updates, and no peer does either.
    quiet = ("train.steps=1000000", "online.steps=0", "eval.every=1000000", "checkpoint.every=1000000")
    with tempfile.TemporaryDirectory() as out:
        rlpipe.fit("task=custom", "device=cpu", f"out={out}", *settings, *quiet, hooks=[Obey()])


if __name__ == "__main__":
    main(*sys.argv[1:])
