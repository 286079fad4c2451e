"""The names that Minari's reader and writer share."""

import os
from pathlib import Path

MAIN_FILE = "main_data.hdf5"
UNKNOWN_FINAL = "rlpipe_unknown_final"
"""On an episode: its last observation was not recorded, and only repeats the one before."""


def root() -> Path:
    """Return the folder where the minari package keeps its data sets."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()
