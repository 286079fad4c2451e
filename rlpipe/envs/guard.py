"""Report an environment's faults as errors that name it. It is someone else's code, run with the user's arguments."""

import functools
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np

from rlpipe.errors import RlpipeError

log = logging.getLogger(__name__)

LONG_EPISODE = 10_000
"""The number of steps after which an episode with no time limit may be endless."""


@contextmanager
def explaining(failure: str) -> Iterator[None]:
    """Turn any exception into an `RlpipeError` that gives `failure` and the cause."""
    try:
        yield
    except RlpipeError:
        raise
    except Exception as error:
        raise RlpipeError(f"{failure}: {type(error).__name__}: {error}") from error


class _Guard:
    """What the two guards share.

    Args:
        description: The environment's name and arguments.
        if_long: A warning for an episode that lasts `LONG_EPISODE` steps.
    """

    def __init__(self, env: Any, description: str, if_long: str | None) -> None:
        self.env, self.description, self._if_long, self._steps = env, description, if_long, 0

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._steps = 0
        with explaining(f"{self.description} failed in reset"):
            observation, info = self.env.reset(**options)
            return observation, {**info}

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if not all(np.isfinite(each).all() for each in _values(action) if isinstance(each, np.ndarray)):
            raise RlpipeError(f"the policy gave a NaN or infinite action in step {self._steps} of {self.description}")
        with explaining(f"{self.description} failed in step {self._steps} of an episode"):
            observation, reward, terminal, timeout, info = self.env.step(action)
            if not all(map(math.isfinite, _values(reward))):
                raise RlpipeError(
                    f"{self.description} gave a NaN or infinite reward in step {self._steps} of an episode"
                )
            self._steps += 1
            if self._if_long and self._steps == LONG_EPISODE:
                _warn_once(f"An episode of {self.description} has lasted {LONG_EPISODE:,} steps. {self._if_long}")
            return observation, reward, terminal, timeout, {**info}

    def render(self) -> Any:
        with explaining(f"{self.description} cannot render"):
            return self.env.render()


class Guard(_Guard, gymnasium.Wrapper):
    """Guards a Gymnasium environment."""

    def __init__(self, env: gymnasium.Env, name: str, description: str, if_long: str | None = None) -> None:
        gymnasium.Wrapper.__init__(self, env)
        _Guard.__init__(self, env, description, if_long)
        self.env_name = name


class ParallelGuard(_Guard):
    """Guards a PettingZoo parallel environment."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)


def name_of(env: gymnasium.Env) -> str:
    """Return an environment's name for messages."""
    if env.has_wrapper_attr("env_name"):
        return str(env.get_wrapper_attr("env_name"))
    return env.unwrapped.spec.id if env.unwrapped.spec else type(env.unwrapped).__name__


def _values(by_agent: Any) -> Any:
    return by_agent.values() if isinstance(by_agent, Mapping) else [by_agent]


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
