"""Turn the numbers in a traced graph into data, so that new hyperparameters need no new compilation.

A learning rate, a discount or a loss weight reaches the graph as the Python operand of some arithmetic.
"""

from typing import Any

import torch
from torch import Tensor, fx

from rlpipe import torch_private

aten = torch.ops.aten

# By an operator's name: the places of the arguments that can be tensors as well as numbers. An exponent is left out,
# since a known one compiles to a product.
_OPERANDS = {
    **dict.fromkeys(("add", "sub", "rsub", "mul", "div", "lt", "le", "gt", "ge", "clamp_min", "clamp_max"), (1,)),
    "masked_fill": (2,),
    **dict.fromkeys(("pow", "scalar_tensor"), (0,)),
    "clamp": (1, 2),
}


def lift(graph: fx.Graph, source: fx.Node, device: torch.device) -> Tensor:
    """Make the graph read its numbers from the vector `source`, and return that vector.

    Equal numbers get places of their own, since they may differ in the next run.
    """
    numbers: list[float] = []
    _spell_out_lerps(graph)
    for node in list(graph.nodes):
        name = getattr(node.target, "__name__", "").partition(".")[0]
        kind = name.removeprefix(torch_private.FOREACH_PREFIX).removesuffix("_")
        places = [place for place in _OPERANDS.get(kind, ()) if _is_number(node.args[place : place + 1])]
        if not places or not _computes_in_float32(node, device) or node.target.namespace != "aten":
            continue
        for place in places:
            with graph.inserting_before(node):
                number = graph.call_function(aten.select.int, (source, 0, len(numbers)))
            numbers.append(node.args[place])
            node.update_arg(place, number)
        node.target = node.target.overloadpacket
        if kind == "scalar_tensor":
            node.target, node.kwargs = aten.clone.default, {}
    return torch.tensor(numbers or [0], dtype=torch.float32, device=device)


def _spell_out_lerps(graph: fx.Graph) -> None:
    """Inductor cannot fuse a lerp of lists whose weight is a tensor. Below 0.5, this is PyTorch's own formula."""
    for node in graph.find_nodes(op="call_function", target=torch_private.FOREACH_LERP_OPERATOR):
        starts, ends, weight = node.args
        if abs(weight) < 0.5:
            with graph.inserting_before(node):
                changes = graph.call_function(torch_private.FOREACH_SUB_OPERATOR, (ends, starts))
                changes.meta["val"] = starts[0].meta.get("val")
                changes = graph.call_function(torch_private.FOREACH_MUL_OPERATOR, (changes, weight))
            node.target, node.args = torch_private.FOREACH_ADD_OPERATOR, (starts, changes)


def _is_number(found: tuple[Any, ...]) -> bool:
    return bool(found) and type(found[0]) in (int, float)


def _computes_in_float32(node: fx.Node, device: torch.device) -> bool:
    """Tell whether PyTorch would round the node's number to float32 anyway, so that lifting it changes no result."""
    first = node.args[0][0] if isinstance(node.args[0], list) else node.args[0]
    values = [each.meta.get("val") for each in (node, first) if isinstance(each, fx.Node)]
    return any(isinstance(each, Tensor) and each.dtype == torch.float32 and each.device == device for each in values)
