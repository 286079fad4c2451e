"""Train with no setting but the columns on simulated logs, and give each policy's true value beside the logs' own.

`python benchmarks/table_defaults.py stock offers --rows 20000 --seeds 0 1`. More words are settings of `rlpipe train`.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any, ClassVar

import logged_tasks
import numpy as np
from logged_tasks import Act, Rng, Rows, Task

import rlpipe


class Offers(Task):
    """One decision for each customer: which of ten offers to show. The reward is a click, or none.

    The logging policy shows the same offer to each segment four times in five, whatever else is known.
    """

    columns: ClassVar = {"observation": ["segment", *(f"x{number}" for number in range(6))], "action": "offer"}
    columns |= {"reward": "reward"}
    labels = np.array([f"offer {letter}" for letter in "ABCDEFGHIJ"])
    steps = 1
    TASTES = np.random.default_rng(0).normal(0, 0.5, (3 + 6, 10)) * np.array([1] * 6 + [0] * 3)[:, None]

    def reset(self, count: int, rng: Rng) -> Rows:
        return {"segment": rng.integers(3, size=count), "x": rng.normal(size=(count, 6)).round(3)}

    def observe(self, state: Rows) -> Rows:
        segment = np.array(["new", "regular", "lapsed"])[state["segment"]]
        return {"segment": segment} | {f"x{number}": values for number, values in enumerate(state["x"].T)}

    def behaviour(self, state: Rows) -> np.ndarray:
        return 0.8 * np.eye(10)[self.TASTES[state["segment"]].argmax(1)] + 0.02

    def step(self, state: Rows, action: np.ndarray, rng: Rng) -> tuple[Rows, np.ndarray, np.ndarray]:
        appeal = np.c_[np.eye(3)[state["segment"]], state["x"]] @ self.TASTES - 2.5
        clicks = rng.random(len(action)) < 1 / (1 + np.exp(-appeal[np.arange(len(action)), action]))
        return state, clicks.astype(float), np.ones(len(action), bool)


class Couriers(Task):
    """One decision for each parcel: which of four couriers. Costs depend far more on the parcel than on the choice."""

    columns: ClassVar = {"observation": ["distance", "weight"], "action": "courier", "cost": "cost"}
    labels = np.array(["bike", "post", "van", "truck"])
    steps = 1

    def reset(self, count: int, rng: Rng) -> Rows:
        return {"distance": rng.uniform(1, 100, count).round(1), "weight": rng.lognormal(1, 0.8, count).round(2)}

    def behaviour(self, state: Rows) -> np.ndarray:
        return 0.7 * np.eye(4)[np.where(state["weight"] < 3, 1, 2)] + 0.075

    def step(self, state: Rows, action: np.ndarray, rng: Rng) -> tuple[Rows, np.ndarray, np.ndarray]:
        base, by_km, by_kg = np.array([[0, 200, 350, 600], [14, 8, 6, 2], [30, 40, 10, 0]])[:, action]
        cost = 1000 + 400 * state["weight"] + base + by_km * state["distance"] + by_kg * state["weight"]
        return state, -(cost + rng.normal(0, 150, len(cost))).round(), np.ones(len(action), bool)


class Machines(Task):
    """A machine wears for 100 days, and is run, serviced or replaced. The logging policy seldom services it."""

    columns: ClassVar = {"observation": ["wear", "load"], "action": "work", "reward": "reward"}
    columns |= {"episode": "episode", "order": "step", "terminal": "terminal"}
    labels = np.array(["run", "service", "replace"])
    steps = 100

    def reset(self, count: int, rng: Rng) -> Rows:
        return {"wear": rng.uniform(0, 0.3, count).round(3), "load": rng.uniform(0.5, 1.5, count).round(2)}

    def behaviour(self, state: Rows) -> np.ndarray:
        return 0.85 * np.eye(3)[np.where(state["wear"] > 0.9, 2, 0)] + np.array([0.05, 0.06, 0.04])

    def step(self, state: Rows, action: np.ndarray, rng: Rng) -> tuple[Rows, np.ndarray, np.ndarray]:
        wear = state["wear"] * np.array([1, 0.4, 0])[action] + state["load"] * rng.exponential(0.06, len(action))
        broken = rng.random(len(action)) < 0.05 * wear**3
        profit = 100 * (1 - 0.5 * wear.clip(max=1)) - np.array([0, 60, 250])[action]
        return state | {"wear": wear.round(3)}, profit.round(2), broken


class Continuous(Task):
    """The action is a number. The logging policy adds normal noise to `usual`."""

    noise: float
    bounds: tuple[float, float]

    def usual(self, state: Rows) -> np.ndarray:
        raise NotImplementedError

    def logs(self, rows: int, seed: int = 0) -> Any:
        played = self._play(None, -(-rows // self.steps), seed)
        played[self.columns["action"]] = played.pop("action")
        return logged_tasks.pa.table(played)

    def _play(self, act: Act | None, count: int, seed: int) -> Rows:
        rng, parts = np.random.default_rng(seed), []
        state = self.reset(count, rng)
        for step in range(self.steps):
            action = (self.usual(state) + rng.normal(0, self.noise, count)).clip(*self.bounds).round(2)
            action = action if act is None else act(state)
            parts.append({"episode": np.arange(count), "step": np.full(count, step), **state, "action": action})
            state, parts[-1]["reward"], _ = self.step(state, action, rng)
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


class Doses(Continuous):
    """One dose for each patient. The logging policy goes by weight alone, and ignores age."""

    columns: ClassVar = {"observation": ["weight", "age"], "action": "dose", "reward": "reward"}
    steps, noise, bounds = 1, 12, (0, 100)

    def reset(self, count: int, rng: Rng) -> Rows:
        return {"weight": rng.normal(75, 12, count).round(), "age": rng.integers(20, 90, count)}

    def usual(self, state: Rows) -> np.ndarray:
        return 0.5 * state["weight"]

    def step(self, state: Rows, action: np.ndarray, rng: Rng) -> tuple[Rows, np.ndarray, np.ndarray]:
        best = 0.6 * state["weight"] - 0.5 * (state["age"] - 50)
        return state, (100 * np.exp(-(((action - best) / 20) ** 2)) + rng.normal(0, 20, len(best))).round(1), best > 0


class Heating(Continuous):
    """A room is heated for 48 hours, at a price for power and for discomfort. The logging policy heats too little."""

    columns: ClassVar = {"observation": ["inside", "outside"], "action": "power", "reward": "reward"}
    columns |= {"episode": "episode", "order": "step"}
    steps, noise, bounds = 48, 1.5, (0, 10)

    def reset(self, count: int, rng: Rng) -> Rows:
        return {"inside": rng.uniform(15, 23, count).round(2), "outside": rng.uniform(-5, 12, count).round(2)}

    def usual(self, state: Rows) -> np.ndarray:
        return 2.5 + 0.3 * (19 - state["inside"])

    def step(self, state: Rows, action: np.ndarray, rng: Rng) -> tuple[Rows, np.ndarray, np.ndarray]:
        inside = state["inside"] + 0.1 * (state["outside"] - state["inside"]) + 0.4 * action
        outside = state["outside"] + rng.normal(0, 0.3, len(action))
        cost = 20 * action + 10 * (inside - 21) ** 2
        return {"inside": inside.round(2), "outside": outside.round(2)}, -cost.round(), cost < 0


TASKS = logged_tasks.TASKS | {each.__name__.lower(): each for each in (Offers, Couriers, Machines, Doses, Heating)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help=f"any of {', '.join(TASKS)}, and settings")
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    given = parser.parse_args()
    settings = [word for word in given.words if "=" in word]
    for name in [word for word in given.words if "=" not in word] or TASKS:
        task, values, start = TASKS[name](), [], time.process_time()
        episodes = max(2000, 50_000 // task.steps)  # the same for the logs, so that both meet the same cases
        for seed in given.seeds:
            with tempfile.TemporaryDirectory() as folder:
                logs, out = task.write(Path(folder, "logs.csv"), given.rows, seed), Path(folder, "run")
                summary = rlpipe.fit(f"data.path={logs}", *task.overrides(), f"seed={seed}", f"out={out}", *settings)
                values.append(task.value(rlpipe.load_policy(out).act, episodes=episodes))
        seconds = (time.process_time() - start) / len(values)
        trained = ", ".join(f"{value:.5g}" for value in values)
        logged = task.value(episodes=episodes)
        print(f"{name}: logs {logged:.5g}, {summary['algo']} {trained} ({seconds:.0f} CPU seconds each)", flush=True)


if __name__ == "__main__":
    main()
