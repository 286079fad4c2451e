"""Count the work in an update. A timing would differ between runs, and equal seeds must make the same choice."""

import copy
import logging
import math

import torch
from torch.utils.flop_counter import FlopCounterMode

from rlpipe.buffers.storage import Batch
from rlpipe.objectives import Objective
from rlpipe.training.precision import Precision
from rlpipe.training.updater import Updater

log = logging.getLogger(__name__)

_PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm)


def matmul_operations(objective: Objective, batch: Batch) -> float:
    """Return the floating-point operations in the matrix products of an average update on a CPU.

    It updates a copy of the objective on a few rows, and leaves the random state as it was.
    """
    stages, size = objective.stages(), len(next(iter(batch.values())))
    rows, period = min(size, 2 * max(each.repeats for each in stages)), math.lcm(*(each.every for each in stages))
    try:
        updater = Updater(copy.deepcopy(objective), Precision(torch.device("cpu")), steps=period)
        steps = [updater.due(step) for step in range(period)]
        total = 0
        for due in sorted(set(steps)):
            with torch.random.fork_rng([]), FlopCounterMode(display=False) as counter:
                updater.update({key: values[:rows] for key, values in batch.items()}, steps.index(due))
            counts = counter.get_flop_counts().get("Global", {})
            total += steps.count(due) * sum(counts.get(product, 0) for product in _PRODUCTS)
    except Exception as error:  # an error of the loss's own comes up again in the first update
        log.info("The cost of an update could not be counted (%s), so it is taken to be small", type(error).__name__)
        return 0
    return total / period * size / rows
