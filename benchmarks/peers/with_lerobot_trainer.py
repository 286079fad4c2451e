"""LeRobot's own trainer, with its default loader and optimiser. `step_speed.py` runs this in LeRobot's environment.

ACT is LeRobot's. It has no policy like `flow`, so there it trains rlpipe's network, and only the trainers differ.
"""

import sys
import tempfile
from typing import Any

import contender
import torch
from lerobot.policies.act import modeling_act
from lerobot.scripts import lerobot_train

FLOW_CHUNK = 32


def use_flow(root: str) -> None:
    """Put rlpipe's `flow` in place of the model and the loss of LeRobot's ACT policy."""
    from tensordict import TensorDict

    import rlpipe

    buffer = rlpipe.load(root, frames="video")
    modeling_act.ACT = lambda _: rlpipe.make_objective("flow", buffer)

    def forward(policy: Any, batch: dict[str, Any]) -> tuple[torch.Tensor, dict[str, float]]:
        seen = {tuple(name.split(".")): batch[name][:, None] for name in policy.config.input_features}
        rows = TensorDict(seen | {"action": batch["action"], ("mask", "action"): ~batch["action_is_pad"]})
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
        lerobot_train.main()


if __name__ == "__main__":
    main()
