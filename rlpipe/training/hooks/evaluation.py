"""Evaluate during training, and keep the best policy."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlpipe.envs.evaluator import Evaluator
from rlpipe.training.checkpoints import Checkpoints
from rlpipe.training.hook import ClosingHook
from rlpipe.training.hooks.checkpointing import Best
from rlpipe.training.trainer import Trainer

log = logging.getLogger(__name__)


class Evaluate(ClosingHook):
    """Scores the policy. `video` is true to record every evaluation, or "last" for the one that ends the run."""

    def __init__(
        self, evaluator: Evaluator, checkpoints: Checkpoints, videos: Path, *, every: int, video: bool | str
    ) -> None:
        self.evaluator = evaluator
        self.best = Best(checkpoints, "return")
        self.videos = videos
        self.every = every
        self.video = video
        self.step: int | None = None
        self.results: dict[str, Any] = {}

    def on_start(self, trainer: Trainer) -> None:
        if self.step == trainer.step:  # this replaces a damaged best.pt, also in a finished run
            self.best.offer(self.results["return_mean"], trainer)

    def measure(self, trainer: Trainer) -> Mapping[str, float]:
        video = self.videos / f"step-{trainer.step:09d}.mp4"
        filmed = trainer.finished if self.video == "last" else self.video
        unfilmed = filmed and not all(path.exists() for path in self.evaluator.videos(video).values())
        repeated = self.step == trainer.step
        if trainer.interrupted or (repeated and not unfilmed):
            return {}
        with trainer.precision.autocast(frozen=True):
            self.results = self.evaluator(trainer.objective.policy, trainer.precision.device, video if filmed else None)
        self.step = trainer.step
        self.best.offer(self.results["return_mean"], trainer)
        if not trainer.finished:
            log.info("%s: %s", trainer.position, describe_results(self.results))
        return {} if repeated else _flat(self.results, "eval")

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "results": self.results}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.results = state["step"], state["results"]


def _flat(results: Mapping[str, Any], prefix: str) -> dict[str, float]:
    flat: dict[str, float] = {}
    for name, value in results.items():
        flat |= _flat(value, f"{prefix}/{name}") if isinstance(value, Mapping) else {f"{prefix}/{name}": value}
    return flat


def describe_results(results: Mapping[str, Any]) -> str:
    parts = [f"return {results['return_mean']:.1f} +- {results['return_std']:.1f} over {results['episodes']} episodes"]
    if "success_rate" in results:
        parts[:0] = [
            f"success rate {results['success_rate']:.0%}",
            f"mean best reward {results['max_reward_mean']:.2f}",
        ]
    if "crash_rate" in results:
        parts.append(f"crash rate {results['crash_rate']:.0%}")
    if "normalized_score" in results:
        parts.insert(0, f"normalized score {results['normalized_score']:.1f}")
    members = results.get("envs") or results.get("policies", {})
    each = [f"  {name}: {describe_results(own)}" for name, own in members.items()]
    return "\n".join([", ".join(parts), *each])
