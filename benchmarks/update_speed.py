"""Updates per second on a CPU: rlpipe against TorchRL, d3rlpy and JAX, in interleaved rounds.

Each is a process of its own, with batches of 256, two hidden layers of 256 and every core. Sampling is included.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import torch
from made_data import made_data, write_made_data
from peers.contender import BATCH_SIZE, DONE, HIDDEN
from rounds import Loop, race, show
from torch.utils.flop_counter import FlopCounterMode

import rlpipe
from rlpipe.training.precision import Precision
from rlpipe.training.updater import Updater

PEERS = Path(__file__).parent / "peers"
LIMIT = "Matmul limit"
ALGORITHMS = ["iql", "td3_bc", "fql"]


class Contender:
    def __init__(self, command: list[str], caches: Path) -> None:
        names = ("TORCHINDUCTOR_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR", "RLPIPE_HOME")
        variables = os.environ | {name: str(caches / name) for name in names} | {"JAX_PLATFORMS": "cpu"}
        self.log = caches.with_suffix(".log")
        started = time.perf_counter()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True, env=variables
            )
        self._wait()
        self.start_up = time.perf_counter() - started

    def __call__(self, updates: int) -> None:
        print(updates, file=self.process.stdin, flush=True)
        self._wait()

    def close(self) -> None:
        self.process.communicate("0\n")

    def _wait(self) -> None:
        if f"{DONE}\n" not in self.process.stdout:
            sys.exit(f"{self.process.args} failed:\n{self.log.read_text()[-3000:]}")


def commands(algo: str, data: Path, peers_python: str) -> dict[str, list[str]]:
    def command(tool: str, *flags: str) -> list[str]:
        python = sys.executable if tool == "rlpipe" else peers_python
        return [python, str(PEERS / f"with_{tool}.py"), algo, str(data), *flags]

    if algo == "fql":
        return {"JAX": command("jax_fql"), "rlpipe, compiled": command("rlpipe", "--compiled")}
    found = {
        "TorchRL, eager": command("torchrl"),
        "TorchRL, compiled": command("torchrl", "--compiled"),
        "d3rlpy": command("d3rlpy"),
        **({"JAX": command("jax")} if algo == "iql" else {}),
        "rlpipe, eager": command("rlpipe"),
        "rlpipe, compiled": command("rlpipe", "--compiled"),
    }
    if algo == "iql" and (torch.cpu._is_amx_tile_supported() or torch.cpu._is_avx512_bf16_supported()):
        found["rlpipe, compiled, bf16"] = command("rlpipe", "--compiled", "--amp=bf16")
    return found


def operations(algo: str) -> float:
    """Count the floating-point operations in the matrix products of an average update."""
    objective = rlpipe.make_objective(algo, rlpipe.load(data := made_data(1000)), hidden=HIDDEN)
    buffer = rlpipe.load(data, BATCH_SIZE, windows=objective.windows)
    updater = Updater(objective, Precision(torch.device("cpu")), steps=2)
    batch = dict(buffer.sample().select(*objective.in_keys).items(include_nested=True, leaves_only=True))
    with FlopCounterMode(display=False) as counter:
        for step in range(2):
            updater.update(batch, step)
    return counter.get_total_flops() / 2


def matmul_limit(operations: float) -> Loop:
    """Return a loop that makes as many operations in large square products, with the faster of PyTorch's libraries."""
    square = torch.randn(size := 1024, size)

    def repeating(product: Callable[[], object]) -> Loop:
        return lambda updates: [product() is None for _ in range(round(updates * operations / (2 * size**3)))]

    loops = {"BLAS": repeating(lambda: square @ square)}
    if torch.backends.mkldnn.is_available():
        loops["oneDNN"] = repeating(lambda: torch.ops.mkldnn._linear_pointwise(square, square, None, "none", [], ""))
    rates = race(loops, rounds=5, count=50)
    return loops[max(loops, key=lambda name: statistics.median(rates[name]))]


def measure(algo: str, data: Path, args: argparse.Namespace) -> dict[str, list[float]]:
    start_ups: dict[str, str] = {}
    loops: dict[str, Loop] = {}
    with ExitStack() as exits:
        for number, (name, command) in enumerate(commands(algo, data, args.peers).items()):
            caches = data.with_name(f"{algo}-{number}")
            with closing(Contender(command, caches)) as cold:
                pass
            loops[name] = warm = exits.enter_context(closing(Contender(command, caches)))
            start_ups[name] = f"{cold.start_up:.0f}, {warm.start_up:.0f}"
        rates = race(loops | {LIMIT: matmul_limit(count := operations(algo))}, rounds=args.rounds, count=args.updates)
    limit = statistics.median(rates[LIMIT])
    shares = {name: f"{statistics.median(values) / limit:.0%}" for name, values in rates.items()}
    print(f"{algo}: {count / 1e9:.2f} GFLOP an update, ", end="")
    show("Updates/s", rates, {"Of the limit": shares, "Start-up, s: cold, warm": start_ups})
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", default=".peers/bin/python", help="the Python that has peers/requirements.txt")
    parser.add_argument("--algos", nargs="+", choices=ALGORITHMS, default=ALGORITHMS)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--updates", type=int, default=200, help="per round")
    parser.add_argument("--json", type=Path, help="a file for every round's rates")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data = write_made_data(Path(folder, "made.hdf5"), 1_000_000)
        rates = {algo: measure(algo, data, args) for algo in args.algos}
    if args.json:
        args.json.write_text(json.dumps(rates))


if __name__ == "__main__":
    main()
