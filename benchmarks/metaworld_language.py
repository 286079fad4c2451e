"""Score a policy for MT10 with its own instructions, with new wordings, with another task's, and under a delay."""

import argparse
from contextlib import closing
from itertools import pairwise, permutations

import numpy as np
import torch
from tensordict import TensorDictBase

import rlpipe
from rlpipe.envs.evaluator import Evaluator
from rlpipe.envs.make import EnvSpec
from rlpipe.envs.sims.metaworld import INSTRUCTIONS, MT10, id_of

# A language model wrote these before any policy was scored on them.
REWORDED = {
    "reach": "Bring your hand to the target position",
    "push": "Slide the puck along the table to the target",
    "pick-place": "Grab the puck, lift it and take it to the target",
    "door-open": "Pull the door open",
    "drawer-open": "Pull the drawer out",
    "drawer-close": "Push the drawer shut",
    "button-press-topdown": "Push down on the button",
    "peg-insert-side": "Put the peg in the hole",
    "window-open": "Slide the window open",
    "window-close": "Shut the window",
}
SCENES = [("reach", "push", "pick-place"), ("drawer-open", "drawer-close"), ("window-open", "window-close")]


def score(policy: rlpipe.Policy, task: str, instruction: str, episodes: int, delay: int = 0) -> float:
    spec = EnvSpec(id_of(task), instruction=instruction)
    with closing(Evaluator([spec], episodes=episodes, batch_size=min(10, episodes), seed=0, delay=delay)) as evaluator:
        return 100 * evaluator(policy, torch.device("cpu"))["success_rate"]


def delayed(run: str, episodes: int, delay: int, *, realtime: bool) -> str:
    """Also measure how far the action jumps where a new chunk takes over, and at other steps."""
    policy, steps = rlpipe.load_policy(run, realtime=realtime), []

    def record(_: object, inputs: object, output: TensorDictBase) -> None:
        steps.append((int(policy.memory.age[0]) - 1, output["action"].clone(), output["observation", "state"].clone()))

    policy.register_forward_hook(record)
    success = np.mean([score(policy, task, INSTRUCTIONS[task], episodes, delay) for task in MT10])
    jumps: dict[bool, list[torch.Tensor]] = {True: [], False: []}
    for (_, before, seen), (age, after, now) in pairwise(steps):
        if age:
            running = (seen != now).any(1)  # a finished episode repeats its inputs
            jumps[age > policy.execute and age % policy.execute == delay].append((after - before).norm(dim=1)[running])
    at_switch, within = (torch.cat(jumps[each]).mean() for each in (True, False))
    return f"success {success:.1f}%, jump {at_switch:.3f} between chunks and {within:.3f} within them"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("parts", nargs="*", default=["own", "reworded", "swapped", "delayed"])
    parser.add_argument("--episodes", type=int, default=50, help="for each task")
    given = parser.parse_args()
    policy = rlpipe.load_policy(given.run)
    cases = {
        "own": [(task, INSTRUCTIONS[task]) for task in MT10],
        "reworded": list(REWORDED.items()),
        "swapped": [(task, INSTRUCTIONS[other]) for scene in SCENES for task, other in permutations(scene, 2)],
    }
    for part in given.parts:
        if part == "delayed":
            for realtime in (False, True):
                print(f"Delay 4, {realtime=}: {delayed(given.run, given.episodes, 4, realtime=realtime)}", flush=True)
            continue
        scores = [score(policy, task, text, given.episodes) for task, text in cases[part]]
        print(
            *(f"  {task}, told {text!r}: {each:.0f}%" for (task, text), each in zip(cases[part], scores, strict=True)),
            sep="\n",
        )
        print(f"With {part} instructions: {np.mean(scores):.1f}%", flush=True)


if __name__ == "__main__":
    main()
