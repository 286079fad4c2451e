"""Call a compiled library through AOTInductor's C interface, so that several threads can run it at once.

PyTorch's own runner holds Python's global interpreter lock (GIL) during a call. ctypes releases it.
"""

import ctypes
import weakref
from collections.abc import Callable
from ctypes import byref, c_char_p, c_size_t, c_void_p, py_object
from pathlib import Path

from torch import Tensor

from rlpipe import torch_private

_address = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))


def load(path: Path) -> Callable[[list[Tensor]], list[Tensor]]:
    """Return a function for one thread. The library must call no operator by name."""
    library, container, count = ctypes.CDLL(str(path)), c_void_p(), c_size_t()
    _check(library.AOTInductorModelContainerCreateWithDevice(byref(container), c_size_t(1), b"cpu", None))
    _check(library.AOTInductorModelContainerGetNumOutputs(container, byref(count)))

    def run(tensors: list[Tensor]) -> list[Tensor]:
        handles = [_address(each, None) for each in torch_private.handles_of(tensors)]  # the library frees them
        inputs, outputs = (c_void_p * len(handles))(*handles), (c_void_p * count.value)()
        _check(
            library.AOTInductorModelContainerRun(container, inputs, c_size_t(len(inputs)), outputs, count, None, None)
        )
        return torch_private.tensors_from([_capsule(each, None, None) for each in outputs])

    weakref.finalize(run, library.AOTInductorModelContainerDelete, container)
    return run


def _check(status: int) -> None:
    if status:
        raise RuntimeError("the compiled update failed, for the reason that it printed above")
