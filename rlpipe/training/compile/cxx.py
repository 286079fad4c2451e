"""The C++ compiler."""

import os
import shlex
import shutil
import sys
from pathlib import Path

# Inductor compiles a library's calls and then its kernels. This holds back the first, and runs it beside the second.
_TWO_JOBS = """#!/bin/sh
case "$*" in
  *.wrapper.cpp*) printf '%s\\0' "$@" > "$0.waiting" ;;
  *.kernel.cpp*) xargs -0 {compiler} < "$0.waiting" & {compiler} "$@"; own=$?; wait $! && exit $own ;;
  *) exec {compiler} "$@" ;;
esac
"""


def compiler() -> str:
    return os.environ.get("CXX", {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++"))  # as Inductor chooses


def has_compiler() -> bool:
    return shutil.which(compiler()) is not None


def with_two_jobs(folder: Path) -> str:
    """Return a command to stand in for the compiler in one build. It is a script, which is written into `folder`."""
    if sys.platform != "linux":
        return compiler()
    script = folder / Path(compiler()).name  # Inductor tells compilers by their names
    script.write_text(_TWO_JOBS.format(compiler=shlex.quote(compiler())))
    script.chmod(0o700)
    return str(script)
