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


def source_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the source, and the flags that say how to read it."""
    parser = argparse.ArgumentParser(f"rlpipe {command}", description=description)
    parser.add_argument("source", help="anything that rlpipe.load reads: a file, a folder, a glob, an id or a task")
    parser.add_argument("--format", metavar="NAME", help="the source's, such as d4rl or rllib; detected by default")
    parser.add_argument("--time-limit", type=STEPS, metavar="STEPS", help="the episodes' limit, if the data lacks it")
    parser.add_argument("--cameras", nargs="*", metavar="NAME", help="the cameras to read; all by default")
    parser.add_argument("--policy", metavar="NAME", help="in an RLlib log of several policies, the one to keep")
    return parser
