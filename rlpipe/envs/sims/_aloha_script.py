"""Scripted demonstrations of ALOHA's two simulated tasks, by the method and the waypoints of ACT's authors.

The script moves the grippers in a scene where they are welded to targets. The joint positions that result are the
demonstration's actions in the ordinary scene.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlpipe.errors import import_extra

STEPS = 400

_UPRIGHT = np.array([1.0, 0, 0, 0])
_OPEN, _CLOSED = 1.0, 0.0
# MuJoCo 3 weighs a weld's torque otherwise than the version that the scenes were made for. At 1, no grasp succeeds.
_TORQUE_SCALE = 20


class _Waypoint(NamedTuple):
    step: int
    position: np.ndarray
    rotation: np.ndarray
    gripper: float


class Script:
    def __init__(self, job: str) -> None:
        """Load the scene of `job`, which is `transfer_cube` or `insertion`."""
        assets = import_extra("gym_aloha.constants", "aloha").ASSETS_DIR
        scene = assets / f"bimanual_viperx_end_effector_{job}.xml"
        self.physics = import_extra("dm_control.mujoco", "aloha").Physics.from_xml_path(str(scene))
        self.physics.model.eq_data[:, 10] = _TORQUE_SCALE
        self.task = import_extra("gym_aloha.tasks.sim_end_effector", "aloha").BimanualViperXEndEffectorTask()
        self.waypoints = _transfer_cube if job == "transfer_cube" else _insertion

    def actions(self, poses: np.ndarray) -> np.ndarray:
        """Return (400, 14) joint targets for objects that start at `poses`, seven values each."""
        physics = self.physics
        with physics.reset_context():
            self.task.initialize_robots(physics)
            physics.data.qpos[-len(poses) :] = poses
        arms = self.waypoints(*poses.reshape(-1, 7)[:, :3])
        starts = [_Waypoint(0, position.copy(), _UPRIGHT, _CLOSED) for position in physics.data.mocap_pos]
        targets = np.hstack([_interpolate([start, *arm]) for start, arm in zip(starts, arms, strict=True)])
        actions, openings = [], np.array([_CLOSED, _CLOSED])
        for target in targets:
            actions.append(self.task.get_qpos(physics))
            actions[-1][[6, 13]] = openings  # as commanded: the measured opening would not squeeze
            self.task.before_step(target, physics)
            physics.step(round(0.02 / physics.timestep()))
            openings = target[[7, 15]]
        return np.array(actions, np.float32)


def _transfer_cube(cube: np.ndarray) -> tuple[list[_Waypoint], list[_Waypoint]]:
    meeting, sideways, down = np.array([0, 0.5, 0.25]), _turn("x", 90), _turn("y", -60)
    away, near = meeting + _by(x=-0.1, z=-0.02), meeting + _by(x=0.02, z=-0.02)
    left = [
        _Waypoint(100, away, sideways, _OPEN),
        _Waypoint(260, near, sideways, _OPEN),
        _Waypoint(310, near, sideways, _CLOSED),
        _Waypoint(360, away, _UPRIGHT, _CLOSED),
    ]
    right = [
        _Waypoint(90, cube + _by(z=0.08), down, _OPEN),
        _Waypoint(130, cube + _by(z=-0.015), down, _OPEN),
        _Waypoint(170, cube + _by(z=-0.015), down, _CLOSED),
        _Waypoint(200, meeting + _by(x=0.05), down, _CLOSED),
        _Waypoint(220, meeting, down, _CLOSED),
        _Waypoint(310, meeting, down, _OPEN),
        _Waypoint(360, meeting + _by(x=0.1), down, _OPEN),
    ]
    return left, right


def _insertion(peg: np.ndarray, socket: np.ndarray) -> tuple[list[_Waypoint], list[_Waypoint]]:
    def arm(thing: np.ndarray, side: int, lift: float) -> list[_Waypoint]:
        meeting, down = np.array([0, 0.5, 0.15 + lift]), _turn("y", -60 * side)
        return [
            _Waypoint(120, thing + _by(z=0.08), down, _OPEN),
            _Waypoint(170, thing + _by(z=-0.03), down, _OPEN),
            _Waypoint(220, thing + _by(z=-0.03), down, _CLOSED),
            _Waypoint(285, meeting + _by(x=0.1 * side), down, _CLOSED),
            _Waypoint(340, meeting + _by(x=0.05 * side), down, _CLOSED),
        ]

    return arm(socket, -1, 0), arm(peg, 1, 0.00715)


def _by(x: float = 0, z: float = 0) -> np.ndarray:
    return np.array([x, 0, z])


def _turn(axis: str, degrees: float) -> np.ndarray:
    half = np.radians(degrees) / 2
    return np.array([np.cos(half), *(np.sin(half) * (name == axis) for name in "xyz")])


def _interpolate(waypoints: Sequence[_Waypoint]) -> np.ndarray:
    """Return a position, a quaternion and an opening for every step. The last waypoint is held."""
    values = np.array([[*point.position, *point.rotation, point.gripper] for point in waypoints])
    return np.column_stack([np.interp(range(STEPS), [point.step for point in waypoints], row) for row in values.T])
