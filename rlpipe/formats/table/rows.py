"""Sort a table's rows into episodes, and hand them over as a recording."""

import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from rlpipe import schema
from rlpipe.coding import CODING, Coding
from rlpipe.errors import DataError
from rlpipe.formats.io.errors import listing
from rlpipe.formats.io.limits import require_memory
from rlpipe.formats.reader import ReadOptions
from rlpipe.formats.table import features
from rlpipe.formats.table.cells import Cells, Say
from rlpipe.formats.table.sheet import Sheet, joined
from rlpipe.schema import Recording

_BLOCK_VALUES = 2**18
"""Observations are written a block at a time, so that the block stays in the processor's cache."""


def shared_coding(sheets: Sequence[Sheet], given: Coding | None, options: ReadOptions) -> Coding:
    """Return one coding for several tables."""
    whole = joined(listing([sheet.name for sheet in sheets], 3), sheets)
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return _coded(whole, _cells(whole, options.say, pool), given, options.say)[0]


def _cells(sheet: Sheet, say: Say, pool: Executor) -> dict[str, Cells]:
    if not len(sheet):
        raise DataError(f"{sheet.name} has no rows")
    return {each.name: each for each in pool.map(partial(Cells, sheet, say=say), sheet.columns)}


def _coded(
    sheet: Sheet, cells: Mapping[str, Cells], given: Coding | None, say: Say
) -> tuple[Coding, list[np.ndarray], np.ndarray, np.ndarray | None]:
    columns, prepared = features.observed(sheet, cells, given, say)
    coding = given or Coding(observation=columns, action=sheet.roles.action or (), action_names=())
    coding, actions, mask = features.acted(sheet, cells, coding, fit=given is None, say=say)
    return coding, prepared, actions, mask


def recording_of(sheet: Sheet, given: Coding | None, options: ReadOptions) -> Recording:
    """Return a table's episodes, in the `given` coding or else in one that is fitted to them."""
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return _recording(sheet, given, options.say, pool)


def _recording(sheet: Sheet, given: Coding | None, say: Say, pool: Executor) -> Recording:
    roles, cells = sheet.roles, _cells(sheet, say, pool)
    sorting = pool.submit(_sorted, sheet, cells)
    coding, prepared, actions, mask = _coded(sheet, cells, given, say)
    order, last = sorting.result()

    def arranged(values: np.ndarray, *, copy: bool = True) -> np.ndarray:
        return values.take(order, 0) if order is not None else values.copy() if copy else values

    def flags(role: str) -> np.ndarray | None:
        return arranged(cells[name].flags(role)) if (name := getattr(roles, role)) else None

    rewards = None
    if name := roles.reward or roles.cost:
        rewards = arranged(cells[name].whole("cost" if roles.cost else "reward")).astype(np.float64, copy=False)
        rewards = 0 - rewards if roles.cost else rewards
    continues = flags("not_terminal")
    terminals, timeouts, ends = _ends(
        sheet, last, flags("terminal") if continues is None else ~continues, flags("timeout")
    )

    names = {"observation": coding.names, "action": list(coding.action_names)}
    metadata: dict[str, Any] = {CODING: coding.to_json(), "columns": roles.named(), "names": names}
    infos = {} if mask is None else {schema.ACTION_MASK[-1]: arranged(mask)}
    if roles.probability:
        values = cells[roles.probability].whole("probability")
        problem = "is {}, but a logged action's probability is above 0" + " and at most 1" * (coding.labels is not None)
        sheet.refuse((values <= 0) | (values > (1 + 1e-6 if coding.labels else np.inf)), roles.probability, problem)
        infos[schema.PROBABILITY[-1]] = arranged(values.astype(np.float32))
    if roles.instruction:
        places, texts = cells[roles.instruction].labelled()
        tasks, index = np.unique(["" if text is None else str(text) for text in texts], return_inverse=True)
        infos["task_index"], metadata["tasks"] = arranged(index[places]), dict(enumerate(tasks.tolist()))
    if roles.episode:
        ends_at = np.flatnonzero(last)
        parts = [cells[name].ids(ends_at if order is None else order[ends_at]) for name in roles.episode]
        ids = (
            np.array(["/".join(map(str, each)) for each in zip(*parts, strict=True)], object) if parts[1:] else parts[0]
        )
        if (ids := ids.repeat(np.diff(ends_at, prepend=-1))).dtype == object:
            metadata[schema.TEXTS] = {("episode_index",): ids}
        else:
            infos["episode_index"] = ids

    _describe(sheet, coding, actions, ends, say)
    return Recording(
        source=sheet.name,
        observations=_observations(sheet, coding, prepared, arranged, pool),
        actions=arranged(actions, copy=False),
        rewards=rewards,
        terminals=terminals,
        timeouts=timeouts,
        infos=infos,
        metadata=metadata,
    )


