"""Write a run's policy as one file that runs without rlpipe, on raw observations and at any batch size."""

import argparse

from rlpipe.cli.common import as_command
from rlpipe.cli.trained import add_policy_arguments, open_named_policy
from rlpipe.files import stoppable


def main() -> None:
    parser = argparse.ArgumentParser("rlpipe export", description=__doc__)
    add_policy_arguments(parser, file_help="NAME.onnx, or NAME.pt2 for a torch.export program")
    given = parser.parse_intermixed_args()
    with as_command(), stoppable():
        policy, step, profile = open_named_policy(given)
        from rlpipe.policies.export import export

        metadata, difference = export(policy, given.file.expanduser(), profile, step=step)
    print(f"Wrote the policy of step {step:,} to {given.file}")
    for side in ("input", "output"):
        for tensor in metadata[f"{side}s"]:
            print(f"  {side:6}  {tensor['name']}: {tensor['dtype']} ({', '.join(map(str, tensor['shape']))})")
    print(f"On trial inputs, its actions differ from the policy's by at most {difference:.2g}.")
