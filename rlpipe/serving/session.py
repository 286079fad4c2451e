"""Answer one client's requests, with a memory of its own."""

import time
from typing import Any

import numpy as np

from rlpipe import __version__, schema
from rlpipe.errors import DataError, RlpipeError
from rlpipe.policies.policy import Policy
from rlpipe.serving.requests import RequestMapping


def describe(policy: Policy) -> dict[str, Any]:
    """Return the first message of a connection."""
    return {
        "rlpipe_version": __version__,
        "action_names": policy.names.get(schema.ACTION),
        "state_names": policy.names.get(schema.name_of(schema.STATE)),
        "action_shape": policy.action_shape,
        "inputs": {".".join(schema.parts(key)): shape for key, shape in policy.vectors.items()},
        "cameras": {name: (*size, 3) for name, size in policy.recorded_sizes.items()},
        "fps": policy.fps,
        "chunk_length": policy.chunk_length,
        "instructions": policy.instructions if policy.language else [],
    }


def clipping_range(policy: Policy) -> np.ndarray:
    """Return the lowest and the highest of the training data's actions."""
    if policy.action_count:
        raise RlpipeError("this policy's actions are discrete, so there is nothing to clip")
    if policy.recorded_actions is None:
        raise RlpipeError(
            "this checkpoint does not hold the range of its training actions. If the run had data, resume it once"
        )
    return policy.recorded_actions.numpy()


class Session:
    """One connection. All sessions share the policy, so only one may answer at a time.

    Besides the observation, a request may have `reset`, which starts an episode. For real-time chunking it has
    `executed`, the number of the last reply's actions that have been run, and `delay`, the number that will follow
    until this reply arrives.
    """

    def __init__(self, policy: Policy, mapping: RequestMapping, clip: np.ndarray | None) -> None:
        self.policy, self.mapping, self.clip = policy, mapping, clip
        self.memory: Any = None
        self.last: np.ndarray | None = None

    def answer(self, request: dict[str, Any]) -> tuple[np.ndarray, float]:
        """Return the actions, and the seconds that the policy took."""
        reset, executed, delay = (_count(request, name) for name in ("reset", "executed", "delay"))
        if reset:
            self.memory = self.last = None
        if delay and executed is None:
            raise DataError("delay needs executed, the number of the last reply's actions that have been run")
        previous = None if self.last is None or executed is None else self.last[executed:]
        observation, started = self.mapping(request), time.perf_counter()
        self.policy.memory = self.memory
        actions = self.policy.predict_action_chunk(observation, previous=previous, delay=delay or 0)
        self.memory, self.policy.memory = self.policy.memory, None
        seconds = time.perf_counter() - started
        self.last = actions if self.clip is None else actions.clip(*self.clip)
        return self.last.astype(str) if self.last.dtype == object else self.last, seconds


def _count(request: dict[str, Any], name: str) -> int | None:
    if (value := request.pop(name, None)) is not None and not (isinstance(value, int) and value >= 0):
        raise DataError(
            f"{name} must be {'true or false' if name == 'reset' else 'a number of steps'}, not {value!r:.40}"
        )
    return value
