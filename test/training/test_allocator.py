"""Memory that an update frees stays with the process while it trains."""

import platform
import resource

import pytest
import torch

from rlpipe.training.allocator import keeping_freed_memory


def page_faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    torch.ones(2**26, dtype=torch.uint8)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left as they are")
def test_a_freed_tensors_pages_serve_the_next_and_go_back_afterwards():
    with keeping_freed_memory():
        assert min(page_faults() for _ in range(20)) < 8
    assert page_faults() >= 32  # with huge pages, or else 16,384
