"""Evaluate among several agents, each played by the policy that a mapping gives it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict.nn import TensorDictModuleBase

from rlpipe.envs.make import EnvSpec
from rlpipe.envs.parallel import Copies, make_parallel_env
from rlpipe.envs.policy_runner import PolicyRunner, View, require_policy_fit
from rlpipe.envs.rollout_runner import Outcome, RolloutRunner
from rlpipe.envs.spaces import with_plain_spaces
from rlpipe.errors import RlpipeError, unknown_name

MAIN, RANDOM = "main", "random"
_FIRST, _OTHERS = "first", "others"


@dataclass(frozen=True)
class AgentMapping:
    id: str
    kwargs: Mapping[str, Any]
    copies: int | None
    """The number of agents, if `id` is a Gymnasium environment's."""
    mapping: Mapping[str, str]
    """Policies' names by an agent's name, its kind (the name less its number), `first` or `others`."""
    rivals: Mapping[str, TensorDictModuleBase]

    def assign(self, agents: Sequence[Any]) -> dict[Any, str]:
        keys = {agent: [str(agent), re.sub(r"_?\d+$", "", str(agent)), _OTHERS] for agent in agents}
        keys[agents[0]].insert(2, _FIRST)
        mapping = {_FIRST: MAIN, _OTHERS: RANDOM, **self.mapping}
        known, names = {key for own in keys.values() for key in own}, [MAIN, RANDOM, *self.rivals]
        for key, name in mapping.items():
            if key not in known:
                raise RlpipeError(f"eval.mapping: {unknown_name('agent', key, known)}")
            if name not in names:
                raise RlpipeError(
                    f"eval.mapping.{key}: {unknown_name('policy', name, names)}. Add +eval.policies.{name}=FOLDER"
                )
        assigned = {agent: next(mapping[key] for key in keys[agent] if key in mapping) for agent in agents}
        if idle := [name for name in (MAIN, *self.rivals) if name not in assigned.values()]:
            raise RlpipeError(
                f"eval.mapping gives the policy {idle[0]} none of the agents {', '.join(map(str, agents))}"
            )
        return assigned


class _Seat(gymnasium.Env):
    """One agent's spaces, for the wrappers and checks that take an environment."""

    def __init__(self, env: Any, agent: Any) -> None:
        self.agent = agent
        self.observation_space, self.action_space = env.observation_space(agent), env.action_space(agent)

    def __str__(self) -> str:
        return f"of {self.agent}"


def _translated(env: gymnasium.Env, method: str, value: Any) -> Any:
    """Pass a value through the wrapper, if any, that changes an `observation` or an `action`."""
    return env.get_wrapper_attr(method)(value) if env.has_wrapper_attr(method) else value


class MultiAgentRunner(RolloutRunner):
    def __init__(self, lineup: AgentMapping, *, max_steps: int | None, **options: Any) -> None:
        super().__init__(lineup, max_steps=max_steps, **options)
        self.rivals = lineup.rivals
        self.max_steps = max_steps or float("inf")
        self.assigned = lineup.assign(self.envs[0].possible_agents)
        self.seats = [{agent: with_plain_spaces(_Seat(env, agent)) for agent in self.assigned} for env in self.envs]

    def require_fit(self, policy: TensorDictModuleBase) -> None:
        for agent, name in self.assigned.items():
            if name != RANDOM:
                require_policy_fit(self.seats[0][agent], self.rivals.get(name, policy), f"the policy {name}")

    def play(
        self, policy: TensorDictModuleBase, device: torch.device, seeds: Sequence[int], video: Path | None
    ) -> list[Outcome]:
        latest = [env.reset(seed=seed) for env, seed in zip(self.envs, seeds, strict=False)]
        for seats, seed in zip(self.seats, seeds, strict=False):
            for number, seat in enumerate(seats.values()):
                seat.action_space.seed(int(np.random.SeedSequence(seed, spawn_key=(number,)).generate_state(1)[0]))
        outcomes = [Outcome() for _ in seeds]
        own: dict[tuple[int, Any], Outcome] = {}
        unpaid: dict[tuple[int, Any], float] = {}
        places: dict[str, dict[tuple[int, Any], int]] = {name: {} for name in self.assigned.values()}
        for number in range(len(seeds)):
            for agent, name in self.assigned.items():
                places[name][number, agent] = len(places[name])
        players = {
            name: PolicyRunner(
                self.rivals[name].to(device) if name in self.rivals else policy, device, self.name, len(places[name])
            )
            for name in places.keys() - {RANDOM}
        }

        def view(number: int, agent: Any) -> View:
            seat, (observations, infos) = self.seats[number][agent], latest[number]
            observation = _translated(seat, "observation", observations[agent])
            return View(seat, observation, infos.get(agent, {}), unpaid.pop((number, agent), 0.0))

        def step(running: Sequence[int]) -> None:
            live = {(number, agent) for number in running for agent in self.envs[number].agents}
            chosen: dict[tuple[int, Any], Any] = {}
            for name in sorted(players):
                if views := {place: view(*key) for key, place in places[name].items() if key in live}:
                    actions = players[name].act(views)
                    chosen |= {key: actions[place] for key, place in places[name].items()}
            for number in running:
                env = self.envs[number]
                moves = {agent: self._action(number, agent, chosen.get((number, agent))) for agent in env.agents}
                observations, rewards, _, _, infos = env.step(moves)
                latest[number] = observations, infos
                for agent, reward in rewards.items():
                    if (number, agent) not in own:
                        own[number, agent] = Outcome()
                        outcomes[number].agents.setdefault(self.assigned[agent], []).append(own[number, agent])
                    unpaid[number, agent] = unpaid.get((number, agent), 0.0) + float(reward)
                    own[number, agent].add(float(reward), False, infos.get(agent, {}))
                outcomes[number].add(0.0, not env.agents or outcomes[number].length + 1 >= self.max_steps, {})

        return self._play_out(step, outcomes, video)

    def _action(self, number: int, agent: Any, chosen: Any) -> Any:
        seat = self.seats[number][agent]
        return _translated(
            seat, "action", seat.action_space.sample() if chosen is None else self._or_random(chosen, seat)
        )

    def _make(self, spec: AgentMapping, max_steps: int | None, *, filmed: bool) -> Any:
        if spec.copies is None:
            return make_parallel_env(spec.id, spec.kwargs, filmed=filmed)
        return Copies(EnvSpec(spec.id, spec.kwargs), spec.copies, max_steps=max_steps, filmed=filmed)
