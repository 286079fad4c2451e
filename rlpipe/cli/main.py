"""`rlpipe COMMAND ...`, which is the same as `python -m rlpipe.COMMAND ...`."""

import argparse
import importlib
import sys

from rlpipe import __version__

COMMANDS = {
    "train": "train a policy, resume a run, or run a sweep",
    "eval": "evaluate a run's policy",
    "ope": "estimate policies' returns from logs, with no simulator",
    "collect": "record episodes of a trained policy or of a script",
    "audit": "describe a data set and find its faults",
    "convert": "write a data set in another format",
    "report": "compare runs in a table",
    "export": "write a policy as ONNX or as a torch.export program",
    "serve": "serve a policy to robots, over openpi's websocket protocol",
}


def main() -> None:
    parser = argparse.ArgumentParser("rlpipe", description="Load recorded experience, and train policies on it.")
    parser.add_argument("--version", action="version", version=f"rlpipe {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, purpose in COMMANDS.items():
        commands.add_parser(name, help=purpose)
    command = parser.parse_args(sys.argv[1:2] or ["--help"]).command
    del sys.argv[1]
    sys.path.insert(0, "")  # as `python -m` does, so that both find a module in the working directory
    importlib.import_module(f"rlpipe.cli.{command}").main()
