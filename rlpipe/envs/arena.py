"""Copies of one environment, in which a policy plays seeded episodes side by side."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase

from rlpipe import schema
from rlpipe.envs.make import EnvSpec, make_env
from rlpipe.envs.observing import observe
from rlpipe.envs.video import film, make_filmed_env
from rlpipe.errors import RlpipeError
from rlpipe.schema import Key

log = logging.getLogger(__name__)


class Outcome:
    def __init__(self) -> None:
        self.reward = 0.0
        self.best_reward = -float("inf")
        self.length = 0
        self.over = False
        self.events: dict[str, bool] = {}
        """Whether the episode had a `success` or a `crash`, where the environment tells."""

    def add(self, reward: float, over: bool, info: Mapping[str, Any]) -> None:
        self.reward += reward
        self.best_reward = max(self.best_reward, reward)
        self.length += 1
        self.over = over
        for event, now in {
            "success": info.get("success", info.get("is_success")),
            "crash": info.get("crashed"),
        }.items():
            if now is not None:
                self.events[event] = bool(self.events.get(event) or now)


class Arena:
    """`epsilon` is the share of actions that are replaced by random ones."""

    def __init__(self, spec: EnvSpec, *, copies: int, max_steps: int | None, epsilon: float, video: bool) -> None:
        self.name = spec.id
        self.epsilon = epsilon
        self.envs: list[gymnasium.Env] = []
        if video:
            try:
                self.envs.append(make_filmed_env(spec, max_steps))
            except RlpipeError as error:
                log.warning("No videos: %s", error)
        self.can_film = bool(self.envs)
        self.envs += [make_env(spec, max_steps=max_steps) for _ in range(copies - len(self.envs))]

    def play(
        self, policy: TensorDictModuleBase, device: torch.device, seeds: Sequence[int], video: Path | None
    ) -> list[Outcome]:
        """Play one episode per seed, and film the first. Finished ones keep their place in the policy's input."""
        observations = [env.reset(seed=seed)[0] for env, seed in zip(self.envs, seeds, strict=False)]
        for env, seed in zip(self.envs, seeds, strict=False):
            env.action_space.seed(seed)
        outcomes = [Outcome() for _ in seeds]
        vectors = getattr(policy, "vectors", None)
        if vectors is None:  # a module of the user's
            vectors = [key for key in policy.in_keys if schema.within(key, schema.OBSERVATION)]
        cameras = getattr(policy, "recorded_sizes", {})
        head = policy.routing(self.name, len(seeds)) if hasattr(policy, "routing") else {}
        seen: list[dict[Key, np.ndarray]] = [{} for _ in seeds]
        step = 0
        with film(self.envs[0], video) if video and self.can_film else nullcontext() as camera:
            while running := [number for number, outcome in enumerate(outcomes) if not outcome.over]:
                if camera is not None and 0 in running:
                    camera.shoot(step)
                wanted = cameras if cameras and (step == 0 or policy.needs_images) else {}
                for number in running:
                    seen[number] |= observe(self.envs[number], observations[number], vectors, wanted)
                keys = [*vectors, *map(schema.camera_key, wanted)]
                inputs = {key: torch.from_numpy(np.stack([each[key] for each in seen])) for key in keys}
                inputs |= {schema.IS_INIT: torch.full((len(seeds), 1), step == 0), **head}
                actions = policy(TensorDict(inputs, [len(seeds)], device=device))[schema.ACTION].cpu()
                actions = (actions.float() if actions.is_floating_point() else actions).numpy()
                for number in running:
                    observations[number], reward, terminal, timeout, info = self._step(number, actions[number])
                    outcomes[number].add(float(reward), terminal or timeout, info)
                step += 1
                if camera is not None and 0 in running and outcomes[0].over:
                    camera.shoot(step)  # how it ended
        return outcomes

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _step(self, number: int, action: np.ndarray) -> Any:
        space = self.envs[number].action_space
        return self.envs[number].step(space.sample() if space.np_random.random() < self.epsilon else action)
