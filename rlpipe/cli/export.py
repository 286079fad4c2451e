"""Write a run's policy as one file that runs without rlpipe, on raw observations and at any batch size."""

import argparse
from pathlib import Path

from rlpipe.cli.common import as_command
from rlpipe.errors import RlpipeError
from rlpipe.files import stoppable
from rlpipe.imports import import_torchrl

_SETTINGS_HELP = (
    "algo.NAME=VALUE changes how the policy acts, as for eval. "
    "algo._target_=MODULE.CLASS and encoder.name=MODULE.CLASS name classes of your own"
)


def main() -> None:
    parser = argparse.ArgumentParser("rlpipe export", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a run")
    parser.add_argument("file", type=Path, metavar="FILE", help="NAME.onnx, or NAME.pt2 for a torch.export program")
    parser.add_argument("acting", nargs="*", default=[], metavar="KEY=VALUE", help=_SETTINGS_HELP)
    parser.add_argument("--checkpoint", default="last", metavar="WHICH", help="last (the default), best or a step")
    parser.add_argument("--config-dir", metavar="DIR", help="the folder of your own algorithm, as for train")
    given = parser.parse_intermixed_args()
    with as_command(), stoppable():
        import_torchrl()
        from rlpipe.config import compose
        from rlpipe.policies.export import export
        from rlpipe.policies.stored import acting_names
        from rlpipe.runs.policy import OWN_CLASSES, open_policy

        if given.config_dir:
            compose.use_config_dir(["--config-dir", given.config_dir])
        overrides, known = compose.parse(given.acting), [*(f"algo.{name}" for name in acting_names()), *OWN_CLASSES]
        if unknown := [key for key in overrides if key not in known]:
            raise RlpipeError(f"{unknown[0]} cannot change here. These can: {', '.join(known)}")
        policy, step, profile = open_policy(given.folder.expanduser(), given.checkpoint, overrides)
        metadata, difference = export(policy, given.file.expanduser(), profile, step=step)
    print(f"Wrote the policy of step {step:,} to {given.file}")
    for side in ("input", "output"):
        for tensor in metadata[f"{side}s"]:
            print(f"  {side:6}  {tensor['name']}: {tensor['dtype']} ({', '.join(map(str, tensor['shape']))})")
    print(f"On trial inputs, its actions differ from the policy's by at most {difference:.2g}.")
