"""Write a data set in another tool's format, and say what that format cannot hold."""

import argparse
from pathlib import Path

from rlpipe.cli.common import as_command
from rlpipe.data.conversion import TARGETS, convert
from rlpipe.data.sources import LoadOptions
from rlpipe.files import stoppable


def main() -> None:
    parser = argparse.ArgumentParser("python -m rlpipe.convert", description=__doc__)
    parser.add_argument("source", help="anything that rlpipe.load reads: a file, a folder, an id or a task")
    parser.add_argument("target", type=Path, help="a new file for d4rl, or else a new folder")
    parser.add_argument("--to", required=True, choices=TARGETS)
    parser.add_argument("--time-limit", type=int, metavar="STEPS", help="for a source that does not mark timeouts")
    parser.add_argument("--fps", type=float, help="the frame rate, in place of the source's")
    parser.add_argument("--cameras", nargs="*", metavar="NAME", help="the cameras to keep; all by default")
    parser.add_argument("--policy", metavar="NAME", help="in an RLlib log of several policies, the one to keep")
    parser.add_argument("--skip-damaged", action="store_true", help="leave out damaged lines, episodes and files")
    parser.add_argument("--timeout-at", type=int, metavar="STEPS", help="a terminal at this length is a timeout")
    parser.add_argument("--cut-at", type=int, nargs="+", metavar="ROW", help="rows that end an episode")
    parser.add_argument("--exclude-episodes", type=int, nargs="+", metavar="NUMBER", help="episodes to leave out")
    given = vars(parser.parse_args())
    source, target, kind = (given.pop(name) for name in ("source", "target", "to"))
    try:
        options = LoadOptions(**given)
    except ValueError as error:
        parser.error(str(error))
    with as_command(), stoppable():
        result = convert(source, target.expanduser(), kind, options)
    print(f"Wrote {result.episodes:,} episodes ({result.rows:,} rows) to {target}")
    for loss in result.losses:
        print(f"The {kind} format cannot hold {loss}.")
