"""rlpipe's whole training loop, as the command runs it. A hook waits for the orders."""

import tempfile
from typing import Any

import contender

import rlpipe


class Obey(rlpipe.Hook):
    every = 1

    def after_updates(self, trainer: Any) -> None:
        if not trainer.stopped and (updates := contender.orders()):
            self.every = trainer.step + updates
        else:
            trainer.stop()


def main() -> None:
    args = contender.arguments()
    # Drawing the curves and saving come once in 10,000 updates, and no peer does either.
    quiet = ("eval.every=1000000", "checkpoint.every=1000000")
    with tempfile.TemporaryDirectory() as out:
        settings = (f"algo={args.algo}", f"data.path={args.data}", f"compile={args.compiled}", f"amp={args.amp}")
        sizes = f"algo.hidden={list(contender.HIDDEN)}"
        rlpipe.fit("task=custom", "device=cpu", f"out={out}", sizes, *settings, *quiet, hooks=[Obey()])


if __name__ == "__main__":
    main()
