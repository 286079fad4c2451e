"""Read the records of a TFRecord file, and the `tf.train.Example` in each, without TensorFlow."""

import functools
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlpipe.errors import DataError
from rlpipe.formats.io import limits
from rlpipe.formats.io.errors import reading
from rlpipe.formats.io.paths import require_inside

_HEADER = struct.Struct("<QI")  # the payload's length, and the checksum of that length
_CHECKSUM_BYTES = 4
_COPIES = 10  # of a payload in memory: a byte there may become an int64


@dataclass(frozen=True)
class Record:
    """The place of a record's payload in its file."""

    file: Path
    number: int
    start: int
    size: int

    def __str__(self) -> str:
        return f"{self.file}, record {self.number}"

    def read(self) -> tuple[bytes, Callable[[str], Any]]:
        """Return the payload, and a function that gives the values under a key: byte strings, floats or integers."""
        if self.size > limits.LARGEST_RECORD:
            raise limits.too_long(self)
        limits.require_memory(self, min(_COPIES * self.size, 2 * self.size + 2**28))
        with reading(self), self.file.open("rb") as file:
            file.seek(self.start)
            payload, checksum = file.read(self.size), file.read(_CHECKSUM_BYTES)
            if _checksum(payload) != int.from_bytes(checksum, "little"):
                raise DataError(f"{self} is damaged: its checksum does not match")
            return payload, functools.partial(self._values, _example_class().FromString(payload).features.feature)

    def _values(self, features: Mapping[str, Any], key: str) -> Any:
        if key not in features:
            raise DataError(f"{self}: missing key {key!r}")
        return getattr(features[key], features[key].WhichOneof("kind") or "bytes_list").value


def records(path: Path) -> Iterator[Record]:
    """Yield a file's records, reading only their headers. Past a damaged header, no record can be found."""
    with reading(path):
        end, place, number = require_inside(path).st_size, 0, 0
        with path.open("rb") as file:
            while place < end:
                file.seek(place)
                header = file.read(_HEADER.size)
                size, checksum = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
                if len(header) == _HEADER.size and _checksum(header[:8]) != checksum:
                    raise DataError(f"{path} is damaged from record {number} on, or is no TFRecord file")
                record = Record(path, number, place + _HEADER.size, size)
                if (place := record.start + size + _CHECKSUM_BYTES) > end:
                    raise DataError(f"{path} is cut short in record {number}")
                yield record
                number += 1


def _checksum(data: bytes) -> int:
    """Return the masked CRC-32C that TFRecord stores."""
    import google_crc32c

    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


@functools.cache
def _example_class() -> Any:
    """Declare the message to protobuf. A pool of its own keeps it from clashing with TensorFlow's."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    feature = file.message_type.add(name="Feature")
    feature.oneof_decl.add(name="kind")
    kinds = {"bytes": field.TYPE_BYTES, "float": field.TYPE_FLOAT, "int64": field.TYPE_INT64}
    for number, (name, kind) in enumerate(kinds.items(), start=1):
        values = file.message_type.add(name=f"{name.title()}List")
        values.field.add(name="value", number=1, type=kind, label=field.LABEL_REPEATED)
        feature.field.add(name=f"{name}_list", number=number, type_name=values.name, oneof_index=0)
    features = file.message_type.add(name="Features")
    entry = features.nested_type.add(name="FeatureEntry", options={"map_entry": True})
    entry.field.add(name="key", number=1, type=field.TYPE_STRING)
    entry.field.add(name="value", number=2, type_name="Feature")
    features.field.add(name="feature", number=1, type_name="FeatureEntry", label=field.LABEL_REPEATED)
    file.message_type.add(name="Example").field.add(name="features", number=1, type_name="Features")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
