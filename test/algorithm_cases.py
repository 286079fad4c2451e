"""What the tests that run over every algorithm need to know about each one.

An algorithm in `rlpipe/objectives/NAME.py` may have a file `objectives/cases/NAME.py` that replaces these defaults.
"""

import functools
import runpy
from pathlib import Path
from types import SimpleNamespace

from rlpipe.config.compose import compose

DEFAULTS = {
    "TINY": {},  # settings that make it cheap, besides a small `hidden`
    "DISCRETE": False,
    "ONLINE": True,
    "SAME_NOISE": (),  # overrides without which compiled or distributed updates cannot equal eager ones
    "WHEN_COMPILED": (),  # overrides that keep its graph short, and its rounding in bounds
    "RESET_INFOS": {},  # what its policy needs from an environment's reset
    "add_columns": lambda data: data,
}
CASES = {path.stem: runpy.run_path(str(path)) for path in Path(__file__).parent.glob("objectives/cases/*.py")}
RESET_INFOS = {name: value for each in CASES.values() for name, value in each.get("RESET_INFOS", {}).items()}


@functools.cache
def case(algo):
    settings = compose(["task=custom", f"algo={algo}"]).algo
    found = SimpleNamespace(**DEFAULTS | CASES.get(settings["_target_"].split(".")[-2], {}))
    found.TINY = ({"hidden": [16, 16]} if "hidden" in settings else {}) | found.TINY
    return found
