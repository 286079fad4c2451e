"""Evaluate a run's policy, and write eval.json into its folder.

usage: rlpipe eval run=FOLDER [eval.checkpoint=last|best|STEP] [eval.KEY=VALUE] [env.id=NAME]
                   [device=auto|cpu|cuda|mps] [amp=false|true|bf16|fp16] [data.path=PATH]
                   [algo.execute=N] [algo.ensemble=X] [algo.sampler=ddpm|ddim] [algo.sampling_steps=N]
                   [algo.plan=true|false] [algo.samples=N] [algo.iterations=N] [algo.target_return=X]
                   [algo.prior=X] [algo.realtime=true|false] [eval.delay=STEPS] [env.instruction=TEXT]
                   [algo._target_=MODULE.CLASS] [encoder.name=MODULE.CLASS] [--config-dir DIR]

Settings that are not given are those of the run. With no simulator, it compares actions on held-out episodes.
A run folder never imports code, so name an algorithm or an encoder of your own again.
"""

import sys

from rlpipe.cli.common import as_command
from rlpipe.config import compose
from rlpipe.imports import import_torchrl


def main() -> None:
    if {"-h", "--help"}.intersection(sys.argv):
        print(__doc__)
        return
    with as_command():
        overrides = compose.parse(compose.quote_paths(compose.use_config_dir(sys.argv[1:])[0]))
        import_torchrl()
        from rlpipe.runs.evaluate import evaluate_run
        from rlpipe.training.hooks.evaluation import describe_results
        from rlpipe.training.hooks.validation import describe_validation

        report = evaluate_run(overrides)
        if "validation" in report:
            print(f"Step {report['step']:,}: {describe_validation(report['validation'])}")
        else:
            print(f"{report['env']}, step {report['step']:,}: {describe_results(report)}")
