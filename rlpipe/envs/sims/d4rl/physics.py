"""Make today's MuJoCo move a model as MuJoCo 2.0 and 2.1 did, which recorded D4RL's data."""

import mujoco
import numpy as np
from gymnasium.envs.mujoco import MujocoEnv


class RecordedPhysics(MujocoEnv):
    """Compiles its model with `compile_as_recorded`."""

    def build_spec(self) -> mujoco.MjSpec:
        return mujoco.MjSpec.from_file(self.fullpath)

    def _initialize_simulation(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        model = compile_as_recorded(self.build_spec())
        model.vis.global_.offwidth = max(model.vis.global_.offwidth, self.width)
        model.vis.global_.offheight = max(model.vis.global_.offheight, self.height)
        return model, mujoco.MjData(model)


def compile_as_recorded(spec: mujoco.MjSpec) -> mujoco.MjModel:
    """Undo two changes to MuJoCo.

    A contact's margin was the larger of its two geoms' margins, and is now their sum. A capsule had the mass and the
    inertia of a cylinder that is longer than its axis by one radius.
    """
    twin = _with_cylinders(spec.copy()).compile()
    for geom in spec.geoms:
        geom.margin /= 2
    model = spec.compile()
    for name in ("body_mass", "body_inertia", "body_ipos", "body_iquat"):
        getattr(model, name)[:] = getattr(twin, name)
    mujoco.mj_setConst(model, mujoco.MjData(model))
    return model


def _with_cylinders(spec: mujoco.MjSpec) -> mujoco.MjSpec:
    for geom in spec.geoms:
        if geom.type == mujoco.mjtGeom.mjGEOM_CAPSULE:
            geom.type, half_radius = mujoco.mjtGeom.mjGEOM_CYLINDER, geom.size[0] / 2
            if np.isnan(geom.fromto[0]):
                geom.size[1] += half_radius
            else:
                start, end = geom.fromto.reshape(2, 3)
                outward = half_radius * (end - start) / np.linalg.norm(end - start)
                geom.fromto = np.concatenate([start - outward, end + outward])
    return spec
