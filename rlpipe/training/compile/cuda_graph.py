"""Record a compiled update as a CUDA graph, which launches all of its kernels with one call."""

import weakref

import torch
from torch import Tensor

from rlpipe.errors import RlpipeError
from rlpipe.torch_private import foreach_copy_
from rlpipe.training.compile.tracing import Update, first_line, restoring

_WARM_UPS = 3
_graphs: "weakref.WeakSet[torch.cuda.CUDAGraph]" = weakref.WeakSet()


def captured(update: Update, state: list[Tensor], example: list[Tensor]) -> Update:
    """Capture the update. A CUDA graph has fixed addresses, so inputs are copied in and results are copied out."""
    inputs, graph = [tensor.clone() for tensor in example], torch.cuda.CUDAGraph()
    _graphs.add(graph)
    try:
        with torch.cuda.device(state[0].device), restoring(state):
            # Kernels are tuned and loaded on their first calls, which a recording must not contain.
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(_WARM_UPS):
                    update(inputs)
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                outputs = update(inputs)
    except RuntimeError as error:
        raise RlpipeError(f"the update cannot be captured ({first_line(error)}). Use cuda.graph=false") from error

    def replay(batch: list[Tensor]) -> list[Tensor]:
        foreach_copy_(inputs, batch)
        graph.replay()
        return [tensor.clone() for tensor in outputs]

    replay.__dict__["update"] = update  # the graph needs its kernels and constants to stay alive
    return replay


def free_all() -> None:
    """Free every captured graph. NCCL waits forever to end a process group while a graph still holds its calls."""
    for graph in list(_graphs):
        graph.reset()
    _graphs.clear()
