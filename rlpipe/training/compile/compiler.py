"""Compile the traced graphs of one run, in the fastest way that works on this machine."""

import logging
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.fx import GraphModule

from rlpipe.training.compile import lowering
from rlpipe.training.compile.cuda_graph import captured
from rlpipe.training.compile.tracing import Untraceable, Update, first_line, lowered

log = logging.getLogger(__name__)


@dataclass
class Compiler:
    capture: bool = False
    """Record each compiled graph as a CUDA graph."""
    fall_back: bool = True
    """Use plain `torch.compile` if calling Inductor directly fails."""
    threaded: bool = False
    """Several Python threads will each run an update at the same time."""
    plain: bool = False

    def __call__(self, graph: GraphModule, state: list[Tensor], inputs: list[Tensor]) -> Update:
        """Compile a graph for the detached tensors in `state`, or raise `Untraceable`."""
        update = self._lowered(graph, state, inputs)
        return captured(update, state, inputs) if self.capture else update

    def _lowered(self, graph: GraphModule, state: list[Tensor], inputs: list[Tensor]) -> Update:
        if not self.plain:
            try:
                return lowered(graph, state, inputs, partial(lowering.lower, threaded=self.threaded))
            except Untraceable as reason:
                if not self.fall_back:
                    raise
                self.plain, cause = True, first_line(reason.__cause__ or reason)
                log.warning("Using plain torch.compile, because the compile cache cannot serve (%s)", cause)
        return lowered(graph, state, inputs, lowering.lower_with_torch_compile)
