"""OGBench's simulators. A seed repeats an episode here, which it does not with the package's own `reset`.

`ogbench/pointmaze-medium-v0` is the package's `pointmaze-medium-v0`, and `ogbench/pointmaze-medium-goal2-v0` is that
with the second of its five evaluation goals.
"""

import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import gymnasium
import numpy as np

from rlpipe.envs.renderer import Cameras, choose_renderer, turn_off_effects
from rlpipe.errors import import_extra

IDS = ("ogbench/",)
GOALS = range(1, 6)

_VIDEO_SIZE = (240, 240)


@contextmanager
def _drawing_from(bits: np.random.BitGenerator) -> Iterator[None]:
    random: Any = np.random  # its stubs lack these two functions
    before = random.get_bit_generator()
    random.set_bit_generator(bits)
    try:
        yield
    finally:
        random.set_bit_generator(before)


class Seeded(gymnasium.Wrapper):
    """Gives the simulator its own copy of NumPy's global generator, and seeds the random actions of its reset."""

    def __init__(self, env: gymnasium.Env, goal: int | None) -> None:
        super().__init__(env)
        self.simulator: Any = env.unwrapped
        self.observation_space = env.observation_space  # read once, since an arm's draws a random number each time
        if isinstance(getattr(kind := type(self.simulator), "action_space", None), property):  # a new one at each use
            self.simulator.__class__ = type(
                kind.__name__, (kind,), {"action_space": env.action_space, "__module__": kind.__module__}
            )
        self.options = {} if goal is None else {"task_id": goal}
        self.bits = np.random.PCG64()
        self.views: Cameras | None = None

    def own_random_state(self) -> AbstractContextManager[None]:
        return _drawing_from(self.bits)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.bits = np.random.PCG64([seed, 1])
        self.simulator.action_space.seed(int(self.bits.random_raw()))
        with self.own_random_state():
            return self.env.reset(seed=seed, options=self.options | (options or {}))

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        with self.own_random_state():  # a teleporter draws its exit
            return self.env.step(action)

    def render(self) -> Any:
        if self.views is None or self.views.model is not self.simulator.model:  # a reset may build a new one
            self.close_views()
            model, above = self.simulator.model, getattr(self.simulator, "custom_camera", None)
            turn_off_effects(model)
            view = {name: getattr(above, name) for name in ("lookat", "distance", "elevation") if hasattr(above, name)}
            self.views = Cameras(model, self.simulator.data, view)
        return self.views.render(None if self.views.free_camera else "front", _VIDEO_SIZE)

    def close_views(self) -> None:
        if self.views:
            self.views.close()

    def close(self) -> None:
        self.close_views()
        super().close()


def make(name: str, *, render_mode: str | None = None, **options: Any) -> Seeded:
    choose_renderer()  # before dm_control is imported
    import_extra("ogbench", "ogbench")
    goal = re.search(r"-goal([1-5])(?=-v0$)", name := name.removeprefix(IDS[0]))
    with warnings.catch_warnings(action="ignore"), _drawing_from(np.random.PCG64(0)):  # it warns of its spaces
        env = gymnasium.make(name.replace(goal[0], "") if goal else name, disable_env_checker=True, **options)
        return Seeded(env, int(goal[1]) if goal else None)
