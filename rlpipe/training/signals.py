"""Signals that ask a run to save and stop."""

import os
import signal
from subprocess import CalledProcessError
from types import FrameType

from torchrl.checkpoint import StopOnSignal

from rlpipe.errors import RlpipeError


class Interrupted(RlpipeError):
    """The run was saved after a signal, whose own handler has let the program go on."""


def under_submitit() -> bool:
    return "SUBMITIT_FOLDER" in os.environ


def was_requeued(error: CalledProcessError) -> bool:
    """Slurm ends every process of a job that it requeues, at times even the `scontrol` that asked for it."""
    return error.cmd[:2] == ["scontrol", "requeue"] and error.returncode == -signal.SIGTERM


class Signals(StopOnSignal):
    """Holds signals back until the run is saved. Schedulers send several; only a second Ctrl-C stops at once."""

    def __init__(self) -> None:
        preemption = [f"SIG{os.environ.get('SUBMITIT_PREEMPT_SIGNAL', 'USR2')}"] if under_submitit() else []
        super().__init__([signal.Signals[name] for name in ("SIGINT", "SIGTERM", *preemption)])
        self.received: list[int] = []

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.requested:
            raise KeyboardInterrupt
        self.received.append(number)
        self.signal_name = signal.Signals(self.received[0]).name

    def pass_on(self) -> None:
        """Send the held signals again, to the handlers that were set before training."""
        for number in dict.fromkeys(self.received):
            signal.raise_signal(number)
        raise Interrupted(f"stopped by {self.signal_name}")
