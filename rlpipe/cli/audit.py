"""Describe a data set, and find wrong episode ends and other faults in it. The exit status is 1 for errors."""

import json
import sys
from pathlib import Path

from rlpipe.cli.arguments import number, source_parser
from rlpipe.cli.common import as_command
from rlpipe.files import stoppable, write_output


def main() -> None:
    parser, bound = source_parser("audit", __doc__), number(float, -float("inf"), float("inf"))
    parser.add_argument("--action-bounds", type=bound, nargs=2, metavar=("LOW", "HIGH"), help="if the data lacks them")
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the text")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write one page, with histograms, traces and frames")
    given = vars(parser.parse_args())
    source, wants_json, page = (given.pop(name) for name in ("source", "json", "html"))
    if (bounds := given["action_bounds"]) and bounds[0] > bounds[1]:
        parser.error("--action-bounds takes the lower bound first")
    if page and page.suffix.lower() not in (".html", ".htm") and page.expanduser().exists():
        parser.error(f"--html would replace {page}, which is not a web page")
    with as_command(), stoppable():
        from rlpipe.analysis.audit.scan import audit
        from rlpipe.analysis.audit.summary import as_object, as_text

        result = audit(source, **given)
        print(json.dumps(as_object(result), allow_nan=False) if wants_json else as_text(result), flush=True)
        if page:
            from rlpipe.analysis.audit.page import as_html  # Matplotlib takes half a second

            write_output(page, as_html(result))
    sys.exit(1 if result.errors else 0)
