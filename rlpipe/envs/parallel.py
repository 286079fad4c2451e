"""Make multi-agent environments, which have PettingZoo's parallel API."""

import importlib
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from rlpipe.envs.guard import ParallelGuard, explaining
from rlpipe.envs.make import EnvSpec, make_env
from rlpipe.envs.video import make_video_env, require_frames
from rlpipe.errors import RlpipeError, import_extra


class MultiAgentSpec(EnvSpec):
    KWARGS_SETTING = "eval.env_kwargs"


def make_parallel_env(spec: MultiAgentSpec, *, max_steps: int | None, render: bool) -> Any:
    """Make a PettingZoo environment by its id, or call the function that `MODULE:FUNCTION` names."""
    module, _, function = (name := spec.id).partition(":")
    options = {**spec.kwargs, **({"render_mode": "rgb_array"} if render else {})}
    if name in gymnasium.registry:
        raise RlpipeError(f"{name} has one agent. For copies of a Gymnasium environment, add eval.agents=N")
    with explaining(f"cannot make {spec.description}"):
        if function or "." in name:
            env = getattr(importlib.import_module(module), function or "parallel_env")(**options)
        else:
            env = import_extra("pettingzoo", "pettingzoo").make("parallel", name, **options)
    if hasattr(env, "agent_iter") or not hasattr(env, "possible_agents"):
        raise RlpipeError(f"{name} must make a PettingZoo parallel environment, but made a {type(env).__name__}")
    env = ParallelGuard(env, spec.description, None if max_steps else "It may never end. Set eval.max_steps")
    if render:
        require_frames(env, name)
    return env


class Copies:
    """Gives each agent its own copy of a Gymnasium environment. The episode lasts until all have finished."""

    def __init__(self, spec: EnvSpec, agents: int, *, max_steps: int | None = None, render: bool = False) -> None:
        self.shown = 3 * render  # a video shows the first three agents
        makers = [make_video_env if n < self.shown else make_env for n in range(agents)]
        self.envs = {f"agent_{n}": make(spec, max_steps=max_steps) for n, make in enumerate(makers)}
        self.possible_agents = list(self.envs)
        self.agents: list[str] = []
        self.metadata, self.unwrapped = self.envs["agent_0"].metadata, self.envs["agent_0"].unwrapped

    def observation_space(self, agent: str) -> gymnasium.Space:
        return self.envs[agent].observation_space

    def action_space(self, agent: str) -> gymnasium.Space:
        return self.envs[agent].action_space

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], ...]:
        self.agents = list(self.envs)
        count = len(self.envs)
        # Without a seed, each copy goes on with its own stream.
        seeds = [None] * count if seed is None else np.random.SeedSequence(seed).generate_state(count).tolist()
        return _by_field({agent: self.envs[agent].reset(seed=own) for agent, own in zip(self.envs, seeds, strict=True)})

    def step(self, actions: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        results = {agent: self.envs[agent].step(actions[agent]) for agent in self.agents}
        self.agents = [agent for agent, (_, _, terminal, timeout, _) in results.items() if not (terminal or timeout)]
        return _by_field(results)

    def render(self) -> np.ndarray:
        return np.hstack([np.asarray(env.render()) for env in list(self.envs.values())[: self.shown]])

    def close(self) -> None:
        for env in self.envs.values():
            env.close()


def _by_field(results: Mapping[str, tuple[Any, ...]]) -> tuple[dict[str, Any], ...]:
    return tuple(dict(zip(results, values, strict=True)) for values in zip(*results.values(), strict=True))
