"""Run a command in a process of its own, without waiting each time for PyTorch's import."""

import gc
import multiprocessing
import os
import resource
import runpy
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["rlpipe.buffers", "rlpipe.runs.fit"])
GC_THRESHOLD = 50_000  # at Python's 700, tracing and importing spend much of their time in the garbage collector


def run(module, *arguments, cwd=".", meanwhile=None, largest_file=None):
    """`meanwhile` is called with the running process. Past `largest_file` bytes, its writes fail as on a full disk."""
    (result,) = _side_by_side([(_module, (module, list(map(str, arguments)), largest_file), {})], cwd, meanwhile)
    return result


def on_ranks(function, *arguments):
    """Call a function of an importable module on two ranks, with the variables that torchrun sets."""
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())} | LOOPBACK
    return _side_by_side([(function, arguments, shared | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"], ".")


LOOPBACK = {"GLOO_SOCKET_IFNAME": next(name for _, name in socket.if_nameindex() if name.startswith("lo"))}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _side_by_side(calls, cwd, meanwhile=None):
    with tempfile.TemporaryDirectory() as folder:
        started = []
        for number, (function, arguments, variables) in enumerate(calls):
            outputs = [Path(folder, f"{name}{number}") for name in ("stdout", "stderr")]
            for path in outputs:
                path.touch()
            process = _CONTEXT.Process(target=_main, args=(function, arguments, cwd, os.environ | variables, outputs))
            process.start()
            started.append((arguments, process, outputs))
        for _, process, _ in started:
            if meanwhile:
                meanwhile(process)
            process.join()
        return [
            subprocess.CompletedProcess(arguments, process.exitcode, *(path.read_text() for path in outputs))
            for arguments, process, outputs in started
        ]


def _main(function, arguments, cwd, variables, outputs):
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    for descriptor, path in enumerate(outputs, start=1):
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    function(*arguments)


def _module(module, words, largest_file):
    if largest_file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    sys.argv[1:] = words
    runpy.run_module(module, run_name="__main__", alter_sys=True)
