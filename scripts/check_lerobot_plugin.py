"""Train a policy for a simulated arm, and let the real `lerobot-rollout` drive that arm with it.

Run this with the Python of an environment that has LeRobot, rlpipe and plugins/lerobot_policy_rlpipe:

    python scripts/check_lerobot_plugin.py FOLDER sync|rtc

The arm has two joints in MuJoCo, and a camera that shows a lamp. The lamp's colour says which pose to go to.
"""

import os
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ |= {"HF_HUB_OFFLINE": "1", "RLPIPE_OFFLINE": "1"}

import mujoco
import numpy as np
from lerobot.robots import Robot, RobotConfig

import rlpipe

JOINTS, FPS = ("shoulder.pos", "elbow.pos"), 30
POSES = np.array([[70, 40], [30, 80]], np.float32)
MODEL = """<mujoco><option gravity="0 0 0" integrator="implicitfast"/>
<default><joint axis="0 0 1" damping="1"/><geom type="capsule" fromto="0 0 0 .2 0 0" size=".02"/></default>
<worldbody><body><joint name="a"/><geom/><body pos=".2 0 0"><joint name="b"/><geom/></body></body></worldbody>
<actuator><position joint="a" kp="50"/><position joint="b" kp="50"/></actuator></mujoco>"""


@RobotConfig.register_subclass("simulated_arm")
@dataclass
class SimulatedArmConfig(RobotConfig):
    lamp: int = 0


class SimulatedArm(Robot):
    config_class, name = SimulatedArmConfig, "simulated_arm"
    action_features = dict.fromkeys(JOINTS, float)
    observation_features = action_features | {"front": (16, 16, 3)}
    is_connected = is_calibrated = True
    path: list[np.ndarray]

    def __init__(self, config: SimulatedArmConfig) -> None:
        super().__init__(config)
        self.config, self.cameras, self.model = config, {}, mujoco.MjModel.from_xml_string(MODEL)
        self.data = mujoco.MjData(self.model)
        self.data.qpos = np.radians([50, 60])
        SimulatedArm.path = []

    def get_observation(self) -> dict[str, Any]:
        frame = np.zeros((16, 16, 3), np.uint8)
        frame[4:12, 4:12, self.config.lamp] = 255
        return dict(zip(JOINTS, np.degrees(self.data.qpos).tolist(), strict=True)) | {"front": frame}

    def send_action(self, action: dict[str, float]) -> dict[str, float]:
        self.data.ctrl = np.radians([action[name] for name in JOINTS])
        mujoco.mj_step(self.model, self.data, round(1 / FPS / self.model.opt.timestep))
        self.path.append(np.degrees(self.data.qpos))
        return action

    def connect(self, calibrate: bool = True) -> None:
        """There is nothing to connect, calibrate or configure."""

    calibrate = configure = disconnect = connect


def demonstrations(folder: Path) -> rlpipe.Recording:
    rng, rows = np.random.default_rng(0), []
    for episode in range(40):
        arm = SimulatedArm(SimulatedArmConfig(lamp=episode % 2, calibration_dir=folder))
        arm.data.qpos = np.radians(rng.uniform(25, 85, 2))
        for _ in range(40):
            seen = arm.get_observation()
            state = np.array([seen[name] for name in JOINTS], np.float32)
            rows.append((state, seen["front"], action := state + (POSES[episode % 2] - state).clip(-10, 10) / 4))
            arm.send_action(dict(zip(JOINTS, action, strict=True)))
    state, frames, actions = map(np.stack, zip(*rows, strict=True))
    observations, metadata = {"state": state, "images/front": frames}, {"fps": FPS, "names": {"action": JOINTS}}
    return rlpipe.Recording(
        source="arm", observations=observations, actions=actions, episode_lengths=[40] * 40, metadata=metadata
    )


def main(folder: Path, inference: str) -> None:
    if not (run := folder / "run").exists():
        small = ["algo.hidden=[64]", "algo.width=32", "algo.layers=1", "train.steps=800", "train.batch_size=32"]
        rlpipe.fit("task=custom", "algo=flow_small", f"out={run}", "device=cpu", *small, data=demonstrations(folder))
    sys.argv = ["", str(run)]
    runpy.run_module("lerobot_policy_rlpipe", run_name="__main__")
    from lerobot.scripts.lerobot_rollout import main as rollout

    for lamp, pose in enumerate(POSES):
        sys.argv = ["lerobot-rollout", f"--policy.path={run / 'lerobot'}", f"--inference.type={inference}"]
        sys.argv += ["--robot.type=simulated_arm", f"--robot.lamp={lamp}", f"--robot.calibration_dir={folder}"]
        sys.argv += [f"--fps={FPS}", "--duration=4", "--return_to_initial_position=false", "--play_sounds=false"]
        rollout()
        print(f"Lamp {lamp}: after {len(SimulatedArm.path)} actions the arm is at {SimulatedArm.path[-1]}, for {pose}")
        if abs(SimulatedArm.path[-1] - pose).max() > 5:
            sys.exit("It did not arrive")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
