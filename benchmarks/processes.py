"""A contender in a race, as a process of its own. See `peers/contender.py` for its side."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from peers.contender import DONE

PEERS = Path(__file__).parent / "peers"
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR", "RLPIPE_HOME", "HF_HOME", "TMPDIR")


def with_caches_in(folder: Path) -> dict[str, str]:
    """Return this process's environment, with every compiler's cache moved into the folder."""
    folder.mkdir(exist_ok=True)
    return os.environ | dict.fromkeys(_CACHES, str(folder))


class Contender:
    """Makes as many updates as it is called with. In between it is suspended, so that it cannot work ahead."""

    def __init__(self, command: list[str], caches: Path, **variables: str) -> None:
        variables = with_caches_in(caches) | {"JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1"} | variables
        self.log, pipe = caches.with_suffix(".log"), subprocess.PIPE
        started = time.perf_counter()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=log, text=True, env=variables, process_group=0
            )
        self._wait()
        self.start_up = time.perf_counter() - started

    def __call__(self, updates: int) -> None:
        os.killpg(self.process.pid, signal.SIGCONT)
        print(updates, file=self.process.stdin, flush=True)
        self._wait()

    def close(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGCONT)
            self.process.communicate("0\n")

    def _wait(self) -> None:
        if f"{DONE}\n" not in self.process.stdout:
            sys.exit(f"{self.process.args} failed:\n{self.log.read_text()[-3000:]}")
        os.killpg(self.process.pid, signal.SIGSTOP)
