"""Describe a data set, and find wrong episode ends and other faults in it. The exit status is 1 for errors."""

import argparse
import json
import sys
from pathlib import Path

from rlpipe.analysis.audit.scan import audit
from rlpipe.analysis.audit.summary import as_object, as_text
from rlpipe.cli.common import as_command
from rlpipe.files import stoppable, write_output


def main() -> None:
    parser = argparse.ArgumentParser("python -m rlpipe.audit", description=__doc__)
    parser.add_argument("source", help="anything that rlpipe.load reads: a file, a folder, an id or a task")
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the text")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write one page, with histograms, traces and frames")
    parser.add_argument("--time-limit", type=int, metavar="STEPS", help="the environment's, if the data does not tell")
    parser.add_argument("--action-bounds", type=float, nargs=2, metavar=("LOW", "HIGH"), help="likewise")
    parser.add_argument("--cameras", nargs="*", metavar="NAME", help="the cameras to look at; all by default")
    parser.add_argument("--policy", metavar="NAME", help="in an RLlib log of several policies, the one to keep")
    given = vars(parser.parse_args())
    source, wants_json, page = (given.pop(name) for name in ("source", "json", "html"))
    if given["time_limit"] is not None and given["time_limit"] < 1:
        parser.error("--time-limit must be at least 1")
    if (bounds := given["action_bounds"]) and not bounds[0] <= bounds[1]:
        parser.error("--action-bounds takes the lower bound first")
    if page and page.suffix.lower() not in (".html", ".htm") and page.expanduser().exists():
        parser.error(f"--html would replace {page}, which is not a web page")
    with as_command(), stoppable():
        result = audit(source, **given)
        print(json.dumps(as_object(result), allow_nan=False) if wants_json else as_text(result), flush=True)
        if page:
            from rlpipe.analysis.audit.page import as_html  # Matplotlib takes half a second

            write_output(page, as_html(result))
    sys.exit(1 if result.errors else 0)
