"""The policy server, with openpi's own client, on loopback."""

import asyncio
import contextlib
import os
import pickle
import runpy
import subprocess
import threading
import urllib.request

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlpipe
from helpers import ROOT, need, tiny
from rlpipe.serving import messages

SIZE = (24, 32)
RNG = np.random.default_rng(0)
FRONT, WRIST = RNG.integers(1, 256, (2, *SIZE, 3), dtype=np.uint8)
STATE = np.array([0.5, -0.5, 0.1], np.float32)
REQUEST = {"observation.state": STATE, "observation.images.front": FRONT, "observation.images.wrist": WRIST}


def make_policy(algo, **changes):
    frames = np.random.default_rng(0).integers(256, size=(12, *SIZE, 3), dtype=np.uint8)
    values = np.linspace(-1, 1, 36, dtype=np.float32).reshape(12, 3)
    recording = rlpipe.Recording(
        source="arm",
        observations={"state": values, "images/front": frames, "images/wrist": frames},
        actions=values,
        episode_lengths=[12],
        metadata={"fps": 30, "names": {"action": ["a", "b", "gripper"]}},
    )
    return rlpipe.make_objective(algo, rlpipe.load(recording), **tiny(algo) | changes).policy.eval()


@pytest.fixture(scope="module")
def act():
    return make_policy("act_small", chunk=4)


