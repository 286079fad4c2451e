"""Give a compiled update the kernel in `matmul.cpp`, on processors where it is faster than PyTorch's own matmul.

That comes from MKL, which copies both factors for every product on AMD's processors, and leaves their AVX-512 unused.
The kernel is a custom operator with a C shim, which AOTInductor calls directly.
"""

import ctypes
import hashlib
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rlpipe.training.compile import cache, cxx, rewrites

SOURCE = Path(__file__).with_suffix(".cpp")
_END, _ABOVE, _BELOW = rewrites.NORMAL_CDF
FLAGS = (
    *("-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-std=c++17", "-shared", "-fPIC"),
    *(f"-DCDF_END={_END}", f"-DCDF_ABOVE={str(_ABOVE)[1:-1]}", f"-DCDF_BELOW={str(_BELOW)[1:-1]}"),
)
NONE, RELU, GELU = range(3)
_LIBRARY = "update.matmul"
_SHIM = (
    "AOTITorchError aoti_torch_cpu_fused_matmul("
    "AtenTensorHandle, AtenTensorHandle, AtenTensorHandle*, int64_t, AtenTensorHandle*, AtenTensorHandle*)"
)


@torch.library.custom_op("rlpipe::fused_matmul", mutates_args=())
def fused_matmul(left: Tensor, right: Tensor, bias: Tensor | None, activation: int, gate: Tensor | None) -> Tensor:
    """Multiply, add `bias`, activate, and give zero where `gate` is not positive. Both have the product's shape."""
    product = left @ right if bias is None else left @ right + bias
    product = {NONE: torch.clone, RELU: torch.relu, GELU: nn.functional.gelu}[activation](product)
    return (product if gate is None else product.masked_fill(gate <= 0, 0)).contiguous()


@fused_matmul.register_fake
def _blank_product(left: Tensor, right: Tensor, *_: Any) -> Tensor:
    return left.new_empty(*left.shape[:-1], right.shape[-1])


OPERATOR = torch.ops.rlpipe.fused_matmul.default
INDUCTOR_OPTIONS = {"aot_inductor.custom_ops_to_c_shims": {OPERATOR: [_SHIM]}}


def is_faster() -> bool:
    """Tell whether the kernel beats PyTorch's on this processor."""
    has_vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return sys.platform == "linux" and has_vectors and "AMD" in torch.cpu.get_capabilities()["cpu_name"]


def load() -> None:
    """Make the kernel available to the libraries that are loaded afterwards. It is built once for each machine."""
    machine = sorted(torch.cpu.get_capabilities().items())
    key = hashlib.sha256(repr((SOURCE.read_text(), FLAGS, machine, torch.__version__)).encode()).hexdigest()[:32]
    with cache.entry(key, _build) as folder:
        ctypes.CDLL(str(folder / _LIBRARY), ctypes.RTLD_GLOBAL)


def _build(folder: Path) -> None:
    installed = Path(torch.__file__).parent
    paths = (f"-I{installed / 'include'}", f"-L{installed / 'lib'}", "-ltorch_cpu")
    subprocess.run([cxx.compiler(), *FLAGS, SOURCE, *paths, "-o", folder / _LIBRARY], check=True, capture_output=True)
