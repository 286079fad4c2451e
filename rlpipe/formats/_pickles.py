"""Read a pickle of NumPy arrays without running its code."""

import pickle
from typing import Any, BinaryIO

import numpy as np

from rlpipe.errors import DataError


def load_arrays(file: BinaryIO, source: object) -> Any:
    """Return plain values and arrays of numbers. A pickle that asks for anything else is refused."""
    try:
        return _Unpickler(file).load()
    except _Refused as error:
        raise DataError(f"{source}: refused to load {error}. Only NumPy arrays of numbers are admitted") from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise DataError(f"{source}: cannot be read; it may be cut short or damaged ({error!r})") from error


class _Refused(Exception):
    pass


class _Dtype:
    """Stands in for NumPy's, whose pickled state could declare bytes to be pointers to objects."""

    def __init__(self, code: str, *flags: object) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biuf":
            raise _Refused(f"an array of dtype {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(np.ndarray):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        version, shape, kind, fortran, data = state
        super().__setstate__((version, shape, kind.dtype, fortran, data))


def _from_buffer(data: bytes, kind: _Dtype, shape: Any, order: Any, axes: Any = None) -> np.ndarray:
    """Protocol 5 keeps a transposed array in its memory's order, with the `axes` that restore it."""
    flat = np.frombuffer(data, kind.dtype)
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


_ADMITTED = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": "ndarray",  # only ever passed to `_reconstruct`, never called
    "numpy.core.multiarray._reconstruct": lambda *_: _Array((0,), np.uint8),
    "numpy.core.multiarray.scalar": lambda kind, data: np.frombuffer(data, kind.dtype)[0],
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # how protocol 2 spells bytes
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            return _ADMITTED[f"{module.replace('numpy._core', 'numpy.core')}.{name}"]
        except KeyError:
            raise _Refused(f"{module}.{name}") from None
