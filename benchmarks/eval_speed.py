"""Evaluation's share of a default IQL run on D4RL's tasks, from the time of one evaluation and of an update.

The data is made, so no episode ends at a goal. Walker2d plays on after it falls, to last as long as a good policy's.
"""

import tempfile
import time
from contextlib import suppress
from typing import Any

from made_data import made_data
from rounds import machine, table

import rlpipe
from rlpipe.training.hooks.evaluation import Evaluate

UPDATES = 2000
TASKS = {
    "halfcheetah-medium-v2": (),
    "walker2d-medium-v2": ("+env.kwargs.terminate_when_unhealthy=false",),
    "antmaze-medium-play-v2": (),
    "maze2d-umaze-v1": (),
}


class Measured(Exception):
    """Ends the run."""


class Stopwatch(rlpipe.Hook):
    every = UPDATES

    def after_updates(self, trainer: Any) -> None:
        evaluate, started = next(hook for hook in trainer.hooks if isinstance(hook, Evaluate)), time.perf_counter()
        self.results = evaluate.evaluator(trainer.objective.policy, trainer.precision.device)
        self.evaluating = time.perf_counter() - started
        self.updating = evaluate.every * trainer.seconds_updating / trainer.step
        raise Measured


def main() -> None:
    rows = []
    for task, overrides in TASKS.items():
        with rlpipe.make_env(task) as env, tempfile.TemporaryDirectory() as out:
            data = made_data(100_000, sizes=(env.observation_space.shape[0], env.action_space.shape[0]))
            with suppress(Measured):
                rlpipe.fit(
                    f"task={task}", "device=cpu", f"out={out}", *overrides, data=data, hooks=[watch := Stopwatch()]
                )
        episodes = f"{watch.results['episodes']} of {watch.results['length_mean']:,.0f} steps"
        share = watch.evaluating / (watch.evaluating + watch.updating)
        rows.append([task, episodes, f"{watch.evaluating:.1f}", f"{watch.updating:.0f}", f"{share:.1%}"])
    header = ["Task", "Episodes", "An evaluation, s", "The updates between two, s", "Share"]
    print(f"{machine()}\n", table(header, rows), sep="\n")


if __name__ == "__main__":
    main()
