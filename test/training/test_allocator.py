"""Memory that an update frees stays with the process while it trains."""

import platform
import subprocess
import sys

import pytest

from rlpipe.training import allocator

# In a process of its own, since glibc moves a thread to another heap for good once it has been refused memory.
PROGRAM = """
import resource, runpy, sys

def page_faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    b"x" * 2**26
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

with runpy.run_path(sys.argv[1])["keeping_freed_memory"]():
    print(min(page_faults() for _ in range(3)))
print(min(page_faults() for _ in range(3)))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left as they are")
def test_freed_pages_serve_the_next_allocation_and_go_back_afterwards():
    output = subprocess.run([sys.executable, "-c", PROGRAM, allocator.__file__], check=True, capture_output=True)
    inside, afterwards = map(int, output.stdout.split())
    assert inside < 8
    assert afterwards >= 32  # with huge pages, or else 16,384
