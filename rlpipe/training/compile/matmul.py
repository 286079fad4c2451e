"""Compile the kernel in `matmul.cpp` into the update, on processors where PyTorch's own matmul is slow.

That comes from MKL, which leaves AVX-512 unused on AMD's. oneDNN uses it, but spends the gain on setting up each call.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch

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


@contextmanager
def using_own_kernel() -> Iterator[None]:
    from torch._inductor.codecache import AotCodeCompiler  # slow to import, and a cached update does not need it

    build = AotCodeCompiler.compile

    def with_kernel(graph: Any, calls: str, kernels: str, *args: Any, **options: Any) -> Any:
        calls = _DECLARATION + re.sub(r"\b(aoti_torch_cpu_b?mm_out)\(", r"rlpipe::matmul(\1, ", calls)
        kernels += f"\n#include <torch/csrc/inductor/cpp_prefix.h>\n{SOURCE.read_text()}"
        return build(graph, calls, kernels, *args, **options)

    with mock.patch.object(AotCodeCompiler, "compile", with_kernel if is_faster() else build):
        yield
