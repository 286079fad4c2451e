"""Decide whether a run's policy reads instructions, and embed the data's."""

import logging
from dataclasses import replace
from typing import Any

from rlpipe import schema
from rlpipe.buffers.instructions import instructions_of
from rlpipe.config.settings import Settings
from rlpipe.errors import DataError, RlpipeError
from rlpipe.networks import text as sentences
from rlpipe.policies.profile import Profile
from rlpipe.runs.dataset import Dataset

log = logging.getLogger(__name__)


def language_fields(settings: Settings, dataset: Dataset | None, *, by_default: bool) -> dict[str, Any]:
    """Return the profile's fields for reading instructions, or none if the policy is not to read any."""
    wanted, model = settings.encoder.language, settings.encoder.language_model
    if wanted is False or (wanted is None and not by_default):
        return {}
    tables = dataset.scan() if dataset else ()
    texts = list(dict.fromkeys(text or "" for table in tables for text in instructions_of(table).values() or [""]))
    if wanted is None and sum(map(bool, texts)) < 2:
        return {}
    if not any(texts):
        raise DataError(
            "encoder.language=true, but the data has no instructions. Name them as data.columns.instruction"
        )
    if settings.online.steps:
        raise RlpipeError(
            "instructions are read from recorded data alone. Set online.steps=0 or encoder.language=false"
        )
    if "" in texts:
        log.warning("Some rows have no instruction. The policy is given an empty one for them")
    try:
        embeddings = sentences.embed(model, texts)
    except RlpipeError as error:
        raise RlpipeError(f"{error}. To train without instructions, set encoder.language=false") from error
    log.info("The policy reads the data's %s instructions, embedded by %s", f"{len(texts):,}", model)
    return {"instructions": texts, "language_model": model, "instruction_embeddings": embeddings}


def with_language(profile: Profile, fields: dict[str, Any]) -> Profile:
    """Add what `language_fields` gave. A flat observation becomes the state, beside the instruction."""
    if fields and schema.OBSERVATION in profile.inputs:
        names = ("observation_mean", "observation_std", "observation_low", "observation_high")
        flat = {name: value.flatten() for name in names if (value := getattr(profile, name)) is not None}
        fields = fields | flat | {"vectors": {schema.STATE: profile.inputs[schema.OBSERVATION]}}
    return replace(profile, **fields)
