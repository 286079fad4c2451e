"""The flags that `audit` and `convert` share, and the types of numbers in flags."""

import argparse
from collections.abc import Callable
from typing import Any


def number(kind: type[int] | type[float], low: float, high: float) -> Callable[[str], Any]:
    """Return an argparse type for numbers from `low` to `high`."""

    def parse(text: str) -> Any:
        try:
            if low <= (value := kind(text)) <= high:
                return value
        except ValueError:
            pass
        wanted = f"a whole number from {low:,} to {high:,}" if kind is int else f"a number from {low:g} to {high:g}"
        raise argparse.ArgumentTypeError(f"must be {wanted}, not {text[:30]}{'...' * (len(text) > 30)}")

    return parse


STEPS, INDEX = number(int, 1, 10**18), number(int, 0, 10**18)


class ColumnFlag(argparse.Action):
    """Gathers each `--column ROLE=A,B` into one dict."""

    def __call__(self, parser: argparse.ArgumentParser, given: argparse.Namespace, text: Any, _: Any = None) -> None:
        role, equals, names = text.partition("=")
        roles = getattr(given, self.dest) or {}
        if not equals or role in roles:
            parser.error(f"--column takes ROLE=NAME or ROLE=A,B, once for each role, not {text!r}")
        setattr(given, self.dest, roles | {role: [name.strip() for name in names.split(",") if name.strip()]})


def source_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the source, and the flags that say how to read it."""
    parser = argparse.ArgumentParser(f"rlpipe {command}", description=description)
    parser.add_argument("source", help="anything that rlpipe.load reads: a file, a folder, a glob, an id or a task")
    parser.add_argument("--format", metavar="NAME", help="the source's, such as d4rl or rllib; detected by default")
    parser.add_argument("--time-limit", type=STEPS, metavar="STEPS", help="the episodes' limit, if the data lacks it")
    parser.add_argument("--cameras", nargs="*", metavar="NAME", help="the cameras to read; all by default")
    parser.add_argument("--policy", metavar="NAME", help="in an RLlib log of several policies, the one to keep")
    about = "the columns that play a role, such as action=price; give it once for each role"
    parser.add_argument("--column", dest="columns", action=ColumnFlag, metavar="ROLE=A,B", help=about)
    parser.add_argument("--follow-links", action="store_true", help="allow links that lead outside the data set")
    return parser