@contextlib.contextmanager
def serving(policy, **options):
    """Give a function that connects openpi's client, with the port as its attribute."""
    need("openpi_client")
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    from rlpipe.serving.server import PolicyServer

    server = PolicyServer(policy, **{"renamed": {}, "clip": False, "api_key": None, "max_bytes": 10**6} | options)
    loop, clients = asyncio.new_event_loop(), []

    async def start():
        return await server.listen("127.0.0.1", 0)

    async def stop():
        listening.close()
        await listening.wait_closed()

    def connect(**more):
        clients.append(WebsocketClientPolicy("127.0.0.1", connect.port, **more))
        return clients[-1]

    listening = loop.run_until_complete(start())
    connect.port = listening.sockets[0].getsockname()[1]
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        yield connect
    finally:
        for client in clients:
            client._ws.close()
        asyncio.run_coroutine_threadsafe(stop(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def test_the_first_message_describes_the_policy_and_replies_are_its_chunks(act):
    from openpi_client.action_chunk_broker import ActionChunkBroker

    act.reset()
    expected = np.stack([act.act(REQUEST) for _ in range(4)])
    with serving(act) as connect:
        metadata = (client := connect()).get_server_metadata()
        assert metadata["action_names"] == ["a", "b", "gripper"]
        assert metadata["cameras"] == {"front": [24, 32, 3], "wrist": [24, 32, 3]}
        assert (metadata["fps"], metadata["chunk_length"]) == (30, 4)
        assert set(client.infer(REQUEST)["server_timing"]) == {"infer_ms"}
        assert set(client.infer(REQUEST)["server_timing"]) == {"infer_ms", "prev_total_ms"}
        broker = ActionChunkBroker(client, 4)
        np.testing.assert_allclose([broker.infer(REQUEST)["actions"] for _ in range(4)], expected, atol=1e-6)
        with urllib.request.urlopen(f"http://127.0.0.1:{connect.port}/healthz") as health:
            assert health.read() == b"OK\n"


def test_the_usual_clients_keys_are_understood(act):
    from openpi_client.image_tools import resize_with_pad

    aloha = {"state": STATE, "images": {"cam_high": FRONT.transpose(2, 0, 1), "cam_left_wrist": WRIST}}
    libero = {"observation/state": STATE, "observation/image": FRONT, "observation/wrist_image": WRIST, "prompt": "go"}
    droid = {"observation/joint_position": STATE[:2], "observation/gripper_position": STATE[2:]}
    droid |= {"observation/exterior_image_1_left": FRONT, "observation/wrist_image_left": WRIST}
    ramp = np.broadcast_to(np.linspace(10, 240, 32).astype(np.uint8)[:, None], (*SIZE, 3))
    with serving(act, renamed={"images.cam_left_wrist": "wrist"}) as connect:
        for request in (aloha, libero, droid):
            np.testing.assert_allclose(
                connect().infer(request)["actions"], act.predict_action_chunk(REQUEST), atol=1e-6
            )
        padded = connect().infer(libero | {"observation/image": resize_with_pad(ramp, 224, 224)})["actions"]
    np.testing.assert_allclose(
        padded, act.predict_action_chunk(REQUEST | {"observation.images.front": ramp}), atol=3e-3
    )


def test_bad_requests_get_an_error_and_the_server_goes_on(act):
    bad = [
        ({"observation.state": STATE, "observation.images.front": FRONT}, "lacks observation.images.wrist"),
        (REQUEST | {"observation.state": STATE[:2]}, r"shape \(3,\)"),
        (REQUEST | {"observation.state": STATE * np.nan}, "must be finite"),
        (REQUEST | {"observation.state": STATE[None]}, "no batch axis"),
        (REQUEST | {"observation.state": "text"}, "needs numbers"),
        (REQUEST | {"observation.images.front": FRONT[:10]}, r"shape \(3, 24, 32\)"),
        (REQUEST | {"observation.images.front": np.ones((224, 224, 3), np.uint8)}, "is not that padded"),
        (REQUEST | {"delay": 1}, "delay needs executed"),
        (REQUEST | {"executed": -1}, "must be a number of steps"),
        ([1], "must be a map"),
    ]
    with serving(act) as connect:
        from websockets import ConnectionClosed

        good = connect()
        for request, message in bad:
            with pytest.raises(RuntimeError, match=message):
                (client := connect()).infer(request)
            with pytest.raises(ConnectionClosed, match="1011"):
                client._ws.recv()
        with pytest.raises(ConnectionClosed, match="1009"):
            connect().infer(REQUEST | {"more": np.zeros(10**6)})
        np.testing.assert_array_equal(good.infer(REQUEST)["actions"], act.predict_action_chunk(REQUEST))


@pytest.mark.parametrize(
    "data",
    [
        "text",
        pickle.dumps(REQUEST),
        msgpack.packb({"a": {b"__ndarray__": True, b"dtype": "|O", b"shape": [1], b"data": bytes(8)}}),
        msgpack.packb({"a": {b"__ndarray__": True, b"dtype": "<f4", b"shape": [10**12], b"data": bytes(4)}}),
        msgpack.packb({"a": {b"__ndarray__": True, b"dtype": "<f4", b"shape": [-1], b"data": bytes(4)}}),
        msgpack.packb({"a": {b"nd": True, b"type": "<f4"}}),
        msgpack.packb({"a": [[[]] * 200] * 200}),
        b"\x81\xa1a" * 500 + b"\x00",
    ],
    ids=range(8),
)
def test_only_plain_arrays_are_unpacked(data):
    with pytest.raises(rlpipe.DataError):
        messages.unpack(data)


@given(st.integers(0, 70), st.binary(min_size=1, max_size=3))
def test_a_damaged_request_is_a_map_or_an_error(place, noise):
    data = messages.pack({"state": STATE})
    with contextlib.suppress(rlpipe.DataError):
        assert isinstance(messages.unpack(data[:place] + noise + data[place + len(noise) :]), dict)


def test_the_api_key_is_checked_and_web_pages_are_kept_out(act):
    need("websockets")
    from websockets import InvalidStatus
    from websockets.sync.client import connect as plain

    with serving(act, api_key="secret") as connect:
        for key in (None, "wrong"):
            with pytest.raises(InvalidStatus, match="401"):
                connect(api_key=key)
        assert connect(api_key="secret").infer(REQUEST)["actions"].shape == (4, 3)
    with serving(act) as connect, pytest.raises(InvalidStatus, match="403"):
        plain(f"ws://127.0.0.1:{connect.port}", origin="http://localhost")


def test_each_connection_has_its_own_memory():
    policy = make_policy("act_small", chunk=4, ensemble=0.1)
    requests = [REQUEST | {"observation.state": STATE * step} for step in range(3)]
    expected = [policy.act(request) for request in requests]
    with serving(policy) as connect:
        first, second = connect(), connect()
        assert first.get_server_metadata()["chunk_length"] == 1
        for request, action in zip(requests, expected, strict=True):
            second.infer(REQUEST)
            np.testing.assert_array_equal(first.infer(request)["actions"], [action])
        np.testing.assert_array_equal(second.infer(requests[0] | {"reset": True})["actions"], expected[:1])


def test_chunks_join_in_real_time_and_can_be_clipped():
    policy = make_policy("flow_small")
    policy.recorded_actions = policy.recorded_actions / 10
    with serving(policy, clip=True) as connect:
        first = (client := connect()).infer(REQUEST)["actions"]
        second = client.infer(REQUEST | {"executed": 1, "delay": 2})["actions"]
    np.testing.assert_array_equal(second[:2], first[1:3])
    assert 0.08 < abs(first).max() <= 0.1 + 1e-6


def test_the_example_client_runs_every_planned_action_once():
    need("openpi_client")
    example, moves = runpy.run_path(ROOT / "examples/robot_client.py"), []

    class Clock:
        """As the arm it sees the step's number, and as the server it plans the numbers that follow."""

        move = moves.append

        def observe(self):
            return {"step": len(moves)}

        def get_server_metadata(self):
            return {"chunk_length": self.length, "fps": 10_000}

        def infer(self, request):
            return {"actions": request["step"] + np.arange(self.length)}

    for Clock.length in (1, 2, 8, 16):
        moves.clear()
        example["control"](Clock(), Clock(), steps=40, delay=4, prompt=None)
        assert moves == list(range(40))


@pytest.mark.slow
@pytest.mark.parametrize("inference", ["sync", "rtc"])
def test_lerobot_rollout_drives_an_arm(tmp_path, inference):
    if not (python := os.environ.get("RLPIPE_TEST_LEROBOT")):
        pytest.skip("RLPIPE_TEST_LEROBOT names no Python that has LeRobot and the plugin")
    script = ROOT / "scripts/check_lerobot_plugin.py"
    result = subprocess.run([python, script, tmp_path, inference], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
