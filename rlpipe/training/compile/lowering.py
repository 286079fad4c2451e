"""Turn a traced graph into machine code with Inductor.

For a CPU the result is one shared library, which goes into the compile cache. Loading it needs no compiler.
"""

import copy
import getpass
import hashlib
import inspect
import logging
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from rlpipe.files import atomic, file_lock, home
from rlpipe.training.compile import matmul, rewrites

log = logging.getLogger(__name__)

Compiled = Callable[[list[Tensor]], Any]

_OPTIONS = {
    "fallback_random": True,  # draw from PyTorch's generator, so that eager and compiled runs see the same noise
    "size_asserts": False,  # shapes are fixed, and there are about a hundred inputs to check
}
_CPU_OPTIONS = _OPTIONS | {
    "pattern_matcher": False,  # it would undo the rewrites
    "cpp.min_chunk_size": 4096,  # smaller loops do not repay waking another thread
    "aot_inductor.compile_wrapper_opt_level": "Og",  # runs as fast as O1, and builds sooner
    "aot_inductor.enable_line_tables": False,
}
_LIBRARY = "update.so"
_CHECKSUM = "sha256"


def lower(graph: GraphModule, inputs: list[Tensor]) -> Compiled:
    """Compile the graph into a function of a list like `inputs`, which it changes in place as the graph would."""
    graph, constants = _without_constants(graph)
    inputs = [*inputs, *constants]
    if inputs[0].is_cpu:
        library = _library(graph, inputs)
        return lambda tensors: library.run(tensors + constants)
    compiled = torch._inductor.compile(_without_meta(graph), [*inputs], _OPTIONS)
    return lambda tensors: compiled(*tensors, *constants)


def _library(graph: GraphModule, inputs: list[Tensor]) -> Any:
    entry = home() / "compiled" / getpass.getuser() / _cache_key(graph, inputs)
    with ExitStack() as exits:
        if not _is_intact(entry):
            scratch = Path(exits.enter_context(tempfile.TemporaryDirectory()))
            try:
                entry.parent.mkdir(parents=True, exist_ok=True)
                exits.enter_context(file_lock(entry))
            except OSError as error:
                log.warning("The compiled update cannot be cached: %s", error)
                entry = scratch / "entry"
            if not _is_intact(entry):  # another run may have had the lock first
                if entry.exists():
                    log.warning("The compiled update in %s has no matching checksum, so it is built again", entry)
                    shutil.rmtree(entry)
                _build(graph, inputs, scratch / "build", entry)
        return torch._C._aoti.AOTIModelContainerRunnerCpu(str(entry / _LIBRARY), 1)


def _build(graph: GraphModule, inputs: list[Tensor], scratch: Path, entry: Path) -> None:
    log.info("Compiling the update. Later runs with the same sizes and settings will reuse it")
    graph = make_fx(graph, rewrites.FOR_CPU, tracing_mode="fake")(*inputs)
    options = _CPU_OPTIONS | {"aot_inductor.output_path": str(scratch / _LIBRARY)}
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it misses CUDA, which is not needed
    with matmul.using_own_kernel():
        torch._inductor.aot_compile(_without_meta(graph), tuple(inputs), options=options)
    with atomic(entry) as partial:
        partial.mkdir()
        shutil.copy(scratch / _LIBRARY, partial)
        for operators in scratch.glob("*.wrapper.json"):  # those that it calls by name, if any
            shutil.copy(operators, (partial / _LIBRARY).with_suffix(".json"))
        (partial / _CHECKSUM).write_bytes(_checksum(partial))


def _is_intact(entry: Path) -> bool:
    """Check a cache entry against its checksum. A damaged library could crash, or compute something else."""
    try:
        return (entry / _CHECKSUM).read_bytes() == _checksum(entry)
    except OSError:
        return False


def _checksum(entry: Path) -> bytes:
    contents = (path.read_bytes() for path in sorted(entry.glob("update.*")))
    return hashlib.sha256(b"".join(contents)).hexdigest().encode()


def _cache_key(graph: GraphModule, inputs: list[Tensor]) -> str:
    """Return the cache key. Every run traces again, so no change to Python code can leave a stale library in use."""
    layouts = [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in inputs]
    machine = (sorted(torch.cpu.get_capabilities().items()), torch.get_num_threads())
    kernels = matmul.is_faster() and matmul.SOURCE.read_text()
    compiler = (torch.__version__, torch.version.git_version, _CPU_OPTIONS, inspect.getsource(rewrites))
    modes = (torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype())
    return hashlib.sha256(repr((graph.code, layouts, machine, kernels, compiler, modes)).encode()).hexdigest()[:32]


def _without_constants(original: GraphModule) -> tuple[GraphModule, list[Tensor]]:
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
    graph.recompile()
    return graph, constants


def _without_meta(graph: GraphModule) -> GraphModule:
    for node in graph.graph.nodes:
        node.meta.clear()  # the tracer's example values would clash with Inductor's own
    return graph
