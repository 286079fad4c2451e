"""The arguments with which `export` and `serve` name a trained policy."""

import argparse
from pathlib import Path
from typing import Any

from rlpipe.errors import RlpipeError
from rlpipe.imports import import_torchrl

_SETTINGS_HELP = (
    "algo.NAME=VALUE changes how the policy acts, as for eval. "
    "algo._target_=MODULE.CLASS and encoder.name=MODULE.CLASS name classes of your own"
)


def add_policy_arguments(parser: argparse.ArgumentParser, *, file_help: str | None = None) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a run")
    if file_help:
        parser.add_argument("file", type=Path, metavar="FILE", help=file_help)
    parser.add_argument("acting", nargs="*", default=[], metavar="KEY=VALUE", help=_SETTINGS_HELP)
    parser.add_argument("--checkpoint", default="last", metavar="WHICH", help="last (the default), best or a step")
    parser.add_argument("--config-dir", metavar="DIR", help="the folder of your own algorithm, as for train")


def open_named_policy(given: argparse.Namespace) -> tuple[Any, int, Any]:
    """Return the policy, its step, and its profile if it has classes of the user's."""
    import_torchrl()
    from rlpipe.config import compose
    from rlpipe.policies.stored import acting_names
    from rlpipe.runs.policy import OWN_CLASSES, open_policy

    if given.config_dir:
        compose.use_config_dir(["--config-dir", given.config_dir])
    overrides, known = compose.parse(given.acting), [*(f"algo.{name}" for name in acting_names()), *OWN_CLASSES]
    if unknown := [key for key in overrides if key not in known]:
        raise RlpipeError(f"{unknown[0]} cannot change here. These can: {', '.join(known)}")
    return open_policy(given.folder.expanduser(), given.checkpoint, overrides)