def _observations(
    sheet: Sheet, coding: Coding, prepared: list[np.ndarray], arranged: Callable[..., np.ndarray], pool: Executor
) -> np.ndarray:
    rows, width = len(sheet), len(coding.names)
    require_memory(sheet.name, 4 * rows * width)
    observations, step = np.zeros((rows, width), np.float32), max(256, _BLOCK_VALUES // width)
    columns = list(pool.map(partial(arranged, copy=False), prepared))

    def write(start: int) -> None:
        coding.encode([values[start : start + step] for values in columns], observations[start : start + step])

    list(pool.map(write, range(0, rows, step)))
    return observations


def _sorted(sheet: Sheet, cells: Mapping[str, Cells]) -> tuple[np.ndarray | None, np.ndarray]:
    """Return the order of the rows, or None if they are in order, and which of them is then the last of its id."""
    roles, rows = sheet.roles, len(sheet)
    episode = _combined([cells[name].ranks("episode") for name in roles.episode or ()], rows)
    key = _combined([episode, *(cells[name].ranks("order") for name in roles.order or ())], rows)
    order = None
    if (key[1:] < key[:-1]).any():
        bits = rows.bit_length()
        if int(key.max()) >> (63 - bits):
            key = np.unique(key, return_inverse=True)[1]
        key = np.sort(key << bits | np.arange(rows))  # several times as fast as a stable argsort
        order, key = key & ((1 << bits) - 1), key >> bits
        episode = episode.take(order)
    if roles.order and (repeats := key[1:] == key[:-1]).any():
        place = int(repeats.argmax())
        first, second = (place, place + 1) if order is None else order[place : place + 2]
        if roles.episode:
            own = ", ".join(repr(sheet.columns[name][int(first)].as_py()) for name in roles.episode)
            advice = f"in the episode {own}. Remove one of the two, or add a column to order that tells them apart"
        else:
            advice = "and there is no episode column. Name one, or leave out order if each row is a decision alone"
        twin = sheet.place(int(first)).removeprefix(f"{sheet.name}, ")
        raise sheet.fault(second, roles.order[0], f"repeats the order {{}} of {twin}, {advice}")
    return order, np.append(episode[1:] != episode[:-1], True)


def _combined(ranks: Sequence[np.ndarray], rows: int) -> np.ndarray:
    """Return integers that sort by the first ranks, then by the second, and so on."""
    key = ranks[0] if ranks else np.zeros(rows, np.int64)
    for each in ranks[1:]:
        if (int(key.max()) + 1) * (int(each.max()) + 1) >> 62:
            key, each = (np.unique(values, return_inverse=True)[1] for values in (key, each))
        key = key * (int(each.max()) + 1) + each
    return key


def _ends(
    sheet: Sheet, last: np.ndarray, terminals: np.ndarray | None, timeouts: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, str]:
    """Return both flags, and say how the episodes were found."""
    roles, never = sheet.roles, np.zeros(len(last), bool)
    if terminals is None and timeouts is None and not roles.episode:
        if roles.order:
            return never, last, "With order but no episode column, all rows form one long episode"
        return ~never, never, "With no episode or order column, each row is one decision that ends in a terminal"
    how = f"The rows form episodes by {listing(roles.episode)}" if roles.episode else "Flags end the episodes"
    how += f", sorted by {listing(roles.order)}" if roles.order else ", in the table's own order"
    timeouts = never if timeouts is None else timeouts
    if roles.episode and (
        inside := np.count_nonzero((timeouts if terminals is None else timeouts | terminals) & ~last)
    ):
        how += f". {inside:,} flags come before the last row of their id, and each starts a new episode"
    if terminals is None and roles.episode:
        terminals = last & ~timeouts
        how += ". With no terminal column, each ends in a terminal, unless a timeout column says that it was cut off"
    terminals = never.copy() if terminals is None else terminals
    return terminals, timeouts | (last & ~terminals), how


def _describe(sheet: Sheet, coding: Coding, actions: np.ndarray, ends: str, say: Say) -> None:
    kinds = {"category": "{0} labels", "vector": "{1} numbers", "date": "a date"}
    observed = [
        each.name + (f" ({kinds[each.kind].format(len(each.labels), len(each.fill))})" if each.kind in kinds else "")
        for each in coding.observation
    ]
    action = "is continuous"
    if coding.labels is not None:
        action = f"is one of {listing([coding.labels[each] for each in np.flatnonzero(np.bincount(actions))], 8)}"
    rewards = "" if sheet.roles.reward or sheet.roles.cost else " There is no reward or cost."
    unused = f" Not used: {listing(sheet.unused)}" if sheet.unused else ""
    say(
        logging.INFO,
        f"{sheet.name}: the observation is {listing(observed)}. The action, {listing(coding.action)}, {action}."
        f"{rewards} {ends}.{unused}",
    )
