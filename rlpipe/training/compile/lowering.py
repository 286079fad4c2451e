"""Turn a traced graph into machine code with Inductor.

For a CPU the result is one shared library, which goes into the compile cache. Loading it needs no compiler.
"""

import copy
import hashlib
import inspect
import logging
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from rlpipe import torch_private
from rlpipe.imports import without_collecting_garbage
from rlpipe.training.compile import cache, cxx, fusion, matmul, rewrites, scalars, without_gil

log = logging.getLogger(__name__)

Compiled = Callable[[list[Tensor]], Any]

_OPTIONS = {
    "fallback_random": True,  # draw from PyTorch's generator, so that eager and compiled runs see the same noise
    "size_asserts": False,  # shapes are fixed, and there are about a hundred inputs to check
}
_CPU_OPTIONS = _OPTIONS | {
    "pattern_matcher": False,  # it would undo the rewrites
    "cpp.min_chunk_size": 4096,  # smaller loops do not repay waking another thread
    "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-adds
    "cpp.vec_isa_ok": True,  # Inductor would spend five seconds on trying the compiler with each instruction set
    "aot_inductor.precompile_headers": False,  # that takes as long as it saves in four compilations
    "aot_inductor.compile_wrapper_opt_level": "O1",
    "aot_inductor.enable_line_tables": False,
}
_LIBRARY, _OPERATORS = "update.so", "update.json"


def lower(graph: GraphModule, inputs: list[Tensor], *, threaded: bool = False) -> Compiled:
    """Compile the graph into a function of a list like `inputs`, which it changes in place as the graph would.

    A `threaded` one lets other Python threads run meanwhile.
    """
    graph, constants = _without_constants(graph, inputs[0].device)
    inputs = [*inputs, *constants]
    if inputs[0].is_cpu:
        run = _library(graph, inputs, threaded=threaded)
        return lambda tensors: run(tensors + constants)
    compiled = torch_private.inductor_compile(_without_meta(graph), inputs, _OPTIONS)
    return torch.no_grad()(lambda tensors: compiled(*tensors, *constants))


def lower_with_torch_compile(graph: GraphModule, inputs: list[Tensor]) -> Compiled:
    """Do as `lower` does, through PyTorch's public interface. This runs the graph once."""
    graph, constants = _without_constants(graph, inputs[0].device)
    compiled = torch.compile(graph.forward, fullgraph=True, dynamic=False, options={"fallback_random": True})
    compiled(*inputs, *constants)
    return torch.no_grad()(lambda tensors: compiled(*tensors, *constants))


def _library(graph: GraphModule, inputs: list[Tensor], *, threaded: bool) -> Compiled:
    with ThreadPoolExecutor(1) as beside:  # Inductor leaves all but one core idle at first
        kernel = beside.submit(matmul.load) if matmul.is_faster() else None
        with cache.entry(_cache_key(graph, inputs), partial(_build, graph, inputs)) as folder:
            if kernel:
                kernel.result()
            if threaded and not (folder / _OPERATORS).exists():
                return without_gil.load(folder / _LIBRARY)
            return torch_private.load_library(str(folder / _LIBRARY))


@without_collecting_garbage()
def _build(graph: GraphModule, inputs: list[Tensor], folder: Path) -> None:
    log.info("Compiling the update. Later runs with the same sizes will reuse it")
    options: dict[str, Any] = dict(_CPU_OPTIONS)
    if matmul.is_faster():
        fusion.fuse_matmuls(graph)
        options |= matmul.INDUCTOR_OPTIONS
    graph = make_fx(graph, rewrites.FOR_CPU, tracing_mode="fake")(*inputs)
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it misses CUDA, which is not needed
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        library = Path(scratch, "build", _LIBRARY)
        options |= {"aot_inductor.output_path": str(library), "cpp.cxx": (cxx.with_two_jobs(Path(scratch)),)}
        torch_private.build_library(_without_meta(graph), inputs, options)
        shutil.copy(library, folder)
        for operators in library.parent.glob("*.wrapper.json"):  # those that it calls by name, if any
            shutil.copy(operators, folder / _OPERATORS)


def _cache_key(graph: GraphModule, inputs: list[Tensor]) -> str:
    """Return the cache key. Every run traces again, so no change to Python code can leave a stale library in use."""
    layouts = [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in inputs]
    machine = (sorted(torch.cpu.get_capabilities().items()), torch.get_num_threads())
    kernels = matmul.is_faster() and (inspect.getsource(fusion), inspect.getsource(matmul))
    compiler = (torch.__version__, torch.version.git_version, _CPU_OPTIONS, inspect.getsource(rewrites))
    modes = (torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype())
    return hashlib.sha256(repr((graph.code, layouts, machine, kernels, compiler, modes)).encode()).hexdigest()[:32]


def _without_constants(original: GraphModule, device: torch.device) -> tuple[GraphModule, list[Tensor]]:
    """Turn the graph's constant tensors into inputs, so that its code alone says what is compiled."""
    graph = GraphModule(original, copy.deepcopy(original.graph))
    constants: list[Tensor] = []
    last = graph.graph.find_nodes(op="placeholder")[-1]
    for node in graph.graph.find_nodes(op="get_attr"):
        if isinstance(constant := getattr(graph, node.target), Tensor):
            with graph.graph.inserting_after(last):
                last = graph.graph.placeholder(f"constant_{len(constants)}")
            node.replace_all_uses_with(last)
            graph.graph.erase_node(node)
            constants.append(constant.detach())
    with graph.graph.inserting_after(last):
        source = graph.graph.placeholder("scalars")
    constants.append(scalars.lift(graph.graph, source, device))
    graph.recompile()
    return graph, constants


def _without_meta(graph: GraphModule) -> GraphModule:
    for node in graph.graph.nodes:
        node.meta.clear()  # the tracer's example values would clash with Inductor's own
    return graph
