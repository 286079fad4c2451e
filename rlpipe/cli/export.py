"""Write a run's policy as one file that runs without rlpipe, on raw observations and at any batch size."""

import argparse
import signal
import sys
from pathlib import Path

from rlpipe.cli.common import as_command
from rlpipe.config import compose
from rlpipe.errors import RlpipeError
from rlpipe.policies.export import export
from rlpipe.policies.policy import Policy
from rlpipe.policies.stored import acting_names
from rlpipe.runs.policy import open_policy
from rlpipe.training.checkpoints import Checkpoint, Checkpoints


def main() -> None:
    parser = argparse.ArgumentParser("python -m rlpipe.export", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a run")
    parser.add_argument("file", type=Path, metavar="FILE", help="NAME.onnx, or NAME.pt2 for a torch.export program")
    parser.add_argument("acting", nargs="*", default=[], metavar="algo.NAME=VALUE", help="how it acts, as for eval")
    parser.add_argument("--checkpoint", default="last", metavar="WHICH", help="last (the default), best or a step")
    given = parser.parse_intermixed_args()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the partial file is removed
    with as_command():
        checkpoint = Checkpoints(given.folder.expanduser()).load(given.checkpoint)
        policy = _policy(checkpoint, given.acting, given.folder, given.checkpoint)
        metadata, difference = export(policy, given.file.expanduser(), step=checkpoint["step"])
    print(f"Wrote the policy of step {checkpoint['step']:,} to {given.file}")
    for side in ("input", "output"):
        for tensor in metadata[f"{side}s"]:
            print(f"  {side:6}  {tensor['name']}: {tensor['dtype']} ({', '.join(map(str, tensor['shape']))})")
    print(f"On trial inputs, its actions differ from the policy's by at most {difference:.2g}.")


def _policy(checkpoint: Checkpoint, overrides: list[str], folder: Path, which: str) -> Policy:
    if checkpoint["policy"]["description"] is None:
        raise RlpipeError(
            "this policy has classes that are not rlpipe's, and a checkpoint holds no code. "
            "Build it, call rlpipe.load_policy(..., into=it), and give that to torch.export.export"
        )
    names, acting = {f"algo.{name}": name for name in acting_names()}, compose.parse(overrides)
    if unknown := [key for key in acting if key not in names]:
        raise RlpipeError(f"{unknown[0]} cannot change here. These can: {', '.join(names)}")
    return open_policy(folder, which, acting)[0]
