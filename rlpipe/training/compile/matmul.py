"""Give a compiled update the kernel in `matmul.cpp`, on processors where it is faster than PyTorch's own matmul.

That comes from MKL, which copies both factors for every product on AMD's processors, and leaves their AVX-512 unused.
The kernel is a custom operator with a C shim, which AOTInductor calls directly.
"""

import ctypes
import hashlib
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from rlpipe.training.compile import cache, cxx

aten = torch.ops.aten

SOURCE = Path(__file__).with_suffix(".cpp")
FLAGS = ("-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-std=c++20", "-shared", "-fPIC")
_SHIM = (
    "AOTITorchError aoti_torch_cpu_fused_matmul("
    "AtenTensorHandle, AtenTensorHandle, AtenTensorHandle*, int32_t, AtenTensorHandle*, AtenTensorHandle*)"
)


@torch.library.custom_op("rlpipe::fused_matmul", mutates_args=())
def fused_matmul(left: Tensor, right: Tensor, bias: Tensor | None, relu: bool, gate: Tensor | None) -> Tensor:
    """Multiply, add `bias`, apply ReLU, and give zero where `gate` is not positive. Both have the product's shape."""
    product = left @ right if bias is None else left @ right + bias
    product = product.relu() if relu else product
    return (product if gate is None else product.masked_fill(gate <= 0, 0)).contiguous()


@fused_matmul.register_fake
def _blank_product(left: Tensor, right: Tensor, *_: Any) -> Tensor:
    return left.new_empty(*left.shape[:-1], right.shape[-1])


_OPERATOR = torch.ops.rlpipe.fused_matmul.default
OPTIONS = {"aot_inductor.custom_ops_to_c_shims": {_OPERATOR: [_SHIM]}}


def is_faster() -> bool:
    """Tell whether the kernel beats PyTorch's on this processor."""
    has_vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    import os
    return not os.environ.get("NOK") and sys.platform == "linux" and has_vectors and "AMD" in torch.cpu.get_capabilities()["cpu_name"]


def load() -> None:
    """Make the kernel available to the libraries that are loaded afterwards. It is built once for each machine."""
    machine = sorted(torch.cpu.get_capabilities().items())
    key = hashlib.sha256(repr((SOURCE.read_text(), FLAGS, machine, torch.__version__)).encode()).hexdigest()[:32]
    with cache.entry(key, partial(_build, "update.matmul")) as folder:
        ctypes.CDLL(str(folder / "update.matmul"), ctypes.RTLD_GLOBAL)


def _build(name: str, folder: Path) -> None:
    installed = Path(torch.__file__).parent
    paths = (f"-I{installed / 'include'}", f"-L{installed / 'lib'}", "-ltorch_cpu")
    subprocess.run([cxx.compiler(), *FLAGS, SOURCE, *paths, "-o", folder / name], check=True, capture_output=True)


def substitute(graph: fx.GraphModule) -> None:
    """Replace each fp32 product in a graph without mutations, with the bias, ReLU or ReLU's gradient that follows it."""
    for node in [node for node in graph.graph.nodes if node.target in (aten.mm.default, aten.bmm.default)]:
        product, factors = node.meta["val"], node.args
        if product.dtype != torch.float32 or not all(each.meta["val"].numel() for each in factors):
            continue
        chain, bias, gate = [node], None, None
        if added := _followed_by(chain, aten.add.Tensor):
            bias = added.args[1]
        relu = bool(_followed_by(chain, aten.relu.default))
        if gated := _followed_by(chain, aten.threshold_backward.default):
            gate = gated.args[1]
        with graph.graph.inserting_before(chain[-1]):
            bias, gate = (
                each and graph.graph.call_function(aten.expand.default, (each, product.shape)) for each in (bias, gate)
            )
            fused = graph.graph.call_function(_OPERATOR, (*factors, bias, relu, gate))
        chain[-1].replace_all_uses_with(fused, propagate_meta=True)
        for replaced in reversed(chain):
            graph.graph.erase_node(replaced)
    graph.recompile()


def _followed_by(chain: list[Any], operator: Any) -> Any:
    """If only `operator` uses the chain's result, and keeps its layout, add that node to the chain and return it."""
    if len(chain[-1].users) != 1 or (user := next(iter(chain[-1].users))).target != operator or user.kwargs:
        return None
    first, *others = user.args
    before, after = first.meta["val"], user.meta["val"]
    operands_fit = all(
        each.meta["val"].dtype == torch.float32 and each is not first if isinstance(each, fx.Node) else False
        for each in others[:1]
    )
    if first is not chain[-1] or not operands_fit or any(others[1:]):
        return None
    if (after.shape, after.stride()) != (before.shape, before.stride()):
        return None
    chain.append(user)
    return user
