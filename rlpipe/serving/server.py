"""The websocket server."""

import asyncio
import hmac
import logging
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from websockets import CloseCode, ConnectionClosed, Request, Response
from websockets.asyncio.server import ServerConnection, serve

from rlpipe.errors import RlpipeError
from rlpipe.policies.policy import Policy
from rlpipe.serving import messages
from rlpipe.serving.requests import RequestMapping
from rlpipe.serving.session import Session, clipping_range, describe

log = logging.getLogger(__name__)
_library_log = logging.Logger("websockets", logging.CRITICAL)  # it gives a traceback for every failed handshake

_MOST_CONNECTIONS = 64


class PolicyServer:
    """Answers each connection's requests in order. An error is a text message, after which the connection closes."""

    def __init__(
        self, policy: Policy, *, renamed: Mapping[str, str], clip: bool, api_key: str | None, max_bytes: int
    ) -> None:
        if not isinstance(policy, Policy):
            raise RlpipeError(f"a {type(policy).__name__} cannot be served. Its class must be an rlpipe.Policy")
        self.policy, self.mapping = policy, RequestMapping(policy, renamed)
        self.clip = clipping_range(policy) if clip else None
        self.api_key, self.max_bytes = api_key, max_bytes
        # One thread runs the policy, so that sessions take turns and a slow plan delays no ping.
        self.worker = ThreadPoolExecutor(1)

    def listen(self, host: str, port: int) -> Any:
        """Return the server, to use in `async with`."""
        return serve(
            self._talk,
            host,
            port,
            process_request=self._admit,
            compression=None,
            max_size=self.max_bytes,
            max_queue=2,
            logger=_library_log,
        )

    def _admit(self, connection: ServerConnection, request: Request) -> Response | None:
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        given = ",".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if self.api_key and not hmac.compare_digest(given, f"Api-Key {self.api_key}".encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "The API key is missing or wrong.\n")
        if not self.api_key and "Origin" in request.headers:  # any web page can reach loopback
            return connection.respond(HTTPStatus.FORBIDDEN, "A client that sends an Origin needs an API key.\n")
        if len(connection.server.connections) >= _MOST_CONNECTIONS:
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, f"{_MOST_CONNECTIONS} clients are connected.\n")
        return None

    async def _talk(self, connection: ServerConnection) -> None:
        session, timing = Session(self.policy, self.mapping, self.clip), dict[str, float]()
        with suppress(ConnectionClosed):
            await connection.send(messages.pack(describe(self.policy)))
            async for message in connection:
                started = time.perf_counter()
                reply = await asyncio.get_running_loop().run_in_executor(self.worker, _reply, session, message, timing)
                await connection.send(reply)
                if isinstance(reply, str):
                    await connection.close(CloseCode.INTERNAL_ERROR, "The last message gives the cause.")
                    return
                timing = {"prev_total_ms": 1000 * (time.perf_counter() - started)}


def _reply(session: Session, message: bytes | str, timing: dict[str, Any]) -> bytes | str:
    try:
        actions, seconds = session.answer(messages.unpack(message))
        return messages.pack({"actions": actions, "server_timing": {"infer_ms": 1000 * seconds, **timing}})
    except Exception as error:  # a user's own network may raise anything, and other clients must go on
        cause = f"{error!s:.2000}" if isinstance(error, RlpipeError) else f"{type(error).__name__}: {error!s:.2000}"
        log.warning("A request was refused: %s", ascii(cause)[1:-1])  # a client's text must not steer the terminal
        return cause.encode(errors="replace").decode()
