"""Embed instructions with a frozen sentence model, and turn those embeddings into features."""

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rlpipe import hub
from rlpipe.errors import DataError, RlpipeError, import_extra

_BATCH = 64
# No pickle and no code is fetched or loaded.
_FILES = ["config.json", "model.safetensors", "tokenizer*.json", "special_tokens_map.json", "vocab.txt"]
_SAFELY = {"local_files_only": True, "trust_remote_code": False}


class TextEncoder(nn.Linear):
    """Projects an instruction's embedding to `size` features."""

    size = 32

    def __init__(self, inputs: int) -> None:
        super().__init__(inputs, self.size)

    def forward(self, embedding: Tensor) -> Tensor:
        return super().forward(embedding).float()

    def load_pretrained(self) -> None:
        """The pretrained part is the sentence model, which is no part of the policy."""


@torch.no_grad()
def embed(source: str, texts: Sequence[str]) -> Tensor:
    """Return one row of length 1 for each text: the mean of its tokens' vectors, as in Sentence-BERT."""
    (tokenizer, model), rows = _sentence_model(source), []
    limit = min(tokenizer.model_max_length, model.config.max_position_embeddings)
    for first in range(0, len(texts), _BATCH):
        tokens = tokenizer(list(texts[first : first + _BATCH]), padding=True, return_tensors="pt", verbose=False)
        mask = tokens["attention_mask"]
        if mask.shape[1] > limit:
            longest = texts[first + int(mask.sum(1).argmax())]
            raise DataError(f"{source} reads {limit} tokens, and the instruction {longest!r:.60}... is longer")
        with torch.autocast("cpu", enabled=False):
            rows.append((model(**tokens).last_hidden_state * mask[..., None]).sum(1))
    return nn.functional.normalize(torch.cat(rows), dim=-1)


@functools.lru_cache(1)
def _sentence_model(source: str) -> tuple[Any, Any]:
    from safetensors import SafetensorError

    transformers = import_extra("transformers", "pretrained")
    with ExitStack() as exits:
        exits.enter_context(torch.random.fork_rng([]))
        if (logging := transformers.utils.logging).is_progress_bar_enabled():
            logging.disable_progress_bar()
            exits.callback(logging.enable_progress_bar)
        try:
            folder = hub.fetch(source, "model", _FILES) if hub.is_hub_id(source) else Path(source).expanduser()
            if not (folder / "config.json").is_file():
                raise OSError("it is neither a model on the hub nor a folder with a config.json")
            model = transformers.AutoModel.from_pretrained(folder, use_safetensors=True, **_SAFELY)
            return transformers.AutoTokenizer.from_pretrained(folder, **_SAFELY), model.float().eval()
        except (hub.Unavailable, OSError, RuntimeError, SafetensorError, ValueError) as error:
            raise RlpipeError(f"the sentence model {source} cannot be loaded: {error!s:.400}") from error
