"""LeRobot's own trainer, with its default loader and optimiser. `step_speed.py` runs this in LeRobot's environment.

ACT is LeRobot's. It has no policy like `flow`, so there it trains rlpipe's network, and only the trainers differ.
"""

import sys
import tempfile
from dataclasses import replace
from typing import Any

import contender
import torch
from lerobot.policies.act import modeling_act
from lerobot.scripts import lerobot_train

FLOW_CHUNK, FLOW_SIZE = 32, (224, 299)


def use_flow(root: str) -> None:
    """Put rlpipe's `flow` in place of the model and the loss of LeRobot's ACT policy."""
    from tensordict import TensorDict

    import rlpipe
    from rlpipe.config.compose import compose
    from rlpipe.networks.encoders import EncoderSettings
    from rlpipe.policies.inputs import Camera
    from rlpipe.runs.objective import build_objective
    from rlpipe.runs.profile import profile_of

    profile = profile_of(rlpipe.load(root, frames="video", image_size=FLOW_SIZE).storage, images=True)
    profile = replace(profile, encoder=EncoderSettings("resnet18_imagenet"))
    modeling_act.ACT = lambda _: build_objective(compose(["task=custom", "algo=flow"]).algo, profile)
    Camera.preprocess = lambda _, frames: frames  # LeRobot has already scaled them

    def forward(policy: Any, batch: dict[str, Any]) -> tuple[torch.Tensor, dict[str, float]]:
        rows = TensorDict({"action": batch["action"], ("mask", "action"): ~batch["action_is_pad"]})
        for name in policy.config.image_features:  # LeRobot's policies resize their frames in this way
            batch[name] = torch.nn.functional.interpolate(batch[name], FLOW_SIZE, mode="bilinear")
        rows.update({tuple(name.split(".")): batch[name][:, None] for name in policy.config.input_features})
        return policy.model.flow_loss(rows), {}

    modeling_act.ACTPolicy.forward = forward


def main() -> None:
    algo, root, batch_size = sys.argv[1:]
    update_policy, left = lerobot_train.update_policy, 1

    def obeying(*args: Any, **options: Any) -> Any:
        nonlocal left
        results, left = update_policy(*args, **options), left - 1
        if not left and not (left := contender.orders()):
            sys.exit()
        return results

    lerobot_train.update_policy = obeying
    with tempfile.TemporaryDirectory() as out:
        sys.argv[1:] = [
            *("--dataset.repo_id=made/videos", f"--dataset.root={root}", f"--batch_size={batch_size}"),
            *("--policy.type=act", "--policy.device=cpu", "--policy.push_to_hub=false", f"--output_dir={out}/run"),
            "--policy.pretrained_backbone_weights=null",
        ]
        if algo == "flow":
            use_flow(root)
            sys.argv += [f"--policy.chunk_size={FLOW_CHUNK}", f"--policy.n_action_steps={FLOW_CHUNK}"]
            sys.argv.append('--policy.normalization_mapping={"VISUAL": "IDENTITY"}')  # the network does that
        lerobot_train.main()


if __name__ == "__main__":
    main()
