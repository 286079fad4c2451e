"""Import TorchRL without its side effects. Every public entry point that needs PyTorch calls this first."""

import contextlib
import importlib
import multiprocessing
import os
import sys


def import_torchrl() -> None:
    """TorchRL's import sets the start method of `multiprocessing` to spawn. This leaves the caller's as it was."""
    if "torchrl" in sys.modules:
        return
    _survive_a_missing_renderer()
    method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(None, force=True)  # it warns about any other than its own
    try:
        importlib.import_module("torchrl")
    finally:
        multiprocessing.set_start_method(method, force=True)


def import_triton() -> None:
    """Import triton, if it is installed. TorchRL will import it, and it crashes once a software renderer is loaded."""
    with contextlib.suppress(ImportError):
        importlib.import_module("triton")


def _survive_a_missing_renderer() -> None:
    """Turn rendering off if `MUJOCO_GL` names a renderer that breaks `import mujoco`, which TorchRL's import runs."""
    if "MUJOCO_GL" not in os.environ:
        return
    import_triton()
    try:
        importlib.import_module("mujoco")
    except Exception:  # PyOpenGL reports a missing library in several ways
        os.environ["MUJOCO_GL"] = "disable"
        for name in [name for name in sys.modules if name.startswith("mujoco.")]:
            del sys.modules[name]
