"""Load recorded experience into a TorchRL replay buffer, and train policies on it.

The public interface is what `__all__` lists here, in `rlpipe.buffers` and in `rlpipe.objectives`.
Names that need PyTorch are imported on first use, so that commands without it start at once.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from rlpipe.errors import DataError, RlpipeError
from rlpipe.imports import import_torchrl, import_triton
from rlpipe.schema import Recording

if TYPE_CHECKING:
    from rlpipe import buffers, objectives
    from rlpipe.buffers.loading import load
    from rlpipe.policies.policy import Policy
    from rlpipe.policies.profile import Profile
    from rlpipe.runs.fit import fit
    from rlpipe.runs.objective import make_objective
    from rlpipe.runs.policy import load_policy
    from rlpipe.tasks.environment import make_env
    from rlpipe.training.hook import Hook

if os.environ.get("MUJOCO_GL") in ("egl", "osmesa"):  # the program may render before it first needs PyTorch
    import_triton()

__version__ = "0.1.0"

__all__ = [
    "DataError",
    "Hook",
    "Policy",
    "Profile",
    "Recording",
    "RlpipeError",
    "buffers",
    "fit",
    "load",
    "load_policy",
    "make_env",
    "make_objective",
    "objectives",
]

_MODULES = {
    "Hook": "training.hook",
    "Policy": "policies.policy",
    "Profile": "policies.profile",
    "buffers": "buffers",
    "fit": "runs.fit",
    "load": "buffers.loading",
    "load_policy": "runs.policy",
    "make_env": "tasks.environment",
    "make_objective": "runs.objective",
    "objectives": "objectives",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name != "make_env":  # it needs no PyTorch
        import_torchrl()
    module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
    globals()[name] = module if name == _MODULES[name] else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
