"""Compile the kernel in `matmul.cpp` into the update, on processors where PyTorch's own matmul is slow.

That comes from MKL, which leaves AVX-512 unused on AMD's. oneDNN uses it, but spends the gain on setting up each call.
"""

import re
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch

from rlpipe.torch_private import editing_library_source

SOURCE = Path(__file__).with_suffix(".cpp")

_DECLARATION = """
struct AtenTensorOpaque;
namespace rlpipe {
using Handle = AtenTensorOpaque*;
int matmul(int(Handle, Handle, Handle), Handle, Handle, Handle);
}
"""


def is_faster() -> bool:
    """Tell whether the kernel beats PyTorch's on this processor."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and "AMD" in torch.cpu.get_capabilities()["cpu_name"]


def using_own_kernel() -> AbstractContextManager[None]:
    return editing_library_source(_with_kernel) if is_faster() else nullcontext()


def _with_kernel(calls: str, kernels: str) -> tuple[str, str]:
    calls = _DECLARATION + re.sub(r"\b(aoti_torch_cpu_b?mm_out)\(", r"rlpipe::matmul(\1, ", calls)
    return calls, f"{kernels}\n#include <torch/csrc/inductor/cpp_prefix.h>\n{SOURCE.read_text()}"
