"""Turn the instructions that a policy is given into embeddings."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.errors import DataError, RlpipeError
from rlpipe.networks import text

_LONGEST = 10_000
_NEW_WORDINGS_KEPT = 256


class Language:
    """Knows the training instructions' embeddings, and asks the sentence model `model` only for new wordings."""

    def __init__(self, model: str, instructions: Sequence[str], embeddings: Tensor) -> None:
        if not isinstance(model, str) or embeddings.ndim != 2 or len(embeddings) != len(instructions):
            raise ValueError("each instruction needs one embedding")
        self.model, self.embeddings = model, embeddings
        self.rows = {instruction: row for row, instruction in enumerate(instructions)}

    def __call__(self, given: Any) -> Any:
        """Return the embedding of a text, or those of several. An embedding is returned as it is."""
        if given is None and len(self.rows) == 1:
            return self.embeddings[0]
        if isinstance(given, np.ndarray) and given.dtype.kind in "OSU":
            given = given.tolist()
        if isinstance(given, list | tuple) and given and all(isinstance(each, str | bytes) for each in given):
            return torch.stack([self(each) for each in given])
        if not isinstance(given, str | bytes):
            return given
        given = given if isinstance(given, str) else given.decode(errors="replace")
        if given in self.rows:
            return self.embeddings[self.rows[given]]
        if not given.strip() or len(given) > _LONGEST:
            raise DataError(f"an instruction must have from 1 to {_LONGEST:,} characters, besides spaces")
        try:
            return _embedding(self.model, str(given))
        except DataError:
            raise
        except RlpipeError as error:
            known = ", ".join(map(repr, list(self.rows)[:5])) + ", ..." * (len(self.rows) > 5)
            raise RlpipeError(f"{given!r:.100} is none of the training instructions ({known}), and {error}") from error


@functools.lru_cache(_NEW_WORDINGS_KEPT)
def _embedding(model: str, instruction: str) -> Tensor:
    return text.embed(model, [instruction])[0]
