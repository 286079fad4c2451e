"""Render an audit as a JSON object or as text."""

import textwrap
from dataclasses import replace
from typing import Any

import numpy as np

from rlpipe.analysis.audit.findings import Finding, as_overrides
from rlpipe.analysis.audit.kinds import SEVERITIES
from rlpipe.analysis.audit.scan import Audit
from rlpipe.analysis.audit.values import Range
from rlpipe.formats import Dataset
from rlpipe.formats.io.errors import listing
from rlpipe.schema import Key, name_of, within

FORMAT = 1
_WIDTH = 100
_COLUMNS_NAMED = 8


def as_object(audit: Audit) -> dict[str, Any]:
    table, content = audit.table, audit.source.content if audit.source else None
    return {
        "format": FORMAT,
        "source": audit.name,
        "layout": content.reader.TITLE if isinstance(content, Dataset) else None,
        "rows": int(table.lengths.sum()),
        "episodes": len(table.ends),
        "ends": {
            "terminal": int(table.terminal.sum()),
            "timeout": int((~table.terminal & ~table.cut).sum()),
            "cut": int(table.cut.sum()),
        },
        "time_limit": table.time_limit,
        "lengths": _statistics(table.lengths),
        "returns": None if table.returns is None else _statistics(table.returns[~table.cut]),
        "returns_with_cut": None if table.returns is None else _statistics(table.returns),
        "keys": {name_of(key): _described(key, known) for key, known in audit.ranges.items()},
        "findings": [_as_object(finding) for finding in audit.findings],
        "repair": audit.repair,
    }


def facts(audit: Audit) -> dict[str, str]:
    found = as_object(replace(audit, ranges={}, findings=[]))
    if not found["rows"]:
        return {"Layout": found["layout"] or "unknown", "Rows": "none could be read"}
    ends, returns = found["ends"], "no rewards" if audit.table.returns is None else _line(found["returns"])
    return {
        "Layout": found["layout"] or "arrays",
        "Rows": f"{found['rows']:,}",
        "Episodes": f"{found['episodes']:,}",
        "Ends": f"{ends['terminal']:,} by a terminal, {ends['timeout']:,} by a timeout, {ends['cut']:,} cut",
        "Time limit": f"{found['time_limit']:,} steps" if found["time_limit"] else "none shows",
        "Lengths": _line(found["lengths"]),
        "Returns": returns,
        **({"With cut ones": _line(found["returns_with_cut"])} if ends["cut"] and found["returns_with_cut"] else {}),
        **_columns(audit),
    }


def _columns(audit: Audit) -> dict[str, str]:
    roles = audit.columns if isinstance(audit.columns, dict) else {}  # a user's own metadata may be anything
    shown = [role for role in ("observation", "action", "cameras") if isinstance(roles.get(role), list) and roles[role]]
    return {role.capitalize(): listing(roles[role], _COLUMNS_NAMED) for role in shown}


def key_table(audit: Audit) -> list[list[str]]:
    """Return each key's shape, type and range, below a header row."""
    lines = [["Key", "Shape", "Type", "Lowest", "Highest"]]
    for key, known in audit.ranges.items():
        shape, dtype, low, high = _described(key, known).values()
        lines.append([name_of(key), str(tuple(shape)), dtype, _number(low), _number(high)])
    return lines


def verdict(audit: Audit) -> str:
    counts = [sum(finding.fault.severity == severity for finding in audit.findings) for severity in SEVERITIES]
    units = ("error", "warning", "note")
    return ", ".join(f"{count} {unit}{'s' * (count != 1)}" for count, unit in zip(counts, units, strict=True)) + "."


def as_text(audit: Audit) -> str:
    lines = [audit.name, "", *(f"{name:<15}{value}" for name, value in facts(audit).items()), ""]
    if audit.ranges:
        table = key_table(audit)
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table] + [""]
    wrapper = textwrap.TextWrapper(_WIDTH, "  ", "  ", break_long_words=False, break_on_hyphens=False)
    for finding in audit.findings:
        lines.append(f"{finding.fault.severity}: {finding.fault.kind}")
        for line in finding.headline.splitlines():  # an indented line is a command, which must stay whole
            lines += [f"  {line}"] if line.startswith("  ") else wrapper.wrap(line)
        lines += [*wrapper.wrap(f"{finding.fault.effect} {finding.remedy}"), ""]
    lines.append(verdict(audit))
    if audit.repair:
        lines.append(f"To train with the errors' repairs: {as_overrides(audit.repair)}")
    # Names come from the file, and must not send control codes to the terminal.
    return "\n".join("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)


def _as_object(finding: Finding) -> dict[str, Any]:
    return {
        "kind": finding.fault.kind,
        "severity": finding.fault.severity,
        "message": f"{finding.headline} {finding.fault.effect} {finding.remedy}",
        "rows": finding.rows.tolist() or None,
        "episodes": finding.episodes.tolist() or None,
        "episode_ids": finding.ids or None,
        "repair": finding.repair,
    }


def _statistics(values: np.ndarray) -> dict[str, float] | None:
    if not len(values := values[np.isfinite(values)]):
        return None
    return {name: getattr(np, name)(values).item() for name in ("mean", "std", "min", "median", "max")}


def _described(key: Key, known: Range) -> dict[str, Any]:
    low, high = float(known.low.min()), float(known.high.max())
    extremes = {"min": low, "max": high} if low <= high else {"min": None, "max": None}
    shape = [1] if within(key, "next") else list(known.shape)  # rewards and flags, as in a buffer
    return {"shape": shape, "dtype": known.dtype} | extremes


def _line(statistics: dict[str, float] | None) -> str:
    return ", ".join(f"{name} {_number(value)}" for name, value in (statistics or {}).items()) or "none"


def _number(value: float | None) -> str:
    if value is None:
        return "none"
    return f"{value:,.1f}".removesuffix(".0") if 100 <= abs(value) < 1e9 else f"{value:.4g}"
