"""Compare `rlpipe ope` with true values: its ranking, its error, its intervals and its choice.

    python benchmarks/ope_accuracy.py FOLDER stock pricing sepsis           # the tasks of logged_tasks.py
    python benchmarks/ope_accuracy.py FOLDER halfcheetah --replica FILE     # a replica of its medium-v2 data
    python benchmarks/ope_accuracy.py FOLDER stock --peers .peers/bin/python  # time it, beside d3rlpy's FQE

Policies, true values and estimates are kept in FOLDER, so a second call goes on where the first stopped.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.stats
import torch
from logged_tasks import TASKS, Task

import rlpipe
from rlpipe.analysis.ope import fqe
from rlpipe.analysis.ope.candidates import open_candidates
from rlpipe.analysis.ope.estimates import MOST_UNSUPPORTED
from rlpipe.analysis.ope.evaluation import evaluate
from rlpipe.analysis.ope.sources import gather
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
TIMED, PEER_UPDATES = ("iql", "bc", "cql-reversed"), (1500, 3000, 5000)
ROWS = 20_000
TRAINING_ROWS = {"sepsis": 200_000}  # with fewer, no policy learns to differ from the clinicians

Truths = dict[str, float]
"""True values, by run folder."""
Result = dict[str, Any]


def kept(file: Path, make: Callable[[], Any]) -> Any:
    if not file.exists():
        file.write_text(json.dumps(make()))
    return json.loads(file.read_text())


def true_value(run: Path, overrides: Sequence[str], value_of: Callable[[Any], float]) -> float:
    def measure() -> float:
        rlpipe.fit(f"resume={run}") if run.exists() else rlpipe.fit(*overrides, *SMALL, f"out={run}")
        return value_of(rlpipe.load_policy(run))

    return kept(run / "truth.json", measure)


def discrete_policies(task: Task, folder: Path, rows: int) -> Truths:
    data, truths = folder / "train.csv", {}
    if not data.exists():
        task.write(folder / "partial.csv", rows).rename(data)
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


def judged(truths: Truths, discount: float, logs: Callable[[], Path] | None = None) -> Result:
    """Return the command's JSON, with each policy's true value."""
    result = as_object(evaluate(list(truths), data=logs and str(logs()), discount=discount))
    return result | {"policies": [each | {"truth": truths[each["run"]]} for each in result["policies"]]}


def rank_correlation(result: Result) -> float:
    return scipy.stats.spearmanr([(each["truth"], each["value"]) for each in result["policies"]]).statistic


def show(title: str, result: Result, logged: float = np.nan) -> None:
    print(f"{title}: rank correlation {rank_correlation(result):.2f}")
    for each in [{"run": "logged", "truth": logged} | result["logged"], *result["policies"]]:
        numbers = "true {truth:.5g}, estimate {value:.5g} [{low:.5g}, {high:.5g}]".format(**each)
        marks = [text[:24] for text in each["warnings"]] + ["credibly better"] * each.get("credibly_better", False)
        print(f"  {Path(each['run']).name:13} {numbers}", *marks, sep="; ", flush=True)


def summarise(title: str, results: Sequence[Result], logged: float) -> None:
    def each(measure: Callable[[Result], Any]) -> np.ndarray:
        return np.array([[measure(policy) for policy in result["policies"]] for result in results])

    correlations, truths = list(map(rank_correlation, results)), each(lambda one: one["truth"])
    values, lows, highs = (each(lambda one, name=name: one[name]) for name in ("value", "low", "high"))
    errors = abs(values / truths - 1)[each(lambda one: one["unsupported"] <= MOST_UNSUPPORTED)]
    covers, warns = (lows <= truths) & (truths <= highs), each(lambda one: bool(one["warnings"]))
    lines = {
        "rank correlation": f"mean {np.mean(correlations):.2f}, lowest {min(correlations):.2f}",
        "error inside the support": f"mean {errors.mean():.1%}, {(errors <= 0.1).sum()} of {errors.size} within 10%",
        "intervals that cover the truth, by policy": covers.sum(0).tolist(),
        "misses without a warning, by policy": (~covers & ~warns).sum(0).tolist(),
        "median half-width": f"{np.median((highs - lows) / abs(2 * truths)):.1%}",
        "estimates with a warning": f"{warns.mean():.0%}",
        "the logged behaviour's intervals that cover the truth": sum(
            result["logged"]["low"] <= logged <= result["logged"]["high"] for result in results
        ),
        "logs on which a policy is named best": sum(result["best"] is not None for result in results),
        "logs on which a worse policy is called credibly better": (
            (each(lambda one: one["credibly_better"]) & (truths < logged)).any(1).sum()
        ),
    }
    print(title, *(f"  {name}: {value}" for name, value in lines.items()), sep="\n", flush=True)


def beside_d3rlpy(task: Task, truths: Truths, folder: Path, peers: str) -> None:
    """Time the whole command on fresh logs, and then d3rlpy's updates for the first policy, on the same inputs."""
    runs, logs = [str(folder / name) for name in TIMED], str(task.write(folder / "timed.csv", ROWS, seed=1))

    def report(name: str, values: Sequence[float], seconds: float) -> None:
        errors = ", ".join(f"{abs(value / truths[run] - 1):.1%}" for run, value in zip(runs, values, strict=False))
        print(f"  {name}: errors {errors}; {seconds:.0f} CPU seconds", flush=True)

    def output(*words: Any) -> list[str]:
        return subprocess.run(list(map(str, words)), stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()

    started = os.times().children_user
    (line,) = output(sys.executable, "-m", "rlpipe.ope", *runs, "--data", logs, "--discount", task.discount, "--json")
    report("rlpipe ope", [each["value"] for each in json.loads(line)["policies"]], os.times().children_user - started)

    found = gather([each for (each,) in open_candidates(runs, "last", {})], logs, task.discount, torch.device("cpu"))
    names = ("inputs", "actions", "rewards", "last", "starts", "discount")
    np.savez(folder / "peer.npz", chosen=found.chosen[:1], **{name: getattr(found.logs, name) for name in names})
    lines = output(peers, Path(__file__).parent / "peers/fqe_with_d3rlpy.py", folder / "peer.npz", *PEER_UPDATES)
    for updates, line in zip(PEER_UPDATES, [line for line in lines if line.startswith("{")], strict=True):
        report(f"d3rlpy, {updates:,} updates", **json.loads(line))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--replica", type=Path)
    parser.add_argument("--peers", help="the Python that has peers/requirements.txt")
    parser.add_argument("--logs", type=int, default=20, help="the number of fresh logs")
    parser.add_argument("--rows", type=int, default=ROWS, help="in each fresh log")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    fqe.WORTH_COMPILING = 0  # all logs of a task share one compiled update
    for name in given.tasks:
        (folder := given.folder / name).mkdir(parents=True, exist_ok=True)
        if name not in TASKS:
            truths = continuous_policies(f"{name}-medium-v2", given.replica, folder)
            show(f"{name}, on its training data", kept(folder / "own.json", partial(judged, truths, 0.99)))
            continue
        task = TASKS[name]()
        truths = discrete_policies(task, folder, TRAINING_ROWS.get(name, ROWS))
        if given.peers:
            beside_d3rlpy(task, truths, folder, given.peers)
            continue
        logged = kept(folder / "logged.json", partial(task.value, episodes=100_000))
        judge, results = partial(judged, truths, task.discount), []
        show(f"{name}, on the held-out fifth of its training logs", kept(folder / "own.json", judge), logged)
        for seed in range(1, given.logs + 1):
            fresh = partial(task.write, folder / "fresh.csv", given.rows, seed)
            results.append(kept(folder / f"fresh-{given.rows}-{seed}.json", partial(judge, fresh)))
        if results:
            summarise(f"{name}, on {len(results)} fresh logs of {given.rows:,} rows", results, logged)


if __name__ == "__main__":
    main()
