"""Meta-World's 50 tasks, with seeded starts, an instruction each, and its scripted experts."""

import warnings
from typing import Any

import gymnasium
import numpy as np

from rlpipe.envs.renderer import Cameras, choose_renderer, turn_off_effects
from rlpipe.envs.robot import Robot
from rlpipe.errors import RlpipeError, import_extra, unknown_name
from rlpipe.schema import Size

IDS = ("metaworld/",)
MT10 = (
    *("reach", "push", "pick-place", "door-open", "drawer-open", "drawer-close"),
    *("button-press-topdown", "peg-insert-side", "window-open", "window-close"),
)
INSTRUCTIONS = {
    "assembly": "Put the ring on the peg",
    "basketball": "Put the ball through the hoop",
    "bin-picking": "Move the block from one bin to the other",
    "box-close": "Put the lid on the box",
    "button-press": "Press the button from the front",
    "button-press-topdown": "Press the button from above",
    "button-press-topdown-wall": "Reach over the wall and press the button from above",
    "button-press-wall": "Go around the wall and press the button from the front",
    "coffee-button": "Press the coffee machine's button",
    "coffee-pull": "Pull the mug away from the coffee machine",
    "coffee-push": "Push the mug under the coffee machine",
    "dial-turn": "Turn the dial",
    "disassemble": "Lift the ring off the peg",
    "door-close": "Close the door",
    "door-lock": "Lock the door",
    "door-open": "Open the door",
    "door-unlock": "Unlock the door",
    "drawer-close": "Close the drawer",
    "drawer-open": "Open the drawer",
    "faucet-close": "Turn the tap off",
    "faucet-open": "Turn the tap on",
    "hammer": "Hammer the nail in",
    "hand-insert": "Put the block down into the hole",
    "handle-press": "Press the handle down",
    "handle-press-side": "Press the handle down from the side",
    "handle-pull": "Pull the handle up",
    "handle-pull-side": "Pull the handle up from the side",
    "lever-pull": "Raise the lever",
    "peg-insert-side": "Insert the peg into the hole",
    "peg-unplug-side": "Pull the plug out",
    "pick-out-of-hole": "Lift the puck out of the hole",
    "pick-place": "Pick up the puck and carry it to the goal",
    "pick-place-wall": "Carry the puck over the wall to the goal",
    "plate-slide": "Slide the plate into the net",
    "plate-slide-back": "Slide the plate out of the net",
    "plate-slide-back-side": "Slide the plate sideways out of the net",
    "plate-slide-side": "Slide the plate sideways into the net",
    "push": "Push the puck to the goal",
    "push-back": "Pull the block back to the goal",
    "push-wall": "Push the puck around the wall to the goal",
    "reach": "Move the gripper to the goal",
    "reach-wall": "Move the gripper over the wall to the goal",
    "shelf-place": "Put the block on the shelf",
    "soccer": "Kick the ball into the net",
    "stick-pull": "Pull the flask with the stick",
    "stick-push": "Push the flask with the stick",
    "sweep": "Sweep the block off the table",
    "sweep-into": "Sweep the block into the hole",
    "window-close": "Close the window",
    "window-open": "Open the window",
}


def id_of(task: str) -> str:
    return f"metaworld/{task}-v3"


class MetaWorld(Robot):
    """The state is the gripper's position and opening. The objects' poses and the goal are the environment's state."""

    package = extra = "metaworld"
    time_limit, image_size = 500, (96, 96)
    cameras = ("corner", "corner2", "corner3", "corner4", "topview", "behindGripper", "gripperPOV")
    main_camera = "corner4"  # the view that LeRobot's data has

    def __init__(self, env: Any, task: str) -> None:
        # Its own wrappers draw from 50 fixed starts. These flags draw a new one at every reset, and show the goal.
        env._set_task_called = env.seeded_rand_vec = True
        env._freeze_rand_vec = env._partially_observable = False
        vars(env).pop("sawyer_observation_space", None)  # the cached one would clip the goal to zeros
        env.max_path_length = 2**62  # the time limit is a wrapper's
        self.task, self.task_description = task, INSTRUCTIONS[task]
        self.latest = np.zeros(39)
        turn_off_effects(env.model)
        self.views = Cameras(env.model, env.data)
        super().__init__(env)

    def read_state(self) -> dict[str, np.ndarray]:
        return {"state": self.latest[:4], "environment_state": self.latest[4:]}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        import mujoco

        if seed is not None:
            self.simulator.seed(seed)  # its reset ignores a seed
        mujoco.mj_resetData(self.simulator.model, self.simulator.data)
        self.latest, _ = self.simulator.reset()
        mujoco.mj_forward(
            self.simulator.model, self.simulator.data
        )  # or the first frame shows the last episode's scene
        return self._observe(), {"task": self.task_description}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self.latest, reward, _, _, info = self.simulator.step(np.clip(action, -1, 1, dtype=np.float32))
        # A success ends the episode as a timeout. It would go on paying, so a terminal would teach not to succeed.
        return self._observe(), float(reward), False, bool(info["success"]), info

    def run_script(self, seed: int) -> np.ndarray | None:
        expert = import_extra("metaworld.policies", self.extra).ENV_POLICY_MAP[f"{self.task}-v3"]()
        self.reset(seed=seed)
        actions = []
        with warnings.catch_warnings(action="ignore"):  # it warns of every action that is clipped
            for _ in range(self.time_limit):
                actions.append(np.clip(expert.get_action(self.latest.copy()), -1, 1, dtype=np.float32))
                if self.step(actions[-1])[3]:
                    return np.array(actions)
        return None

    def attributes(self) -> dict[str, Any]:
        return {"instruction": np.bytes_(self.task_description), "fps": self.metadata["render_fps"]}

    def render_camera(self, camera: str, size: Size) -> np.ndarray:
        frame = self.views.render(camera, size)
        return frame[::-1, ::-1].copy() if camera.startswith("corner") else frame  # those hang upside down

    def render(self) -> Any:
        return self.render_camera(self.main_camera, (320, 320))

    def close(self) -> None:
        self.views.close()


def make(name: str, *, max_episode_steps: int | None, render_mode: str | None = None, **options: Any) -> gymnasium.Env:
    task = name.removeprefix(IDS[0]).removesuffix("-v3")
    if task not in INSTRUCTIONS or name != id_of(task):
        raise RlpipeError(unknown_name("environment", name, map(id_of, INSTRUCTIONS)))
    choose_renderer()  # before MuJoCo is imported
    with warnings.catch_warnings(action="ignore"):  # of its spaces' precision
        env = import_extra("metaworld", MetaWorld.extra).ALL_V3_ENVIRONMENTS[f"{task}-v3"](render_mode, **options)
        return gymnasium.wrappers.TimeLimit(MetaWorld(env, task), max_episode_steps or MetaWorld.time_limit)
