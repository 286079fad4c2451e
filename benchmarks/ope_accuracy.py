"""Compare `rlpipe ope` with true values: its ranking, its error, its intervals and its choice.

    python benchmarks/ope_accuracy.py FOLDER stock pricing sepsis       # the tasks of logged_tasks.py
    python benchmarks/ope_accuracy.py FOLDER halfcheetah --replica FILE  # a replica of its medium-v2 data

Policies and their true values are kept in FOLDER, and used again.
"""

import argparse
import json
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.stats
from logged_tasks import TASKS, Task

import rlpipe
from rlpipe.analysis.ope.evaluation import evaluate
from rlpipe.analysis.ope.summary import as_object

SMALL = ("algo.hidden=[64,64]", "compile=false", "eval.episodes=0")
# Good and bad policies. One that is `reversed` was trained for the lowest return.
DISCRETE = {
    "bc": "algo=bc train.steps=600",
    "iql": "algo=discrete_iql train.steps=3000",
    "iql-short": "algo=discrete_iql train.steps=500",
    "iql-reversed": "algo=discrete_iql train.steps=1000",
    "cql": "algo=discrete_cql algo.alpha=1 algo.lr=0.001 train.steps=1500",
    "cql-bold": "algo=discrete_cql algo.alpha=0.05 algo.lr=0.001 algo.tau=0.02 train.steps=2000",
    "cql-short": "algo=discrete_cql algo.alpha=0.05 train.steps=150",
    "cql-reversed": "algo=discrete_cql algo.alpha=0.3 algo.lr=0.001 algo.tau=0.02 train.steps=1000",
}
CONTINUOUS = {
    **{f"bc-{steps}": f"algo=bc algo.lr=0.001 train.steps={steps}" for steps in (100, 500, 4000)},
    **{f"iql-{steps}": f"algo=iql train.steps={steps}" for steps in (300, 3000)},
    **{f"td3_bc-{steps}": f"algo=td3_bc train.steps={steps}" for steps in (600, 3000)},
    "awac-1000": "algo=awac train.steps=1000",
}
Truths = dict[str, float]
"""True values, by run folder."""


def true_value(run: Path, overrides: Sequence[str], value_of: Callable[[Any], float]) -> float:
    """Train the run and measure its value, unless that has been done."""
    if not run.exists():
        rlpipe.fit(*overrides, *SMALL, f"out={run}")
    if not (file := run / "truth.json").exists():
        file.write_text(json.dumps(value_of(rlpipe.load_policy(run))))
    return json.loads(file.read_text())


def discrete_policies(task: Task, folder: Path, rows: int) -> Truths:
    data, truths = task.write(folder / "train.csv", rows), {}
    for name, words in DISCRETE.items():
        roles = task.overrides()
        if name.endswith("reversed"):
            swap = (".cost=", ".reward=") if "cost" in task.columns else (".reward=", ".cost=")
            roles = [word.replace(*swap) for word in roles]
        overrides = [f"data.path={data}", *roles, *words.split()]
        truths[str(folder / name)] = true_value(folder / name, overrides, lambda policy: task.value(policy.act))
    return truths


def continuous_policies(task: str, replica: Path, folder: Path) -> Truths:
    def value_of(policy: Any, episodes: int = 30) -> float:
        envs = [rlpipe.make_env(task) for _ in range(episodes)]
        seen, total = {env: env.reset(seed=seed)[0] for seed, env in enumerate(envs)}, 0.0
        for step in range(600):  # the discount leaves the later steps 0.2%
            for env, action in zip(list(seen), policy.act(np.array(list(seen.values()))), strict=True):
                seen[env], reward, terminal, _, _ = env.step(action)
                total += 0.99**step * reward
                if terminal:
                    del seen[env]
            if not seen:
                break
        return total / episodes

    shared = [f"task={task}", f"data.path={replica}"]
    return {
        str(folder / name): true_value(folder / name, [*shared, *words.split()], value_of)
        for name, words in CONTINUOUS.items()
    }


def judged(truths: Truths, **options: Any) -> dict[str, Any]:
    """Return the command's JSON, with each policy's true value."""
    started = time.process_time()
    result = as_object(evaluate(list(truths), **options))
    for each in result["policies"]:
        each["truth"] = truths[each["run"]]
    return result | {"seconds": time.process_time() - started}


def show(result: dict[str, Any]) -> None:
    for each in [{"run": "logged", "truth": np.nan} | result["logged"], *result["policies"]]:
        numbers = "true {truth:10.4f}, estimate {value:10.4f} [{low:.4f}, {high:.4f}]".format(**each)
        marks = [text[:24] for text in each["warnings"]] + ["credibly better"] * each.get("credibly_better", False)
        print(f"  {Path(each['run']).name:13} {numbers}", *marks, sep="; ")
    print(f"  rank correlation {rank_correlation(result):.2f}, {result['seconds']:.0f} s", flush=True)


def rank_correlation(result: dict[str, Any]) -> float:
    return scipy.stats.spearmanr([(each["truth"], each["value"]) for each in result["policies"]]).statistic


def summarise(results: Sequence[dict[str, Any]], logged: float) -> None:
    correlations = list(map(rank_correlation, results))
    print(f"  rank correlation: mean {np.mean(correlations):.2f}, lowest {min(correlations):.2f}")
    every = [each for result in results for each in result["policies"]]
    errors = [abs(each["value"] / each["truth"] - 1) for each in every if each["unsupported"] <= 0.1]
    within = f"{np.less_equal(errors, 0.1).sum()} of {len(errors)} within 10%"
    print(f"  error inside the support: mean {np.mean(errors):.1%}, largest {max(errors):.1%}, {within}")
    covers = np.array([each["low"] <= each["truth"] <= each["high"] for each in every]).reshape(len(results), -1)
    print(f"  intervals that cover the truth, of {len(results)} for each policy: {covers.sum(0).tolist()}")
    widths = [(each["high"] - each["low"]) / abs(2 * each["truth"]) for each in every]
    print(f"  median half-width {np.median(widths):.1%}; {np.mean([bool(e['warnings']) for e in every]):.0%} warn")
    own = sum(result["logged"]["low"] <= logged <= result["logged"]["high"] for result in results)
    print(f"  the logged behaviour's intervals that cover {logged:.4f}: {own}")
    worse = sum(any(e["credibly_better"] and e["truth"] < logged for e in result["policies"]) for result in results)
    print(f"  logs on which any worse policy is called credibly better: {worse}")
    print(
        f"  logs on which a policy is named best: {sum(result['best'] is not None for result in results)}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--replica", type=Path)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--logs", type=int, default=20, help="the number of fresh logs")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in given.tasks:
        (folder := given.folder / name).mkdir(parents=True, exist_ok=True)
        if name not in TASKS:
            print(f"{name}, on the replica that the policies were trained on:")
            show(judged(continuous_policies(f"{name}-medium-v2", given.replica, folder), discount=0.99))
            continue
        task = TASKS[name]()
        truths, results = discrete_policies(task, folder, given.rows), []
        print(f"{name}, on the held-out fifth of the training logs:")
        show(judged(truths, discount=task.discount))
        for seed in range(1, given.logs + 1):
            fresh = task.write(folder / "fresh.csv", given.rows, seed)
            results.append(judged(truths, data=str(fresh), discount=task.discount))
            (folder / "fresh.json").write_text(json.dumps(results))
        if results:
            print(f"{name}, on {len(results)} fresh logs:")
            summarise(results, task.value(episodes=100_000))


if __name__ == "__main__":
    main()
