"""Score a policy over seeded episodes, several at a time."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import ExplorationType, set_exploration_type

from rlpipe import schema
from rlpipe.envs.make import EnvSpec, make_env
from rlpipe.envs.observing import observe
from rlpipe.envs.video import Camera, film, make_filmed_env
from rlpipe.errors import RlpipeError
from rlpipe.schema import Key

log = logging.getLogger(__name__)


@contextmanager
def evaluating(module: torch.nn.Module, device: torch.device, seed: int) -> Iterator[None]:
    """Put `module` in its greedy mode, with random numbers that leave the caller's as they were."""
    with ExitStack() as stack:
        stack.callback(module.train, module.training)
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(torch.no_grad())
        stack.enter_context(set_exploration_type(ExplorationType.DETERMINISTIC))
        module.eval()
        torch.manual_seed(seed)
        yield


class Evaluator:
    """Episode i always has the same start, whatever the batch size. Evaluating draws on no RNG of the caller's."""

    def __init__(
        self,
        spec: EnvSpec,
        *,
        episodes: int,
        batch_size: int,
        seed: int,
        max_steps: int | None = None,
        reference_returns: tuple[float, float] | None = None,
        video: bool = False,
    ) -> None:
        self.seeds = np.random.SeedSequence(seed).generate_state(episodes).tolist()
        self.reference_returns = reference_returns
        self.envs: list[gymnasium.Env] = []
        if video:
            try:
                self.envs.append(make_filmed_env(spec, max_steps))
            except RlpipeError as error:
                log.warning("No videos: %s", error)
        self.can_film = bool(self.envs)
        self.envs += [make_env(spec, max_steps=max_steps) for _ in range(min(batch_size, episodes) - len(self.envs))]

    def __call__(
        self, policy: TensorDictModuleBase, device: torch.device, video: Path | None = None
    ) -> dict[str, float]:
        """Run the episodes greedily, and film the first into `video`."""
        outcomes: list[_Outcome] = []
        with ExitStack() as stack:
            stack.enter_context(evaluating(policy, device, self.seeds[0]))
            camera = stack.enter_context(film(self.envs[0], video)) if video and self.can_film else None
            for first in range(0, len(self.seeds), len(self.envs)):
                outcomes += self._play(policy, device, self.seeds[first : first + len(self.envs)], camera)
                camera = None
        return self._summarise(outcomes)

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _play(
        self, policy: TensorDictModuleBase, device: torch.device, seeds: list[int], camera: Camera | None
    ) -> list["_Outcome"]:
        """Play one episode per seed. Finished ones keep their place, so that row i is always environment i."""
        observations = [env.reset(seed=seed)[0] for env, seed in zip(self.envs, seeds, strict=False)]
        outcomes = [_Outcome() for _ in seeds]
        vectors = getattr(policy, "vectors", None)
        if vectors is None:  # a module of the user's
            vectors = [key for key in policy.in_keys if schema.within(key, schema.OBSERVATION)]
        cameras = {name: each.recorded_size for name, each in getattr(policy, "cameras", {}).items()}
        seen: list[dict[Key, np.ndarray]] = [{} for _ in seeds]
        step = 0
        while running := [number for number, outcome in enumerate(outcomes) if not outcome.over]:
            if camera is not None and 0 in running:
                camera.shoot(step)
            wanted = cameras if cameras and (step == 0 or policy.needs_images) else {}
            for number in running:
                seen[number] |= observe(self.envs[number], observations[number], vectors, wanted)
            keys = [*vectors, *map(schema.camera_key, wanted)]
            inputs = {key: torch.from_numpy(np.stack([each[key] for each in seen])) for key in keys}
            inputs["is_init"] = torch.full((len(seeds), 1), step == 0)
            actions = policy(TensorDict(inputs, [len(seeds)], device=device))[schema.ACTION].cpu()
            actions = (actions.float() if actions.is_floating_point() else actions).numpy()
            for number in running:
                observations[number], reward, terminal, timeout, info = self.envs[number].step(actions[number])
                outcomes[number].add(float(reward), terminal or timeout, info.get("success", info.get("is_success")))
            step += 1
        return outcomes

    def _summarise(self, outcomes: list["_Outcome"]) -> dict[str, float]:
        returns = np.array([outcome.reward for outcome in outcomes])
        results = {
            "episodes": len(outcomes),
            "return_mean": float(returns.mean()),
            "return_std": float(returns.std()),
            "max_reward_mean": float(np.mean([outcome.best_reward for outcome in outcomes])),
            "length_mean": float(np.mean([outcome.length for outcome in outcomes])),
        }
        if self.reference_returns is not None:
            low, high = self.reference_returns
            results["normalized_score"] = 100 * (results["return_mean"] - low) / (high - low)
        if any(outcome.success is not None for outcome in outcomes):
            results["success_rate"] = float(np.mean([bool(outcome.success) for outcome in outcomes]))
        return results


class _Outcome:
    def __init__(self) -> None:
        self.reward = 0.0
        self.best_reward = -float("inf")
        self.length = 0
        self.over = False
        self.success: bool | None = None

    def add(self, reward: float, over: bool, success: bool | None) -> None:
        self.reward += reward
        self.best_reward = max(self.best_reward, reward)
        self.length += 1
        self.over = over
        if success is not None:
            self.success = bool(self.success or success)
