"""Simulated tasks that write their logs as a table, and give any policy's true value.

`python benchmarks/logged_tasks.py stock stock.csv` writes one. `sepsis` needs `pip install --no-deps icu-sepsis`.
"""

import argparse
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.csv

Rows = dict[str, np.ndarray]
Act = Callable[[Rows], Any]
"""Maps the observed columns of many rows to one logged label for each, as `policy.act` does."""
Rng = np.random.Generator


class Task:
    """Runs many episodes side by side. A state is a dict of arrays, with one entry for each running episode."""

    columns: ClassVar[dict[str, Any]]
    """The roles, for `columns=`."""
    labels: np.ndarray
    """The actions, as the logs spell them."""
    steps: int
    """The most steps in an episode."""
    discount = 0.99

    def reset(self, count: int, rng: Rng) -> Rows:
        raise NotImplementedError

    def observe(self, state: Rows) -> Rows:
        return state

    def behaviour(self, state: Rows) -> np.ndarray:
        """Return the logging policy's probability of each action."""
        raise NotImplementedError

    def step(self, state: Rows, action: np.ndarray, rng: Rng) -> tuple[Rows, np.ndarray, np.ndarray]:
        """Return the next state, the reward, and whether the episode ends in a terminal."""
        raise NotImplementedError

    def logs(self, rows: int, seed: int = 0) -> pa.Table:
        """Return whole episodes of the logging policy, with at least this many rows."""
        count = 1 + int(1.3 * rows * 200 / len(self._play(None, 200, seed)["step"]))
        played = self._play(None, count, seed)
        last = np.searchsorted(np.bincount(played["episode"]).cumsum(), rows)
        order = np.lexsort((played["step"], played["episode"]))[: (played["episode"] <= last).sum()]
        played[self.columns["action"]] = self.labels[played.pop("action")]
        if "cost" in self.columns:
            played[self.columns["cost"]] = -played.pop("reward")
        if "terminal" not in self.columns:
            del played["terminal"]
        return pa.table({name: pa.array(values[order], from_pandas=True) for name, values in played.items()})

    def write(self, path: Path, rows: int, seed: int = 0) -> Path:
        pyarrow.csv.write_csv(self.logs(rows, seed), path)
        return path

    def overrides(self, *, without: tuple[str, ...] = ()) -> list[str]:
        """Return the roles as settings of `rlpipe train`."""
        roles = {role: names for role, names in self.columns.items() if role not in without}
        return [
            f"data.columns.{role}={names if isinstance(names, str) else '[' + ','.join(names) + ']'}"
            for role, names in roles.items()
        ]

    def value(self, act: Act | None = None, discount: float | None = None, episodes: int = 10_000) -> float:
        """Return the mean discounted return of a policy, or of the logging policy."""
        played = self._play(act, episodes, seed=10**6)
        return float((played["reward"] * (discount or self.discount) ** played["step"]).sum() / episodes)

    def _indices(self, labels: Any) -> np.ndarray:
        return (np.asarray(labels).reshape(-1, 1) == self.labels).argmax(1)

    def _play(self, act: Act | None, count: int, seed: int) -> Rows:
        rng, parts = np.random.default_rng(seed), []
        state, episode = self.reset(count, rng), np.arange(count)
        for step in range(self.steps):
            seen, chances = self.observe(state), self.behaviour(state)
            action = _draw(chances, rng)
            action = action if act is None else self._indices(act(seen))
            state, reward, terminal = self.step(state, action, rng)
            outcome = {"probability": chances[np.arange(len(action)), action], "reward": reward, "terminal": terminal}
            parts.append({"episode": episode, "step": np.full(len(episode), step), **seen, "action": action, **outcome})
            state, episode = {name: values[~terminal] for name, values in state.items()}, episode[~terminal]
            if not len(episode):
                break
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


class Stock(Task):
    """A shop orders a perishable good each day for four weeks. The logs have text, gaps, costs in cents and no flags.

    An order arrives the next morning. The logging policy keeps too little stock, and ignores the forecast.
    """

    columns: ClassVar = {
        "observation": ["size", "weekday", "stock", "forecast"],
        "action": "order",
        "categorical": ["order"],
        "cost": "cost",
        "episode": "episode",
        "order": "step",
        "probability": "probability",
    }
    labels = np.array([0, 5, 10, 15, 20, 30])
    steps = 28
    DAYS = np.array(["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"])
    DEMAND = np.array([6.0, 6, 7, 8, 11, 14, 4])

    def reset(self, count: int, rng: Rng) -> Rows:
        return self._morning(rng.random(count) < 0.4, rng.integers(7, size=count), rng.integers(20, size=count), rng)

    def observe(self, state: Rows) -> Rows:
        size = np.where(state["large"], "large", "small")
        return {
            "size": size,
            "weekday": self.DAYS[state["day"]],
            "stock": state["stock"],
            "forecast": state["forecast"],
        }

    def behaviour(self, state: Rows) -> np.ndarray:
        usual = np.abs(self.labels - (14 - state["stock"])[:, None]).argmin(1)
        return 0.6 * np.eye(len(self.labels))[usual] + 0.4 / len(self.labels)

    def step(self, state: Rows, action: np.ndarray, rng: Rng) -> tuple[Rows, np.ndarray, np.ndarray]:
        order, left = self.labels[action], state["stock"] - rng.poisson(state["demand"])
        kept = rng.binomial(left.clip(min=0), 0.85)
        cost = 150 * (order > 0) + 40 * order + 15 * left.clip(min=0) + 300 * (-left).clip(min=0)
        tomorrow = self._morning(state["large"], (state["day"] + 1) % 7, (kept + order).clip(max=60), rng)
        return tomorrow, -cost.astype(float), np.zeros(len(action), bool)

    def _morning(self, large: np.ndarray, day: np.ndarray, stock: np.ndarray, rng: Rng) -> Rows:
        demand = self.DEMAND[day] * np.where(large, 1.6, 1) * rng.lognormal(0, 0.3, len(day))
        forecast = np.where(rng.random(len(day)) < 0.15, np.nan, demand.round(1))
        return {"large": large, "day": day, "stock": stock, "demand": demand, "forecast": forecast}


