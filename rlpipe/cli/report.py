"""Print a table of task by algorithm for the runs beneath some folders, beside the published scores."""

import argparse
from pathlib import Path

from rlpipe.analysis.report.cells import find_cells
from rlpipe.analysis.report.markup import as_csv, as_latex, as_markdown, as_text
from rlpipe.analysis.report.page import as_html
from rlpipe.cli.common import as_command
from rlpipe.files import stoppable, write_output

_WRITERS = {"markdown": as_markdown, "csv": as_csv, "latex": as_latex, "html": as_html}


def main() -> None:
    parser = argparse.ArgumentParser("python -m rlpipe.report", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="a run, or any folder above runs")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="write the tables as Markdown")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write one row per task and algorithm")
    parser.add_argument("--latex", type=Path, metavar="FILE", help="write the tables for \\input")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write one page, with curves and each run's settings")
    given = parser.parse_args()
    with as_command(), stoppable():
        cells = find_cells([folder.expanduser() for folder in given.folders])
        print(as_text(cells), end="")
        for name, writer in _WRITERS.items():
            if target := getattr(given, name):
                write_output(target, writer(cells))
