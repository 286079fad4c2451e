"""Serve a run's policy to robots, over openpi's websocket protocol."""

import argparse
import asyncio
import ipaddress
import logging
import os
from typing import Any

from rlpipe.cli.common import as_command
from rlpipe.cli.trained import add_policy_arguments, open_named_policy
from rlpipe.errors import RlpipeError, import_extra

log = logging.getLogger(__name__)


def main() -> None:
    parser = argparse.ArgumentParser("rlpipe serve", description=__doc__)
    add_policy_arguments(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on; by default 127.0.0.1, this machine alone")
    add("--port", type=int, default=8000, help="8000 by default; 0 takes a free one")
    add("--api-key", metavar="KEY", help="what clients must send. RLPIPE_API_KEY keeps it out of the process list")
    add("--rename", action="append", default=[], metavar="CLIENT=POLICY", help="the policy's name for a request's key")
    add("--clip", action="store_true", help="keep actions within the range of the training data's")
    add("--max-request-mb", type=float, default=32, metavar="MB", help="the largest request; 32 by default")
    add("--device", default="auto", help="auto (the default), cpu, cuda, cuda:N or mps")
    given = parser.parse_intermixed_args()
    key = os.environ.get("RLPIPE_API_KEY") if given.api_key is None else given.api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        parser.error("the API key must be printable ASCII, not empty, and with no space at either end")
    if not 0 <= given.port < 2**16 or not 0 < given.max_request_mb <= 4096:
        parser.error("--port must be from 0 to 65535, and --max-request-mb above 0 and at most 4096")
    with as_command():
        if wrong := [each for each in given.rename if not all(each.partition("="))]:
            raise RlpipeError(f"--rename {wrong[0]} must read CLIENT=POLICY, such as images/cam_high=front")
        import_extra("websockets", "serve")
        policy, step, _ = open_named_policy(given)
        from rlpipe.serving.server import PolicyServer
        from rlpipe.training.devices import choose_device

        server = PolicyServer(
            policy.to(choose_device(given.device)),
            renamed=dict(each.split("=", 1) for each in given.rename),
            clip=given.clip,
            api_key=key,
            max_bytes=int(given.max_request_mb * 1e6),
        )
        asyncio.run(_serve(server, given.host, given.port, step))


async def _serve(server: Any, host: str, port: int, step: int) -> None:
    async with server.listen(host, port) as listening:
        for address, bound, *_ in (socket.getsockname() for socket in listening.sockets):
            if not server.api_key and not ipaddress.ip_address(address).is_loopback:
                log.warning("Anyone who can reach this machine can use the policy. Set RLPIPE_API_KEY")
            shown = f"[{address}]" if ":" in address else address
            print(f"Serving the policy of step {step:,} at ws://{shown}:{bound}", flush=True)
        if server.policy.chunk_length == 1:
            log.info("It gives one action for each request, so the client must ask at every step")
        await listening.serve_forever()
