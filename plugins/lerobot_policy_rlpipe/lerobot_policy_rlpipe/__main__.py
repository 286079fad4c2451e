"""Write LeRobot's files for a run into RUN/lerobot, the folder that `lerobot-rollout --policy.path` takes."""

import argparse
from pathlib import Path

from lerobot.configs.types import FeatureType, PolicyFeature

import rlpipe
from lerobot_policy_rlpipe.configuration_rlpipe import RlpipeConfig
from lerobot_policy_rlpipe.processor_rlpipe import make_rlpipe_pre_post_processors


def main() -> None:
    parser = argparse.ArgumentParser("python -m lerobot_policy_rlpipe", description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--checkpoint", default="last", help="last (the default), best or a step")
    given = parser.parse_args()
    try:
        policy = rlpipe.load_policy(given.run, given.checkpoint)
    except rlpipe.RlpipeError as error:
        parser.exit(1, f"error: {error}\n")
    if len(policy.action_shape) != 1:
        parser.exit(1, "error: LeRobot's robots take one vector of continuous actions, and this policy gives none\n")
    inputs = {
        "observation.state" if key == "observation" else ".".join(key): PolicyFeature(
            FeatureType.VISUAL if "images" in key else FeatureType.STATE, shape
        )
        for key, shape in policy.inputs.items()
        if key != ("observation", "instruction")
    }
    outputs = {"action": PolicyFeature(FeatureType.ACTION, policy.action_shape)}
    config = RlpipeConfig(input_features=inputs, output_features=outputs, checkpoint=given.checkpoint, device="cpu")
    for part in (config, *make_rlpipe_pre_post_processors(config)):
        part.save_pretrained(folder := given.run / "lerobot")
    print(f"Give lerobot-rollout --policy.path={folder}")
    if names := policy.names.get("action"):
        print(f"The robot's joints must come in this order: {', '.join(names)}")


if __name__ == "__main__":
    main()
