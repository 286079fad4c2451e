"""Warn about settings that were given, but have nothing to act on."""

import logging
from collections.abc import Mapping
from typing import Any

import yaml

from rlpipe.config.compose import CONFIG_FOLDER
from rlpipe.config.settings import Settings, dotted, matches

log = logging.getLogger(__name__)

_EVALUATION = "episodes steps epsilon batch_size max_steps seed video reference_returns delay"
_NO_LANGUAGE = "the policy reads no instruction (see encoder.language)"


def warn_of_unused(
    settings: Settings, typed: Mapping[str, Any], *, data: bool, cameras: bool, discrete: bool, on_gpu: bool
) -> None:
    """Check the settings that the user `typed`. The other arguments say what the run has."""
    evaluates = settings.has_simulator and settings.eval.episodes
    reasons = [
        ("env.kwargs* env.pad_observation env.one_hot", settings.env.ids, "there is no env.id"),
        ("stop.at_*", settings.stop.metric, "there is no stop.metric"),
        ("data.[!ci]* data.cut_at", data, "the run reads no recorded data"),
        ("data.window_steps", settings.data.window, "there is no data.window"),
        ("data.best_discount", settings.data.best_fraction < 1, "data.best_fraction is 1"),
        (
            "data.image_size data.frames encoder.[!l]* augment.[!i]* algo.pretrained",
            cameras,
            "the policy reads no camera (see data.cameras)",
        ),
        ("encoder.language_model augment.instruction env.instruction", settings.encoder.language, _NO_LANGUAGE),
        ("action.absolute", settings.action.relative, "action.relative is false"),
        ("action.low action.high", not discrete, "the actions are discrete"),
        ("replay.*alpha replay.*beta", settings.replay.prioritized, "replay.prioritized is false"),
        ("online.*", settings.online.steps, "online.steps is 0"),
        ("eval.env_kwargs* eval.agents eval.policies* eval.mapping*", settings.eval.env, "there is no eval.env"),
        (" ".join(f"eval.{name}" for name in _EVALUATION.split()), evaluates, "the run is not evaluated"),
        ("log.project", settings.log.logger == "wandb", "log.logger is not wandb"),
        ("cuda.*", on_gpu, "the run is not on a CUDA GPU"),
        ("seed", "seeds" not in typed or typed["seeds"] is None, "seeds replaces it"),
    ]
    unused = {
        key: why for keys, acts, why in reversed(reasons) for key in typed if not acts and matches(key, keys.split())
    }
    defaults = dotted(yaml.safe_load((CONFIG_FOLDER / "train.yaml").read_bytes())) if unused else {}
    for key, why in unused.items():
        turns_off = not typed[key] and key in ("eval.episodes", "eval.video", "encoder.shift", "data.holdout")
        if typed[key] not in (None, defaults.get(key)) and not turns_off:
            log.warning("%s has no effect, because %s", key, why)
