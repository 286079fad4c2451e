"""Replace a graph's matrix products, and the elementwise operators that follow them, with `matmul.fused_matmul`."""

from typing import Any

import torch
from torch import fx

from rlpipe import torch_private
from rlpipe.training.compile import matmul

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default)
_ACTIVATIONS = {aten.relu.default: matmul.RELU, aten.gelu.default: matmul.GELU}


def fuse_matmuls(graph: fx.GraphModule) -> None:
    """Change the graph in place. Its nodes must have the tracer's example values."""
    for node in [node for node in graph.graph.nodes if node.target in _PRODUCTS]:
        left, right = (each.meta["val"] for each in node.args[-2:])
        # The rewrites make a product with a vector elementwise.
        if left.dtype == torch.float32 and min(*left.shape[-2:], right.shape[-1]) > 1 and not node.kwargs:
            _fuse(graph.graph, node)
    graph.recompile()


def _fuse(graph: fx.Graph, product: Any) -> None:
    chain = [product]
    bias = (product.args[0], product) if product.target == aten.addmm.default else None
    if bias is None and (added := _extend(chain, aten.add.Tensor)):
        bias = added.args[1], added
    activated = _extend(chain, *_ACTIVATIONS)
    gated = _extend(chain, aten.threshold_backward.default)

    def shaped(operand: fx.Node, user: fx.Node) -> fx.Node:
        whole = graph.call_function(aten.expand.default, (operand, user.meta["val"].shape))
        return graph.call_function(aten.reshape.default, (whole, product.meta["val"].shape))

    with graph.inserting_before(last := chain[-1]):
        activation = _ACTIVATIONS[activated.target] if activated else matmul.NONE
        after = (bias and shaped(*bias), activation, gated and shaped(gated.args[1], gated))
        fused = graph.call_function(matmul.OPERATOR, (*product.args[-2:], *after))
        result = graph.call_function(aten.view.default, (fused, last.meta["val"].shape))
    last.replace_all_uses_with(result, propagate_meta=True)
    for replaced in reversed(chain):
        graph.erase_node(replaced)


def _extend(chain: list[Any], *operators: Any) -> Any:
    """If one of `operators` alone uses the chain's result, perhaps through views, add and return its node."""
    nodes = [chain[-1]]
    while (user := _only_user(nodes[-1])) and user.target in (aten.view.default, torch_private.UNSAFE_VIEW_OPERATOR):
        nodes.append(user)
    if not user or user.target not in operators or user.kwargs or any(user.args[2:]):
        return None
    values: list[Any] = [getattr(each, "meta", {}).get("val") for each in (user, *user.args[:2])]
    if any(value is None or value.dtype != torch.float32 for value in values):
        return None
    if values[0].shape != values[1].shape or not values[0].is_contiguous():
        return None
    chain += [*nodes[1:], user]
    return user


def _only_user(node: Any) -> Any:
    """Return the one node that has this one as its first argument, unless a tensor is changed between the two."""
    if len(node.users) != 1 or (user := next(iter(node.users))).args[:1] != (node,) or node in user.args[1:]:
        return None
    while (node := node.next) is not user:
        if torch_private.mutates(node.target):
            return None
    return user
