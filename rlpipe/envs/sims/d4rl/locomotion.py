"""Gymnasium's v4 robots, whose models and rewards are those of D4RL's data, with that data's physics."""

from gymnasium.envs.mujoco.ant_v4 import AntEnv
from gymnasium.envs.mujoco.half_cheetah_v4 import HalfCheetahEnv
from gymnasium.envs.mujoco.hopper_v4 import HopperEnv
from gymnasium.envs.mujoco.walker2d_v4 import Walker2dEnv

from rlpipe.envs.sims.d4rl.physics import RecordedPhysics


class HalfCheetah(HalfCheetahEnv, RecordedPhysics):
    pass


class Hopper(HopperEnv, RecordedPhysics):
    pass


class Walker2d(Walker2dEnv, RecordedPhysics):
    pass


class Ant(AntEnv, RecordedPhysics):
    pass
