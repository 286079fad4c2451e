"""Turn what goes wrong in reading into a `DataError` that names the source."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rlpipe.errors import DataError, RlpipeError
from rlpipe.formats.io.limits import too_deep


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Turn any error into a `DataError` that names `source`. On damaged input, a parser can raise nearly anything."""
    try:
        yield
    except (RlpipeError, ImportError):
        raise
    except RecursionError:
        raise too_deep(source) from None
    except MemoryError as error:
        raise DataError(f"{source} asks for memory past the limit of this process; it may be damaged") from error
    except PermissionError as error:
        raise DataError(f"{source}: cannot be read ({error})") from error
    except Exception as error:
        raise DataError(f"{source}: cannot be read; it may be cut short or damaged ({_cause(error)})") from error


def _cause(error: Exception) -> str:
    text = str(error)[:300] or type(error).__name__
    if isinstance(error, json.JSONDecodeError):
        return f"not JSON: {text}"
    return f"it lacks {text}" if type(error) is KeyError and " " not in text else text


def listing(items: Sequence[object], most: int = 12) -> str:
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return (", ".join(map(str, items[:most])) or "nothing") + rest


def missing_keys(source: object, missing: Iterable[str], found: Iterable[object]) -> DataError:
    return DataError(
        f"{source}: missing key {', '.join(map(repr, missing))}. Found: {listing(sorted(map(str, found)))}"
    )
