"""A robot's control loop for `rlpipe serve`. The next chunk is planned while the last one runs.

    python examples/robot_client.py --port 8000 --prompt "Pick up the cube"

`PretendArm` stands in for a driver. Give `control` your own, with the same two methods.
"""

import argparse
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from openpi_client.websocket_client_policy import WebsocketClientPolicy


class PretendArm:
    """Its joints go where they are sent, and its cameras see grey."""

    def __init__(self, metadata: dict[str, Any]) -> None:
        self.joints = np.zeros(metadata["inputs"]["observation.state"], np.float32)
        self.frames = {name: np.full(shape, 128, np.uint8) for name, shape in metadata["cameras"].items()}

    def observe(self) -> dict[str, Any]:
        return {"state": self.joints.copy(), "images": self.frames}

    def move(self, action: np.ndarray) -> None:
        self.joints[: len(action)] = action[: len(self.joints)]


def control(server: WebsocketClientPolicy, arm: Any, *, steps: int, delay: int, prompt: str | None) -> int:
    """Run one episode, and return how often a chunk came too late. `delay` is the steps that a request may take."""
    metadata, late = server.get_server_metadata(), 0
    task = {} if prompt is None else {"prompt": prompt}
    execute = max(1, metadata["chunk_length"] // 2)
    delay = min(delay, execute - 1)
    chunk, place = server.infer(arm.observe() | task | {"reset": True})["actions"], 0
    coming: Future[dict[str, Any]] | None = None
    with ThreadPoolExecutor(1) as planner:
        for _ in range(steps):
            due = time.monotonic() + 1 / (metadata["fps"] or 30)
            if place == execute:
                coming = planner.submit(server.infer, arm.observe() | task | {"executed": execute, "delay": delay})
            if coming and place == execute + delay:
                late += bool(delay) and not coming.done()
                chunk, place, coming = coming.result()["actions"], delay, None  # it starts at the request's step
            arm.move(chunk[place])
            place += 1
            time.sleep(max(0, due - time.monotonic()))
    return late


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--api-key")
    parser.add_argument("--prompt", help="the instruction, for a policy that reads one")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--delay", type=int, default=4, help="the steps that a request may take")
    given = parser.parse_args()
    client = WebsocketClientPolicy(given.host, given.port, given.api_key)
    robot = PretendArm(client.get_server_metadata())
    waits = control(client, robot, steps=given.steps, delay=given.delay, prompt=given.prompt)
    print(f"Ran {given.steps} steps, and waited for {waits} late chunks. The joints are at {robot.joints.round(2)}")
