"""Which of a source's columns play which role, as `columns=` names them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from rlpipe.errors import DataError, unknown_name

Names = str | Sequence[str]


class NeedsColumns(DataError):
    """The source is a table, and `columns` does not say what is observed and what is decided."""


@dataclass(frozen=True, kw_only=True)
class ColumnRoles:
    """The roles that the user has named. A reader decides any role that is None, and says what it chose."""

    observation: tuple[str, ...] | None = None
    action: tuple[str, ...] | None = None
    categorical: tuple[str, ...] | None = None
    """Those of the observation and the action whose numbers are labels."""
    reward: str | None = None
    cost: str | None = None
    episode: tuple[str, ...] | None = None
    order: tuple[str, ...] | None = None
    terminal: str | None = None
    timeout: str | None = None
    not_terminal: str | None = None
    probability: str | None = None
    action_mask: tuple[str, ...] | None = None
    instruction: str | None = None

    @classmethod
    def of(cls, given: "Mapping[str, Names | None] | ColumnRoles | None") -> "ColumnRoles | None":
        """Validate what a user gives. None if it names no role."""
        if given is None or isinstance(given, ColumnRoles):
            return given
        if not isinstance(given, Mapping):
            raise DataError("columns must be a dict from roles to column names, such as {'action': 'price'}")
        roles = {role: _checked(role, names) for role, names in given.items() if names is not None}
        for one, other in (("reward", "cost"), ("terminal", "not_terminal")):
            if one in roles and other in roles:
                raise DataError(f"columns has both {one} and {other}. Give one of them")
        return cls(**roles) if roles else None

    def named(self) -> dict[str, list[str]]:
        """Return the columns of each role that is given."""
        given = {role: value for role in ROLES if (value := getattr(self, role)) is not None}
        return {role: [value] if isinstance(value, str) else list(value) for role, value in given.items()}


ROLES = tuple(each.name for each in fields(ColumnRoles))
_SEVERAL = ("observation", "action", "categorical", "episode", "order", "action_mask")
_MAY_BE_EMPTY = ("observation", "categorical")


def _checked(role: str, given: Any) -> Any:
    if role not in ROLES:
        raise DataError(f"columns: {unknown_name('role', str(role), ROLES)}")
    if isinstance(given, Mapping | set | frozenset | bytes) or not hasattr(given, "__iter__"):
        raise DataError(f"columns: {role} must be a column's name or a list of names, not {given!r:.80}")
    names = [given] if isinstance(given, str) else list(given)
    if not all(isinstance(name, str) for name in names):
        raise DataError(f"columns: {role} must be a column's name or a list of names, not {given!r:.80}")
    if len(set(names)) < len(names):
        raise DataError(f"columns: {role} names {next(name for name in names if names.count(name) > 1)!r} twice")
    if not names and role not in _MAY_BE_EMPTY:
        raise DataError(f"columns: {role} names no column")
    if role not in _SEVERAL and len(names) > 1:
        raise DataError(f"columns: {role} takes one column, not {len(names)}")
    return tuple(names) if role in _SEVERAL else names[0]