class Pricing(Task):
    """Seats are sold over at most 15 days. The price may move one level a day, which the logs give as action masks.

    An episode ends in a terminal when the seats or the days run out. The logging policy tends to sell too cheaply.
    """

    labels = np.array([60, 80, 100, 130, 170])
    columns: ClassVar = {
        "observation": ["route", "days_left", "seats", "last_price"],
        "action": "price",
        "categorical": ["price"],
        "reward": "reward",
        "episode": "episode",
        "order": "step",
        "terminal": "terminal",
        "probability": "probability",
        "action_mask": [f"allow_{label}" for label in labels],
    }
    steps = 15

    def reset(self, count: int, rng: Rng) -> Rows:
        state = {"business": rng.random(count) < 0.5, "days_left": np.full(count, self.steps)}
        return state | {"seats": rng.integers(10, 41, count), "level": rng.integers(1, 4, count)}

    def observe(self, state: Rows) -> Rows:
        seen = {"route": np.where(state["business"], "business", "leisure"), "last_price": self.labels[state["level"]]}
        masks = dict(zip(self.columns["action_mask"], self._allowed(state).T, strict=True))
        return seen | {"days_left": state["days_left"], "seats": state["seats"]} | masks

    def behaviour(self, state: Rows) -> np.ndarray:
        liking = self._allowed(state) * np.array([3, 3, 2, 1.5, 1])
        return liking / liking.sum(1, keepdims=True)

    def step(self, state: Rows, action: np.ndarray, rng: Rng) -> tuple[Rows, np.ndarray, np.ndarray]:
        if not self._allowed(state)[np.arange(len(action)), action].all():
            raise ValueError("the policy chose a price that was not allowed")
        budget = np.where(state["business"], 150 - 4 * state["days_left"], 75)
        buyers = rng.poisson(5 / (1 + np.exp((self.labels[action] - budget) / 25)))
        sold = np.minimum(buyers, state["seats"])
        state = state | {"seats": state["seats"] - sold, "days_left": state["days_left"] - 1, "level": action}
        return state, (sold * self.labels[action]).astype(float), (state["seats"] == 0) | (state["days_left"] == 0)

    def _allowed(self, state: Rows) -> np.ndarray:
        return np.abs(np.arange(len(self.labels)) - state["level"][:, None]) <= 1


class Sepsis(Task):
    """ICU-Sepsis (Choudhary, Gupta and Thomas, 2024), logged under its clinicians' policy. Values are solved exactly.

    The return is 1 if the patient survives. The clinicians score 0.7818, and the best policy 0.8751.
    """

    columns: ClassVar = {
        "observation": [f"x{number}" for number in range(47)],
        "action": "treatment",
        "categorical": ["treatment"],
        "reward": "reward",
        "episode": "episode",
        "order": "step",
        "terminal": "terminal",
        "probability": "probability",
    }
    labels = np.arange(25)
    steps = 500
    discount = 1.0
    LIVING, SURVIVAL = 713, 714

    def __init__(self) -> None:
        if (package := importlib.util.find_spec("icu_sepsis")) is None:
            raise SystemExit("ICU-Sepsis is needed: pip install --no-deps icu-sepsis")
        with np.load(Path(str(package.origin)).parent / "envs/assets/dynamics.npz") as file:
            self.moves, self.starts = file["tx_mat"], file["d_0"]
            self.clinicians, self.features = file["expert_policy"], file["state_cluster_centers"].round(4)

    def reset(self, count: int, rng: Rng) -> Rows:
        return {"state": rng.choice(len(self.starts), count, p=self.starts)}

    def observe(self, state: Rows) -> Rows:
        return dict(zip(self.columns["observation"], self.features[state["state"]].T, strict=True))

    def behaviour(self, state: Rows) -> np.ndarray:
        return self.clinicians[state["state"]]

    def step(self, state: Rows, action: np.ndarray, rng: Rng) -> tuple[Rows, np.ndarray, np.ndarray]:
        after = _draw(self.moves[state["state"], action], rng)
        return {"state": after}, (after == self.SURVIVAL).astype(float), after >= self.LIVING

    def value(self, act: Act | None = None, discount: float | None = None, episodes: int = 0) -> float:
        living = np.arange(self.LIVING)
        if act is None:
            moves = np.einsum("sa,san->sn", self.clinicians[living], self.moves[: self.LIVING])
        else:
            moves = self.moves[living, self._indices(act(self.observe({"state": living})))]
        system = np.eye(self.LIVING) - (discount or self.discount) * moves[:, living]
        return float(self.starts[living] @ np.linalg.solve(system, moves[:, self.SURVIVAL]))


def _draw(chances: np.ndarray, rng: Rng) -> np.ndarray:
    totals = chances.cumsum(1)
    return (totals > rng.random((len(chances), 1)) * totals[:, -1:]).argmax(1)


TASKS: dict[str, Callable[[], Task]] = {"stock": Stock, "pricing": Pricing, "sepsis": Sepsis}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    task = TASKS[given.task]()
    task.write(given.file, given.rows, given.seed)
    print(f"Wrote {given.file}. The logging policy's value is {task.value():.4g}, at a discount of {task.discount}.")


if __name__ == "__main__":
    main()
