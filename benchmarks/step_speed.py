"""Whole training steps from video, against LeRobot's trainer: decoding, both passes and the optimiser. Linux only.

Both train at their default sizes, on batches of 8 rows with two 640 by 480 cameras.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from made_videos import write_clip, write_lerobot, write_repeats
from processes import PEERS, Contender
from rounds import compare
from safetensors.torch import save_file
from torchvision.models import resnet18

EPISODES, BATCH = 50, 8
STEPS_IN_A_ROUND = {"act": 1, "flow": 6}
PRETRAINED = {"act": "algo.pretrained", "flow": "+encoder.kwargs.pretrained"}


def commands(algo: str, data: Path, lerobot: str) -> dict[str, list[str]]:
    ours = [sys.executable, str(PEERS / "with_rlpipe.py"), f"algo={algo}", f"data.path={data}", "data.frames=video"]
    # Random weights take as long as ImageNet's, and need no download. LeRobot keeps no average of the weights.
    save_file(resnet18().state_dict(), weights := data.with_name("resnet.safetensors"))
    ours += [f"train.batch_size={BATCH}", "train.ema=null", f"{PRETRAINED[algo]}={weights}"]
    return {"LeRobot": [lerobot, str(PEERS / "with_lerobot_trainer.py"), algo, str(data), str(BATCH)], "rlpipe": ours}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "lerobot", metavar="PYTHON", help="an interpreter that has lerobot[dataset,training] and rlpipe"
    )
    parser.add_argument("--algos", nargs="+", choices=STEPS_IN_A_ROUND, default=list(STEPS_IN_A_ROUND))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        video = write_repeats(folder / "video.mp4", write_clip(folder / "clip.mp4"))
        data = write_lerobot(folder / "data", EPISODES, video)
        for algo in args.algos:
            with ExitStack() as exits:
                loops = {
                    tool: exits.enter_context(closing(Contender(command, folder / f"{algo}-{tool}")))
                    for tool, command in commands(algo, data, args.lerobot).items()
                }
                compare(f"Steps of {algo} per second", loops, rounds=args.rounds, count=STEPS_IN_A_ROUND[algo])


if __name__ == "__main__":
    main()
