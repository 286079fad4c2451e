"""Read a pickle of NumPy arrays without running its code."""

import io
import pickle
import struct
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from rlpipe.errors import DataError
from rlpipe.formats.io.errors import reading
from rlpipe.formats.io.limits import expanded_bytes, require_memory


def load_arrays(file: io.BufferedIOBase, source: object) -> Any:
    """Return plain values and arrays of numbers. A pickle that asks for anything else is refused."""
    with reading(source):
        unpickler = _Unpickler(file, source)
        value = unpickler.load()
        require_memory(source, max(0, expanded_bytes(value, source) - unpickler.size))
    return value


class Cells:
    """Reads many small pickles. One that differs from an earlier array's in the numbers alone is not parsed again."""

    _LARGEST = 2**18
    _MOST = 16

    def __init__(self) -> None:
        self.known: dict[int, tuple[bytes, bytes, np.ndarray]] = {}
        """By a pickle's length: what stands before and after the numbers, and their array."""

    def load(self, data: bytes, source: object) -> Any:
        if len(data) in self.known:
            before, after, model = self.known[len(data)]
            if data.startswith(before) and data.endswith(after):
                return np.frombuffer(data, model.dtype, model.size, len(before)).reshape(model.shape).copy()
        value = load_arrays(io.BytesIO(data), source)
        if isinstance(value, np.ndarray) and value.flags.c_contiguous and len(data) <= self._LARGEST:
            start = data.find(numbers := value.tobytes())
            before, after = data[:start], data[start + len(numbers) :]
            # Protocol 2 spells the numbers as text, and big-endian ones are swapped as they are read.
            verbatim = data[0] == pickle.PROTO[0] and data[1] > 2 and b">" not in before + after
            if verbatim and 0 < start == data.rfind(numbers) and len(self.known) < self._MOST:
                self.known[len(data)] = before, after, value
        return value


class _Dtype:
    """Stands in for NumPy's, whose pickled state could declare bytes to be pointers to objects."""

    def __init__(self, code: str, *flags: object) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biuf":
            raise _Refused(f"an array of dtype {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Refused(Exception):
    pass


class _Array(np.ndarray):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        version, shape, kind, fortran, data = state
        if len(data) != np.prod(shape, dtype=object) * kind.dtype.itemsize:
            raise ValueError(f"an array declares the shape {shape}, and stores {len(data):,} bytes")
        super().__setstate__((version, shape, kind.dtype, fortran, data))


def _from_buffer(data: bytes, kind: _Dtype, shape: Any, order: Any, axes: Any = None) -> np.ndarray:
    """Rebuild an array of protocol 5, which keeps a transposed one in memory order, with the `axes` that undo that."""
    flat = np.frombuffer(data, kind.dtype)
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


_ADMITTED = {
    "numpy.dtype": lambda *arguments: _Dtype(*arguments),
    "numpy.ndarray": "ndarray",  # only ever passed to `_reconstruct`, never called
    "numpy.core.multiarray._reconstruct": lambda *_: _Array((0,), np.uint8),
    "numpy.core.multiarray.scalar": lambda kind, data: np.frombuffer(data, kind.dtype)[0],
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # how protocol 2 spells bytes
}
# Steps that hash or copy what is on the stack, each with the operands that it does that to.
_OPERANDS = {
    pickle.SETITEM: slice(-2, -1),
    **dict.fromkeys((pickle.SETITEMS, pickle.DICT), slice(None, None, 2)),
    **dict.fromkeys((pickle.ADDITEMS, pickle.FROZENSET, pickle.INST, pickle.OBJ), slice(None)),
    **dict.fromkeys((pickle.REDUCE, pickle.BUILD), slice(-1, None)),
}
_Base: Any = pickle._Unpickler


def _measured(code: bytes) -> Callable[["_Unpickler"], None]:
    def step(self: "_Unpickler") -> None:
        operands = self.stack[_OPERANDS[code]]
        require_memory(self.source, expanded_bytes(operands, self.source))
        if code == pickle.BUILD and not isinstance(self.stack[-2], _Array | _Dtype):
            raise _Refused("the state of an object")
        _Base.dispatch[code[0]](self)

    return step


class _Unpickler(_Base):
    """Restricts the pure Python unpickler. The C one allocates whatever a header declares, and crashes on deep keys."""

    def __init__(self, file: io.BufferedIOBase, source: object) -> None:
        super().__init__(file)
        self.file, self.source = file, source
        self.size = file.seek(0, io.SEEK_END)
        file.seek(0)
        require_memory(source, self.size)
        self._file_read = lambda count: file.read(self._stored(count))

    def load(self) -> Any:
        try:
            return super().load()
        except _Refused as error:
            message = f"{self.source}: refused to load {error}. Only NumPy arrays of numbers are admitted"
            raise DataError(message) from None

    def find_class(self, module: str, name: str) -> Any:
        try:
            return _ADMITTED[f"{module.replace('numpy._core', 'numpy.core')}.{name}"]
        except KeyError:
            raise _Refused(f"{module}.{name}") from None

    def _stored(self, count: int) -> int:
        if count > self.size:
            raise ValueError(f"it declares {count:,} bytes, past the limit of its own {self.size:,}")
        return count

    def load_bytearray8(self) -> None:
        data = bytearray(self._stored(*struct.unpack("<Q", self.read(8))))
        # A large one stands outside the frames, and can be read with no copy.
        frame = self._unframer.current_frame
        if not (frame and frame.readinto(data)):
            self.file.readinto(data)
        self.append(data)

    dispatch: ClassVar[dict[int, Any]] = (
        _Base.dispatch | {code[0]: _measured(code) for code in _OPERANDS} | {pickle.BYTEARRAY8[0]: load_bytearray8}
    )
