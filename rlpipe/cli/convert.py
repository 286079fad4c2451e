"""Write a data set in another tool's format, and say what that format cannot hold."""

from pathlib import Path

from rlpipe.cli.arguments import INDEX, STEPS, number, source_parser
from rlpipe.cli.common import as_command
from rlpipe.files import stoppable


def main() -> None:
    parser = source_parser("convert", __doc__)
    parser.add_argument("target", type=Path, help="a new file for d4rl, or else a new folder")
    parser.add_argument("--to", required=True, metavar="FORMAT", help="d4rl, lerobot or minari")
    parser.add_argument("--fps", type=number(float, 1e-9, 1e6), help="the frame rate, in place of the source's")
    parser.add_argument("--skip-damaged", action="store_true", help="leave out damaged lines, episodes and files")
    parser.add_argument("--timeout-at", type=STEPS, metavar="STEPS", help="a terminal at this length is a timeout")
    parser.add_argument("--cut-at", type=INDEX, nargs="+", metavar="ROW", help="rows that end an episode")
    parser.add_argument("--exclude-episodes", type=INDEX, nargs="+", metavar="NUMBER", help="episodes to leave out")
    given = vars(parser.parse_args())
    source, target, kind = (given.pop(name) for name in ("source", "target", "to"))
    with as_command(), stoppable():
        from rlpipe.data.conversion import TARGETS, convert
        from rlpipe.data.sources import LoadOptions

        if kind not in TARGETS:
            parser.error(f"--to must be one of {', '.join(TARGETS)}, not {kind!r}")
        result = convert(source, target.expanduser(), kind, LoadOptions(**given))
    print(f"Wrote {result.episodes:,} episodes ({result.rows:,} rows) to {target}")
    for loss in result.losses:
        print(f"The {kind} format cannot hold {loss}.")
