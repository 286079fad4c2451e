"""The columns of a table that have a role, whatever container they came from."""

import difflib
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlpipe.coding import spelling
from rlpipe.errors import DataError
from rlpipe.formats.io.errors import listing
from rlpipe.formats.io.paths import by_number
from rlpipe.formats.roles import ColumnRoles, NeedsColumns

_USUAL_NAMES = {
    "action": r"actions?|decision|treatment|dose|arm|offer|item_?id|order(ed|_qty|_quantity)?",
    "reward": r"rewards?|profit|revenue|click(ed)?|outcome",
    "cost": r"costs?|loss",
    "episode": r"(episode|session|trajectory|mdp|patient|customer|user)(_?id|_index)?",
    "order": r"t|step|time_?step|sequence_number|time(stamp)?|date|day|week",
    "terminal": r"terminals?|terminated|done",
    "not_terminal": r"not_terminal",
    "timeout": r"timeouts?|truncated",
    "probability": r"(action_)?prob(ability)?|propensity(_score)?",
    "action_mask": r"(action|possible_actions)_mask",
}
_MOST_SHOWN = 60


@dataclass(frozen=True, kw_only=True)
class Sheet:
    name: str
    roles: ColumnRoles
    """The user's roles, with each pattern and each nested column replaced by the columns that it stands for."""
    columns: dict[str, pa.ChunkedArray]
    unused: Sequence[str]
    place: Callable[[int], str]
    """Says where a row is, for a message."""
    untyped: bool = False
    """The container has no types, so text may stand for numbers."""
    decimal: str | None = "."
    """The decimal mark, if the table shows it."""

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def fault(self, row: int, name: str, problem: str) -> DataError:
        """Return an error about one cell. `problem` may have `{}` for its value."""
        value = f"{self.columns[name][int(row)].as_py()!r:.80}"
        return DataError(f"{self.place(int(row))}: {name!r} {problem.replace('{}', value)}")

    def refuse(self, rows: np.ndarray, name: str, problem: str) -> None:
        """Raise an error for the first of the `rows` that is true."""
        if rows.any():
            more = f" ({count:,} rows are like this)" if (count := np.count_nonzero(rows)) > 1 else ""
            raise self.fault(int(rows.argmax()), name, problem + more)


def choose(source: object, header: Sequence[str], roles: ColumnRoles | None) -> tuple[ColumnRoles, dict[str, int]]:
    """Return the roles in full, and the place of each of their columns in the header."""
    if roles is None or roles.action is None or roles.observation is None:
        raise _needs_roles(source, header, roles)
    places: dict[str, int] = {}
    expanded = {}
    for role, names in roles.named().items():
        found = {name: place for each in names for name, place in _matching(source, header, role, each).items()}
        places |= found
        expanded[role] = list(found)
    full = ColumnRoles.of(expanded)
    assert full is not None
    if others := [name for name in expanded.get("categorical", ()) if name not in expanded["observation"]]:
        labels = (*expanded["action"], *expanded.get("episode", ()))
        if stray := [name for name in others if name not in labels]:
            raise DataError(f"{source}: categorical names {stray[0]!r}, which is in neither observation nor action")
    for role in ("action", "reward", "cost"):
        if both := [name for name in expanded.get(role, ()) if name in expanded["observation"]]:
            raise DataError(
                f"{source}: {both[0]!r} is both the {role} and part of the observation, which may hold only what is "
                "known before the decision"
            )
    return full, places


def unused_in(header: Sequence[str], places: dict[str, int]) -> list[str]:
    used = set(places.values())
    return [name for place, name in enumerate(header) if name and place not in used]


