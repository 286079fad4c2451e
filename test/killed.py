"""Run a command that gets a signal while it writes a given file: `killed SIGNAL FILE MODULE ARGUMENTS...`."""

import os
import runpy
import signal
import sys
from pathlib import Path
from unittest import mock

if __name__ == "__main__":
    name, target, module, *sys.argv[1:] = sys.argv[1:]
    partial, sync = Path(target).with_name(f".{Path(target).name}.part"), os.fsync

    def signal_or_sync(descriptor):
        if partial.exists():
            signal.raise_signal(signal.Signals[name])
        sync(descriptor)

    with mock.patch("os.fsync", signal_or_sync), mock.patch("rlpipe.training.hooks.curves.draw_curves"):
        runpy.run_module(module, run_name="__main__", alter_sys=True)
