"""Import TorchRL without its side effects, and keep other libraries' notices from the user."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from typing import Any


def import_torchrl() -> None:
    """Import TorchRL. Every public entry point that needs PyTorch calls this first.

    That import sets the start method of `multiprocessing` to spawn. This leaves the caller's as it was.
    """
    if "torchrl" in sys.modules:
        return
    _survive_a_missing_renderer()
    method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(None, force=True)  # it warns about any other than its own
    try:
        with without_notices(), without_collecting_garbage():
            importlib.import_module("torchrl")
    finally:
        multiprocessing.set_start_method(method, force=True)


@contextlib.contextmanager
def without_collecting_garbage() -> Iterator[None]:
    """Pause the cycle collector. While PyTorch loads or compiles, it would go over the same objects many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def without_notices() -> Iterator[None]:
    """Hide the deprecation warnings of installed libraries, unless Python was started with `-W`.

    A filter would not do, since some of those libraries put their own in front of it.
    """
    show, installed = warnings.showwarning, tuple(map(sysconfig.get_path, ("stdlib", "purelib")))

    def show_others(message: Any, category: type[Warning], filename: str, *rest: Any, **options: Any) -> None:
        is_notice = issubclass(category, DeprecationWarning | PendingDeprecationWarning | FutureWarning)
        if sys.warnoptions or not (is_notice and (filename.startswith(installed) or "site-packages" in filename)):
            show(message, category, filename, *rest, **options)

    warnings.showwarning = show_others
    try:
        yield
    finally:
        warnings.showwarning = show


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
