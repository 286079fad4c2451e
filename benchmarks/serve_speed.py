"""Time `rlpipe serve` with two 640x480 frames, while other clients drop their connections and send rubbish."""

import argparse
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from openpi_client import msgpack_numpy
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets import ConnectionClosed
from websockets.sync.client import connect

import rlpipe

CAMERAS, SHAPE = ("front", "wrist"), (480, 640, 3)


def train(folder: Path, rng: np.random.Generator) -> None:
    values = rng.normal(size=(8, 6)).astype(np.float32)
    frames = {f"images/{name}": rng.integers(256, size=(8, *SHAPE), dtype=np.uint8) for name in CAMERAS}
    data = rlpipe.Recording(
        source="made", observations={"state": values, **frames}, actions=values, episode_lengths=[8]
    )
    small = ["algo=bc", "data.cameras=[front,wrist]", "data.image_size=48", "train.steps=2", "train.batch_size=4"]
    rlpipe.fit("task=custom", f"out={folder}", *small, data=data)


def misbehave(port: int, request: dict[str, object], rng: np.random.Generator) -> bool:
    """Be a bad client, and tell whether the server answered with an action where it must not."""
    message, kind = msgpack_numpy.packb(request), rng.integers(6)
    if kind == 0:
        with socket.create_connection(("127.0.0.1", port)) as plain:
            plain.sendall(rng.bytes(200))
        return False
    with connect(f"ws://127.0.0.1:{port}", compression=None) as client, suppress(ConnectionClosed):
        client.recv()
        not_finite = msgpack_numpy.packb(request | {"state": np.full(6, np.nan)})
        client.send([message, rng.bytes(1000), message[:-1000], not_finite, "text"][kind - 1])
        if kind > 1:
            return not isinstance(client.recv(), str)
        client.socket.shutdown(socket.SHUT_RDWR)  # it drops before its reply
    return False


def measure(folder: Path, server: subprocess.Popen[str], count: int, rng: np.random.Generator) -> None:
    port, policy = int(server.stdout.readline().rpartition(":")[2]), rlpipe.load_policy(folder)
    requests = [
        {
            "state": rng.normal(size=6),
            "images": {name: rng.integers(256, size=SHAPE, dtype=np.uint8) for name in CAMERAS},
        }
        for _ in range(10)
    ]
    expected = [policy.predict_action_chunk(request) for request in requests]
    client, times, memory, wrong = WebsocketClientPolicy("127.0.0.1", port), [], [], 0
    process = psutil.Process(server.pid)
    for number in range(count):
        which, started = rng.integers(len(requests)), time.perf_counter()
        reply = client.infer(requests[which])
        timing = reply["server_timing"]
        times.append([1000 * (time.perf_counter() - started), timing["infer_ms"], timing.get("prev_total_ms", np.nan)])
        wrong += not np.allclose(reply["actions"], expected[which], atol=1e-6)
        if number % 10 == 0:
            wrong += misbehave(port, requests[which], rng)
        if (number + 1) % (count // 10) == 0:
            memory.append(process.memory_info().rss // 10**6)
    trip, inference, total = np.array(times).T
    for name, values in {
        "The policy, with its checks and resizing": inference,
        "The server's own time, from a whole request to the sent reply": total[1:] - inference[:-1],
        "The client's round trip without the policy": trip - inference,
    }.items():
        print(f"{name}: {np.median(values):.2f} ms (median), {np.quantile(values, 0.99):.2f} (99th percentile)")
    print(f"{wrong} wrong replies to {count:,} good and {count // 10:,} bad clients' requests")
    print(f"The server's memory after each tenth, in MB: {memory}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    given, generator = parser.parse_args(), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        train(run := Path(name) / "run", generator)
        command = [sys.executable, "-m", "rlpipe.serve", str(run), "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as started_server:
            try:
                measure(run, started_server, given.requests, generator)
            finally:
                started_server.terminate()
