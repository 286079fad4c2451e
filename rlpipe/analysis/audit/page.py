"""Render an audit as one web page."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rlpipe.analysis.audit.episodes import EpisodeTable
from rlpipe.analysis.audit.findings import Finding, as_overrides, consecutive_ranges
from rlpipe.analysis.audit.page_data import PageData
from rlpipe.analysis.audit.scan import Audit
from rlpipe.analysis.audit.summary import facts, key_table, verdict
from rlpipe.analysis.web import embedded, embedded_figure, render

_PLACES, _CONTEXT_ROWS = 3, 20
_COLUMNS = 6
_FRAMES = 8
_BINS = 40
_FRAMES_AROUND = np.arange(-2, 5)


class _Frame(NamedTuple):
    row: int
    episode: str
    picture: str
    faulty: bool


class _Section(NamedTuple):
    finding: Finding
    traces: dict[int, str]
    frames: list[_Frame]


def as_html(audit: Audit) -> str:
    table, places = audit.table, [_places(finding) for finding in audit.findings]
    # Frames at even distances would show the same step of episodes of one length.
    spread = np.sort((np.arange(_FRAMES) * 0.618 % 1 * table.lengths.sum()).astype(int))
    around = [
        own[0] + _FRAMES_AROUND if finding.fault.camera and own else np.empty(0, int)
        for finding, own in zip(audit.findings, places, strict=True)
    ]
    rows = np.add.outer([row for own in places for row in own], np.arange(-_CONTEXT_ROWS, _CONTEXT_ROWS + 1)).ravel()
    data = PageData.of(audit.source, rows, np.concatenate([spread[: _FRAMES * audit.has_cameras], *around]))

    def strip(camera: str | None, rows: np.ndarray, faulty: Container[int] = ()) -> list[_Frame]:
        found = data.frames.get(camera or "", {})
        return [
            _Frame(row, _episode_of(table, row), embedded(found[row], "jpeg"), row in faulty)
            for row in dict.fromkeys(rows.tolist())
            if row in found
        ]

    sections = [
        _Section(
            finding,
            {row: _traces(data, finding, row) for row in own if row in data.rows},
            strip(finding.fault.camera, frame_rows, finding.rows),
        )
        for finding, own, frame_rows in zip(audit.findings, places, around, strict=True)
    ]
    return render(
        "audit.html.jinja",
        source=audit.name,
        verdict=verdict(audit),
        repair=as_overrides(audit.repair),
        facts=facts(audit),
        histograms={
            name: _histogram(table, name, values)
            for name, values in (("returns", table.returns), ("lengths", table.lengths))
            if values is not None and np.isfinite(values).any()
        },
        findings=sections,
        cameras={camera: strip(camera, spread) for camera in data.frames},
        keys=key_table(audit),
    )


def _episode_of(table: EpisodeTable, row: int) -> str:
    own = table.ids[position := int(table.ends.searchsorted(row))]
    return f"{position}" if own in (None, position) else f"{position} (id {own!r})"


def _places(finding: Finding) -> list[int]:
    """Return a few rows of the finding to plot, so far apart that no plot shows two of them."""
    places: list[int] = []
    for row in consecutive_ranges(finding.rows)[:, 0] if len(finding.rows) else ():
        if not places or row > places[-1] + _CONTEXT_ROWS:
            places.append(int(row))
        if len(places) == _PLACES:
            break
    return places


def _histogram(table: EpisodeTable, name: str, values: np.ndarray) -> str:
    finite = np.isfinite(values)
    kinds = {"terminal": table.terminal, "timeout": ~table.terminal & ~table.cut, "cut": table.cut}
    low, high = float(values[finite].min()), float(values[finite].max())
    margin = max(0.5, abs(high) / 100) * (values.dtype.kind == "i" or np.isclose(low, high))
    bins = np.linspace(low - margin, high + margin, _BINS + 1)
    if values.dtype.kind == "i" and high - low < _BINS:
        bins = np.arange(low - 3.5, high + 4)
    axes = (figure := Figure(figsize=(5.2, 2.8), layout="constrained")).add_subplot()
    below = np.zeros(len(bins) - 1)
    for (kind, which), color in zip(kinds.items(), ("C0", "C2", "C1"), strict=True):
        if (counts := np.histogram(values[which & finite], bins)[0]).any():
            axes.stairs(below + counts, bins, baseline=below, fill=True, color=color, label=kind)
            below = below + counts
    axes.set(xlabel=name, ylabel="episodes", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=values.dtype.kind == "i"))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return embedded_figure(figure)


def _traces(data: PageData, finding: Finding, place: int) -> str:
    numbers = np.array([row for row in range(place - _CONTEXT_ROWS, place + _CONTEXT_ROWS + 1) if row in data.rows])
    rows, middle = [data.rows[number] for number in numbers], int(numbers.searchsorted(place))
    unknown = np.full(len(rows[0].state), np.nan)
    states, successors = _scaled(
        np.array([row.state for row in rows]),
        np.array([unknown if row.successor is None else row.successor for row in rows]),
    )
    actions = np.array([row.action for row in rows], float)
    columns = _most_changed(states, middle)
    panels = {"state": states[:, columns], "action": actions[:, _most_changed(actions, middle)]}
    if rows[0].reward is not None:
        panels["reward"] = np.array([[row.reward] for row in rows])
    panels = {name: values for name, values in panels.items() if values.size}

    figure = Figure(figsize=(5.2, 4))
    layout = {"height_ratios": [1 + (name == "state") for name in panels], "left": 0.16, "right": 0.96, "top": 0.98}
    every = figure.subplots(len(panels), sharex=True, squeeze=False, gridspec_kw=layout | {"hspace": 0.1})[:, 0]
    for axes, (name, values) in zip(every, panels.items(), strict=True):
        lines = axes.plot(numbers, values, linewidth=1)
        if name == "state":
            for line, column in zip(lines, columns, strict=True):
                axes.plot(numbers + 1, successors[:, column], "o", color=line.get_color(), fillstyle="none")
            axes.set_yticks([])
        for first, last in consecutive_ranges(np.intersect1d(numbers, finding.rows)):
            axes.axvspan(first - 0.5, last + 0.5, color="C3", alpha=0.2, linewidth=0)
        for number, row in zip(numbers, rows, strict=True):
            if row.terminal or row.timeout:
                axes.axvline(number + 0.5, color="black", linewidth=1, linestyle="-" if row.terminal else "--")
        axes.set_ylabel(name)
    every[-1].set_xlabel("row")
    every[-1].xaxis.set_major_locator(MaxNLocator(5, integer=True))
    every[-1].ticklabel_format(axis="x", style="plain", useOffset=False)
    return embedded_figure(figure)


def _scaled(states: np.ndarray, successors: np.ndarray) -> list[np.ndarray]:
    both = np.concatenate([states, successors], dtype=float)
    both[~np.isfinite(both)] = np.nan
    low, high = np.fmin.reduce(both), np.fmax.reduce(both)
    return np.split((both - low) / np.where(high > low, high - low, 1), 2)


def _most_changed(values: np.ndarray, row: int) -> np.ndarray:
    """Choose columns by their change next to the row. One that is not finite there comes first."""
    with np.errstate(invalid="ignore"):
        change = np.ptp(values[max(0, row - 1) : row + 2], axis=0)
    return np.argsort(change)[::-1][:_COLUMNS]
