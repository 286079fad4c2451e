"""Take IQL online on `walker2d-demo`, and print its return around the switch.

Each seed trains offline once, into FOLDER. Every call then continues a copy of that run, so that calls with
different settings start from the same policy.

    python benchmarks/going_online.py FOLDER [--weak] [--beta B] [--seeds 0 1 2] [--until STEPS] [online.ratio=0.5 ...]
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import rlpipe
from rlpipe.tasks import demo
from rlpipe.training.hooks.evaluation import Evaluate
from rlpipe.training.trainer import Trainer

SETTINGS = ("task=walker2d-demo", "compile=true", "eval.every=1000000", "eval.video=false")
ONLINE_STEPS = 15_000
EVALUATED = (100, 250, 500, 1000, 2500, *range(5000, ONLINE_STEPS + 1, 2500))


class Returns(rlpipe.Hook):
    """Evaluates after each of `EVALUATED` online steps, and stops the run after `until`."""

    every = 50

    def __init__(self, until: int) -> None:
        self.until = until
        self.found: dict[int, int] = {}

    def on_start(self, trainer: Trainer) -> None:
        self.switch = trainer.step
        self.evaluate = next(hook for hook in trainer.hooks if isinstance(hook, Evaluate))

    def after_updates(self, trainer: Trainer) -> None:
        if (steps := trainer.step - self.switch) in EVALUATED:
            self.evaluate.measure(trainer)
            self.found[steps] = round(self.evaluate.results["return_mean"])
        if steps >= self.until:
            trainer.stop()


def weak_data(folder: Path) -> Path:
    """Collect the episodes of the demo's worst policy, which come first in its data."""
    if not (path := folder / "weak.hdf5").exists():
        with mock.patch.object(demo, "ROWS_BY_POLICY", (demo.ROWS_BY_POLICY[0], 0, 0, 0)):
            demo.collect(path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*", help="settings of the online phase")
    parser.add_argument("--weak", action="store_true", help="use only the episodes of the demo's worst policy")
    parser.add_argument("--beta", type=float, default=3.0, help="algo.beta, in both phases")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--until", type=int, default=ONLINE_STEPS, help="stop after this many online steps")
    arguments = parser.parse_intermixed_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    data = [f"data.path={weak_data(arguments.folder)}", "train.steps=10000"] if arguments.weak else []
    for seed in arguments.seeds:
        offline = arguments.folder / f"{'weak' if arguments.weak else 'whole'}-{arguments.beta:g}-{seed}"
        new = [*SETTINGS, *data, f"algo.beta={arguments.beta}", f"seed={seed}"]
        before = rlpipe.fit(*([f"resume={offline}"] if offline.exists() else [*new, f"out={offline}"]))
        with tempfile.TemporaryDirectory() as scratch:
            copy, returns = shutil.copytree(offline, Path(scratch) / "run"), Returns(arguments.until)
            rlpipe.fit(f"resume={copy}", f"online.steps={ONLINE_STEPS}", *arguments.overrides, hooks=[returns])
        start, lowest = before["eval"]["return_mean"], min(returns.found.values())
        print(
            f"seed {seed}: offline {start:.0f}, lowest {lowest / start:.0%} of that, online {returns.found}", flush=True
        )


if __name__ == "__main__":
    main()
