"""d3rlpy's discrete FQE with its default settings, on the arrays that ope_accuracy.py writes.

It prints the CPU seconds and each policy's estimate, after each number of updates that is given.
"""

import json
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace

import d3rlpy
import numpy as np

_STEP = 0.01  # so small a column has no bearing on the networks


def estimator(data: dict[str, np.ndarray], chosen: np.ndarray) -> Callable[[int], float]:
    """d3rlpy cannot load rlpipe's policies, so the policy's action rides along as the last observed value."""
    seen = np.column_stack([data["inputs"], _STEP * chosen]).astype(np.float32)
    dataset = d3rlpy.dataset.MDPDataset(seen, data["actions"], data["rewards"] / data["rewards"].std(), data["last"])
    policy = SimpleNamespace(impl=SimpleNamespace(predict_best_action=lambda rows: (rows[:, -1] / _STEP).round()))
    fqe = d3rlpy.ope.DiscreteFQE(policy, d3rlpy.ope.FQEConfig(gamma=float(data["discount"])), device="cpu:0")
    fqe.build_with_dataset(dataset)

    def advance(updates: int) -> float:
        for _ in range(updates):
            fqe.update(dataset.sample_transition_batch(fqe.batch_size))
        return float(fqe.predict_value(seen[data["starts"]], chosen[data["starts"]]).mean() * data["rewards"].std())

    return advance


def main() -> None:
    d3rlpy.seed(0)
    data, totals, started = dict(np.load(sys.argv[1])), [0, *map(int, sys.argv[2:])], time.process_time()
    estimators = [estimator(data, chosen) for chosen in data["chosen"]]
    for updates in np.diff(totals):
        values = [advance(updates) for advance in estimators]
        print(json.dumps({"values": values, "seconds": time.process_time() - started}), flush=True)


if __name__ == "__main__":
    main()
