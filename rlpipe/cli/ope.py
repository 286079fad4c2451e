"""Estimate each run's discounted return from logs alone, and name the best. It needs no simulator."""

import argparse
import json
from pathlib import Path

from rlpipe.cli.arguments import number
from rlpipe.cli.common import as_command
from rlpipe.files import stoppable, write_output
from rlpipe.imports import import_torchrl


def main() -> None:
    parser = argparse.ArgumentParser("rlpipe ope", description=__doc__)
    about = "a run, or a folder above runs; algo.NAME=VALUE and encoder.name=CLASS are taken as for export"
    parser.add_argument("runs", nargs="+", metavar="RUN", help=about)
    parser.add_argument("--data", metavar="SOURCE", help="the logs to judge on; by default the first run's own")
    parser.add_argument("--discount", type=number(float, 0, 1), metavar="G", help="by default the runs' own, or 0.99")
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the text")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write one page, with where each policy departs")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--checkpoint", default="last", metavar="WHICH", help="last (the default), best or a step")
    which.add_argument("--pick-best", action="store_true", help="estimate every kept checkpoint, and save best.pt")
    parser.add_argument("--config-dir", metavar="DIR", help="the folder of your own algorithm, as for train")
    given = parser.parse_intermixed_args()
    settings = [word for word in given.runs if word.startswith(("algo.", "encoder.")) and "=" in word]
    if not (runs := [word for word in given.runs if word not in settings]):
        parser.error("give at least one RUN")
    if (page := given.html) and page.suffix.lower() not in (".html", ".htm") and page.expanduser().exists():
        parser.error(f"--html would replace {page}, which is not a web page")
    with as_command(), stoppable():
        import_torchrl()
        from rlpipe.analysis.ope.evaluation import evaluate, save
        from rlpipe.analysis.ope.summary import as_object, as_text
        from rlpipe.config import compose

        if given.config_dir:
            compose.use_config_dir(["--config-dir", given.config_dir])
        checkpoint, overrides = None if given.pick_best else given.checkpoint, compose.parse(settings)
        result = evaluate(runs, data=given.data, discount=given.discount, checkpoint=checkpoint, overrides=overrides)
        print(json.dumps(as_object(result), allow_nan=False) if given.json else as_text(result), flush=True)
        if not overrides.keys() - {"algo._target_", "encoder.name"}:  # or it is not the run's own policy
            save(result, as_best=given.pick_best)
        if page:
            from rlpipe.analysis.ope.page import as_html  # Matplotlib takes half a second

            write_output(page, as_html(result))