def joined(name: str, sheets: Sequence[Sheet]) -> Sheet:
    """Lay the parts of one table end to end."""
    first = sheets[0]
    for sheet in sheets:
        if sheet.roles != first.roles:
            odd = sorted(sheet.columns.keys() ^ first.columns.keys())
            raise DataError(f"{sheet.name} and {first.name} differ in the columns {listing(odd)}")
    if len(sheets := [sheet for sheet in sheets if len(sheet)]) < 2:
        return replace((sheets or [first])[0], name=name)
    starts = np.cumsum([0, *map(len, sheets)])

    def place(row: int) -> str:
        part = int(starts.searchsorted(row, "right")) - 1
        return sheets[part].place(row - int(starts[part]))

    marks = {sheet.decimal for sheet in sheets} - {None}
    return replace(
        first,
        name=name,
        columns={column: _joined_column(sheets, column) for column in first.columns},
        unused=list(dict.fromkeys(column for sheet in sheets for column in sheet.unused)),
        place=place,
        untyped=any(sheet.untyped for sheet in sheets),
        decimal=marks.pop() if len(marks) == 1 else None,
    )


def _joined_column(sheets: Sequence[Sheet], name: str) -> pa.ChunkedArray:
    try:
        return pa.concat_tables(
            [pa.table({name: each.columns[name]}) for each in sheets], promote_options="permissive"
        )[0]
    except (pa.ArrowInvalid, pa.ArrowTypeError):  # one part has text where another has numbers
        chunks = []
        for sheet in sheets:
            text = (column := sheet.columns[name]).cast(pa.string())
            is_float = pa.types.is_floating(column.type)
            chunks += (pc.replace_substring(text, ".", sheet.decimal or ".") if is_float else text).chunks
        return pa.chunked_array(chunks, pa.string())


def _matching(source: object, header: Sequence[str], role: str, name: str) -> dict[str, int]:
    """Find a column by its name, by another spelling of that, by a pattern with `*`, or as the parent of others."""
    for same in (str, spelling):
        wanted = same(name)
        if len(found := [place for place, each in enumerate(header) if same(each) == wanted]) > 1:
            raise DataError(f"{source} has {len(found)} columns named {name!r}. Rename all but one")
        if found:
            return {name: found[0]}
    pattern = re.sub(r"[\[?]", r"[\g<0>]", name) + ".*" * ("*" not in name)
    if matches := {each: place for place, each in enumerate(header) if each and fnmatchcase(each, pattern)}:
        return {each: matches[each] for each in sorted(matches, key=by_number)}
    near = "".join(f" Is it {each!r}?" for each in difflib.get_close_matches(name, header, n=1))
    held = listing([each for each in header if each], _MOST_SHOWN)
    raise DataError(f"{source} has no column {name!r}, which columns gives as {role}.{near} It has: {held}")


def _needs_roles(source: object, header: Sequence[str], roles: ColumnRoles | None) -> DataError:
    """List the columns, and show a command that has whatever roles their names suggest."""
    names, given = [name for name in header if name], roles.named() if roles else {}
    lacks = " and ".join(role for role in ("observation", "action") if role not in given)
    for role, usual in _USUAL_NAMES.items():
        free = [name for name in names if not any(name in taken for taken in given.values())]
        rival = {"cost": "reward", "reward": "cost", "not_terminal": "terminal", "terminal": "not_terminal"}.get(role)
        found = [name for name in free if re.fullmatch(usual, name.lower().replace(" ", "_"))]
        if found and role not in given and rival not in given and (role != "order" or "episode" in given):
            given[role] = found[:1]
    rest = [name for name in names if not any(name in taken for taken in given.values())]
    rest = [name for name in rest if "next" not in name.lower()]
    blanks = {"observation": rest if 0 < len(rest) <= 12 else ["COLUMN", "COLUMN"], "action": ["COLUMN"]}
    start = blanks | ({} if "cost" in given else {"reward": ["COLUMN"]}) | given
    settings = " ".join(shlex.quote(f"data.columns.{role}={','.join(each)}") for role, each in start.items())
    path = "FILE" if str(source).startswith("the given") else source
    return NeedsColumns(
        f"{source} is a table with the columns {listing(names, _MOST_SHOWN)}. Say which are its {lacks}, and which "
        "play the other roles. Start from this, and check each role:\n"
        f"  rlpipe train {shlex.quote(f'data.path={path}')} {settings}\n"
        "In Python that is columns={'observation': [...], 'action': ...}, and for other commands --column ROLE=A,B"
    )


def repeated(value: pa.Scalar, count: int) -> pa.ChunkedArray:
    return pa.chunked_array([pa.repeat(value, count)])
