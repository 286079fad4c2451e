"""SAC's environment steps per second: rlpipe against Stable-Baselines3, in interleaved rounds.

Both use fp32, two hidden layers of 256, batches of 256, one update per step and the same threads.
"""

import argparse
import contextlib
import io
import tempfile

from rounds import Loop, compare
from stable_baselines3 import SAC

import rlpipe
from rlpipe.training.trainer import Trainer

WARMUP = 100


class Timed(rlpipe.Hook):
    """Takes over a run that is ready to start, and times it against the other loop."""

    def __init__(self, other: Loop, args: argparse.Namespace) -> None:
        self.other, self.args = other, args

    def on_start(self, trainer: Trainer) -> None:
        trainer.hooks.clear()
        if trainer.compile:
            trainer.updater.compile(trainer.phase.batches.example())
            trainer.compile = False

        def loop(steps: int) -> None:
            trainer.steps = trainer.phase.end = trainer.step + steps
            with contextlib.redirect_stderr(io.StringIO()):  # the progress bar
                trainer.run()

        loops = {"Stable-Baselines3": self.other, f"rlpipe, compile={self.args.compile}": loop}
        compare(f"Steps/s in {self.args.env}", loops, rounds=self.args.rounds, count=self.args.steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="Hopper-v4")
    parser.add_argument("--compile", choices=["true", "false"], default="true")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=300, help="per round")
    args = parser.parse_args()

    model = SAC("MlpPolicy", args.env, learning_starts=WARMUP, batch_size=256, device="cpu", seed=0)
    timed = Timed(lambda steps: model.learn(steps, reset_num_timesteps=False), args)
    with tempfile.TemporaryDirectory() as folder:
        online = (f"env.id={args.env}", "train.steps=0", "online.steps=1000000", f"online.warmup={WARMUP}")
        quiet = ("eval.episodes=0", "device=cpu", f"compile={args.compile}", f"out={folder}")
        rlpipe.fit("task=custom", "algo=sac", *online, *quiet, hooks=[timed])


if __name__ == "__main__":
    main()
