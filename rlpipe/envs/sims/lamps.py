"""A task of several stages: light some of six lamps, in the order that an instruction implies."""

import zlib
from collections.abc import Sequence
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from rlpipe import comde_keys

ID = "rlpipe/Lamps-v0"
IDS = (ID,)
STEP_LIMIT = 200
COUNT = 6
PLACES = 0.7 * np.array([(np.cos(angle), np.sin(angle)) for angle in np.arange(COUNT) * 2 * np.pi / COUNT])
REACH = 0.1
SPEED = 0.12
WINDS = (-0.6, -0.3, 0.0, 0.3, 0.6)

_LENGTHS, _LENGTH_ODDS = (2, 3, 4), (0.1, 0.35, 0.55)
_SIDE = 256

gymnasium.register(ID, f"{__name__}:Lamps", max_episode_steps=STEP_LIMIT)
make = gymnasium.make


def is_unseen(order: Sequence[int]) -> bool:
    """Tell whether an order is held out for evaluation. A fifth are, each together with its reverse."""
    return zlib.crc32(bytes(min(list(order), list(order)[::-1]))) % 5 == 0


class Lamps(gymnasium.Env):
    """A drone flies to a lamp and presses it. Skill i is lighting lamp i; lighting one out of turn ends the episode.

    It observes its position and which lamps are lit, and acts with a velocity and a press. While a lamp is due, that
    skill's wind is added to the first action value. The instruction and the winds are in the reset's info alone.

    Args:
        unseen: Draw the shown order and the wanted one from those held out, or else from the others.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 15}  # type: ignore[misc]

    def __init__(self, unseen: bool = True, render_mode: str | None = None) -> None:
        self.unseen, self.render_mode = unseen, render_mode
        self.observation_space = Box(-1, 1, (2 + COUNT,))
        self.action_space = Box(-1, 1, (3,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        kind = int(self.np_random.integers(len(comde_keys.REQUIREMENTS)))
        while True:
            self.source, self.target, self.requirement = self._draw_task(kind)
            if is_unseen(self.source) == is_unseen(self.target) == self.unseen:
                break
        self.winds = self.np_random.choice(WINDS, COUNT)
        self.position = self.np_random.uniform(-0.5, 0.5, 2)
        self.lit, self.stage = np.zeros(COUNT), 0
        padding = [-1] * comde_keys.LONGEST_TASK
        reset_infos = {
            comde_keys.SOURCE_SKILLS: (self.source + padding)[: len(padding)],
            comde_keys.TARGET_SKILLS: (self.target + padding)[: len(padding)],
            comde_keys.REQUIREMENT: self.requirement,
            comde_keys.NON_FUNCTIONALITY: comde_keys.NON_FUNCTIONALITIES.index("wind"),
            comde_keys.PARAMETERS: self.winds,
        }
        return self._observe(), {key[-1]: np.array(value) for key, value in reset_infos.items()}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        action = np.clip(action, -1, 1)
        near = np.linalg.norm(PLACES - self.position, axis=1) < REACH
        pressed = np.flatnonzero(near & (self.lit == 0) & (action[2] > 0)).tolist()
        self.position = np.clip(self.position + SPEED * (action[:2] + np.array([self.wind, 0])), -1, 1)
        right = bool(pressed) and pressed == self.target[self.stage : self.stage + 1]
        self.lit[pressed] = 1
        self.stage += right
        success = self.stage == len(self.target)
        return self._observe(), float(right), success or (bool(pressed) and not right), False, {"success": success}

    @property
    def wind(self) -> float:
        return float(self.winds[self.target[min(self.stage, len(self.target) - 1)]])

    def render(self) -> Any:
        from PIL import Image, ImageDraw

        image = Image.new("RGB", (_SIDE, _SIDE + 48), "white")
        draw = ImageDraw.Draw(image)
        for number, place in enumerate([*PLACES, self.position]):
            x, y = (place * [1, -1] + 1) * _SIDE / 2
            if number == COUNT:
                draw.ellipse((x - 5, y - 5, x + 5, y + 5), "crimson")
                continue
            radius = REACH * _SIDE / 2
            draw.ellipse((x - radius, y - radius, x + radius, y + radius), "gold" if self.lit[number] else "gainsboro")
            draw.text((x - 3, y - 6), str(number), "black")
        lines = f"shown {self.source}, {self.phrase}\nwanted {self.target}, wind {self.wind:+.1f}"
        draw.text((8, _SIDE + 6), lines, "black")
        return np.asarray(image)

    @property
    def phrase(self) -> str:
        kind, old, new = self.requirement
        return comde_keys.REQUIREMENTS[kind] + f" {old} with {new}" * (old >= 0)

    def _draw_task(self, kind: int) -> tuple[list[int], list[int], list[int]]:
        length = int(self.np_random.choice(_LENGTHS, p=_LENGTH_ODDS))
        *source, spare = self.np_random.permutation(COUNT)[: length + 1].tolist()
        if comde_keys.REQUIREMENTS[kind] == "replace":
            old = source[self.np_random.integers(length)]
            return source, [spare if skill == old else skill for skill in source], [kind, old, spare]
        return source, source[:: -1 if comde_keys.REQUIREMENTS[kind] == "reverse" else 1], [kind, -1, -1]

    def _observe(self) -> np.ndarray:
        return np.concatenate([self.position, self.lit]).astype(np.float32)
