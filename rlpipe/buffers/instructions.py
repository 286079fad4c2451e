"""Give each row of a table the embedding of its instruction."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from rlpipe import schema
from rlpipe.buffers.table import Lookup, Table
from rlpipe.errors import DataError
from rlpipe.schema import Key


def instructions_of(table: Table) -> dict[int, str | None]:
    """Return the text of each task index that the rows have. It is None where the source gives none."""
    column, tasks = table.columns.get(schema.TASK_INDEX), table.metadata.get("tasks")
    if column is None or column.is_floating_point() or column.numel() != len(table) or not isinstance(tasks, Mapping):
        return {}
    texts = {index: tasks.get(index) for index in column.unique().tolist()}
    return {index: text if isinstance(text, str) and text.strip() else None for index, text in texts.items()}


def with_instructions(table: Table, instructions: Sequence[str], embeddings: Tensor) -> Table:
    """Return a view of `table` with the key `schema.INSTRUCTION`. A flat observation becomes the state beside it.

    Rows with no text get the embedding of the empty one.
    """
    rows, texts = {text: row for row, text in enumerate(instructions)}, instructions_of(table)
    if unknown := [text or "" for text in texts.values() or [None] if (text or "") not in rows]:
        raise DataError(f"{table.source} has the instruction {unknown[0]!r}, which the policy was not trained with")
    places = np.array([rows[text or ""] for text in texts.values() or [None]])
    indices = table.columns[schema.TASK_INDEX].numpy().ravel() if texts else np.zeros(len(table), np.int64)
    lookup = Lookup(embeddings.numpy(), places[np.searchsorted(list(texts) or [0], indices)])
    aliases: dict[Key, Key] = {}
    if schema.OBSERVATION in table.columns:
        aliases = {schema.STATE: schema.OBSERVATION, schema.next_key(schema.STATE): schema.NEXT_OBSERVATION}
    return table.extended(dict.fromkeys([schema.INSTRUCTION, schema.next_key(schema.INSTRUCTION)], lookup), aliases)
