"""Evaluate in a multi-agent environment, where a mapping gives each agent its policy."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict.nn import TensorDictModuleBase

from rlpipe.envs.guard import explaining
from rlpipe.envs.parallel import Copies, MultiAgentSpec, make_parallel_env
from rlpipe.envs.policy_runner import PolicyRunner, TimeStep, require_policy_fit
from rlpipe.envs.rollout_runner import EpisodeStats, RolloutRunner
from rlpipe.envs.spaces import with_plain_spaces
from rlpipe.errors import RlpipeError, unknown_name

MAIN, RANDOM = "main", "random"
_FIRST, _OTHERS = "first", "others"


@dataclass(frozen=True)
class AgentMapping:
    id: str
    kwargs: Mapping[str, Any]
    num_agents: int | None
    """The number of agents, if `id` is a Gymnasium environment's."""
    mapping: Mapping[str, str]
    """Policies' names by an agent's name, its kind (the name without its number), `first` or `others`."""
    policies: Mapping[str, TensorDictModuleBase]
    """The policies other than `main` and `random`, by name."""

    def assign(self, agents: Sequence[Any]) -> dict[Any, str]:
        keys = {agent: [str(agent), re.sub(r"_?\d+$", "", str(agent)), _OTHERS] for agent in agents}
        keys[agents[0]].insert(2, _FIRST)
        mapping = {_FIRST: MAIN, _OTHERS: RANDOM, **self.mapping}
        known, names = {key for own in keys.values() for key in own}, [MAIN, RANDOM, *self.policies]
        for key, name in mapping.items():
            if key not in known:
                raise RlpipeError(f"eval.mapping: {unknown_name('agent', key, known)}")
            if name not in names:
                raise RlpipeError(
                    f"eval.mapping.{key}: {unknown_name('policy', name, names)}. Add +eval.policies.{name}=FOLDER"
                )
        assigned = {agent: next(mapping[key] for key in keys[agent] if key in mapping) for agent in agents}
        if idle := [name for name in (MAIN, *self.policies) if name not in assigned.values()]:
            raise RlpipeError(
                f"eval.mapping gives the policy {idle[0]} none of the agents {', '.join(map(str, agents))}"
            )
        return assigned


class _AgentEnv(gymnasium.Env):
    """Presents one agent's spaces as an environment, for the wrappers and checks that need one."""

    def __init__(self, env: Any, name: str, agent: Any) -> None:
        self.env_name = f"{name} (for {agent})"
        with explaining(f"{self.env_name} has no spaces"):
            self.observation_space, self.action_space = env.observation_space(agent), env.action_space(agent)


def _translated(env: gymnasium.Env, method: str, value: Any) -> Any:
    """Pass a value through the wrapper, if any, that changes an `observation` or an `action`."""
    return env.get_wrapper_attr(method)(value) if env.has_wrapper_attr(method) else value


class MultiAgentRunner(RolloutRunner):
    def __init__(self, spec: AgentMapping, *, max_steps: int | None, **options: Any) -> None:
        super().__init__(spec, max_steps=max_steps, **options)
        self.policies = spec.policies
        self.max_steps = max_steps or float("inf")
        self.assigned = spec.assign(self.envs[0].possible_agents)
        self.agent_envs = [
            {agent: with_plain_spaces(_AgentEnv(env, spec.id, agent)) for agent in self.assigned} for env in self.envs
        ]

    def require_fit(self, policy: TensorDictModuleBase) -> None:
        for agent, name in self.assigned.items():
            if name != RANDOM:
                require_policy_fit(self.agent_envs[0][agent], self.policies.get(name, policy), f"the policy {name}")

    def run(
        self, policy: TensorDictModuleBase, device: torch.device, seeds: Sequence[int], video: Path | None
    ) -> list[EpisodeStats]:
        latest = [env.reset(seed=seed) for env, seed in zip(self.envs, seeds, strict=False)]
        for agent_envs, seed in zip(self.agent_envs, seeds, strict=False):
            for number, agent_env in enumerate(agent_envs.values()):
                agent_env.action_space.seed(int(np.random.SeedSequence(seed, spawn_key=(number,)).generate_state(1)[0]))
        episodes = [EpisodeStats() for _ in seeds]
        per_agent: dict[tuple[int, Any], EpisodeStats] = {}
        pending_rewards: dict[tuple[int, Any], float] = {}
        rows: dict[str, dict[tuple[int, Any], int]] = {name: {} for name in self.assigned.values()}
        for number in range(len(seeds)):
            for agent, name in self.assigned.items():
                rows[name][number, agent] = len(rows[name])
        runners = {
            name: PolicyRunner(
                self.policies[name].to(device) if name in self.policies else policy, device, self.name, len(rows[name])
            )
            for name in rows.keys() - {RANDOM}
        }

        def time_step(number: int, agent: Any) -> TimeStep:
            agent_env, (observations, infos) = self.agent_envs[number][agent], latest[number]
            observation = _translated(agent_env, "observation", observations[agent])
            return TimeStep(agent_env, observation, infos.get(agent, {}), pending_rewards.pop((number, agent), 0.0))

        def step(running: Sequence[int]) -> None:
            live = {(number, agent) for number in running for agent in self.envs[number].agents}
            chosen: dict[tuple[int, Any], Any] = {}
            for name in sorted(runners):
                if steps := {row: time_step(*key) for key, row in rows[name].items() if key in live}:
                    actions = runners[name].act(steps)
                    chosen |= {key: actions[row] for key, row in rows[name].items()}
            for number in running:
                env = self.envs[number]
                joint_action = {agent: self._action(number, agent, chosen.get((number, agent))) for agent in env.agents}
                observations, rewards, _, _, infos = env.step(joint_action)
                latest[number] = observations, infos
                for agent, reward in rewards.items():
                    if (number, agent) not in per_agent:
                        per_agent[number, agent] = EpisodeStats()
                        episodes[number].agents.setdefault(self.assigned[agent], []).append(per_agent[number, agent])
                    pending_rewards[number, agent] = pending_rewards.get((number, agent), 0.0) + float(reward)
                    per_agent[number, agent].add(float(reward), False, infos.get(agent, {}))
                episodes[number].add(0.0, not env.agents or episodes[number].length + 1 >= self.max_steps, {})

        return self._run_to_end(step, episodes, video)

    def _action(self, number: int, agent: Any, chosen: Any) -> Any:
        agent_env = self.agent_envs[number][agent]
        action = agent_env.action_space.sample() if chosen is None else self._or_random(chosen, agent_env)
        return _translated(agent_env, "action", action)

    def _make(self, spec: AgentMapping, max_steps: int | None, *, render: bool) -> Any:
        env = MultiAgentSpec(spec.id, spec.kwargs)
        if spec.num_agents is None:
            return make_parallel_env(env, max_steps=max_steps, render=render)
        return Copies(env, spec.num_agents, max_steps=max_steps, render=render)
