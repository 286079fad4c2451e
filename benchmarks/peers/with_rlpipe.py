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
    quiet = ("train.steps=1000000", "online.steps=0", "eval.every=1000000", "checkpoint.every=1000000")
    with tempfile.TemporaryDirectory() as out:
        settings = (f"algo={args.algo}", f"data.path={args.data}", f"compile={args.compiled}", f"amp={args.amp}")
        work = contender.WORK[args.algo]
        sizes = [f"algo.hidden={list(work.hidden)}", f"train.batch_size={work.batch_size}"]
        sizes += [f"algo.{name}={value}" for name, value in work.changes.items()]
        rlpipe.fit("task=custom", "device=cpu", f"out={out}", *sizes, *settings, *quiet, hooks=[Obey()])


if __name__ == "__main__":
    main()
