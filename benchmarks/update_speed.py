"""Updates per second on a CPU: rlpipe against JAX, TorchRL and d3rlpy, in interleaved rounds.

Each is a process of its own, with every core and the sizes in `peers/contender.py`. Sampling is included.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch
from made_data import made_data, write_made_data
from peers.contender import WORK
from processes import PEERS, Contender
from rounds import Loop, machine, race, ratio, rounded, show, table

import rlpipe
from rlpipe.training.compile import matmul
from rlpipe.training.update_cost import matmul_operations

OURS, LIMIT = "rlpipe", "Matmul limit"
# Which of the two is faster depends on the algorithm and on the processor.
XLA_FLAGS = {
    "JAX": "--xla_cpu_prefer_vector_width=512",
    "JAX, without YNNPACK": "--xla_cpu_experimental_ynn_fusion_type=",
}
ROUND_OPERATIONS = 5e10


def commands(algo: str, data: Path, peers_python: str) -> dict[str, list[str]]:
    def peer(tool: str, *flags: str) -> list[str]:
        return [peers_python, str(PEERS / f"with_{tool}.py"), algo, str(data), *flags]

    work = WORK[algo]
    ours = [sys.executable, str(PEERS / "with_rlpipe.py"), f"algo={algo}", f"data.path={data}"]
    ours += [f"algo.hidden={list(work.hidden)}", f"train.batch_size={work.batch_size}"]
    ours += [f"algo.{name}={value}" for name, value in work.changes.items()]
    found = {name: peer("jax", f"--xla-flags={flags}") for name, flags in XLA_FLAGS.items()}
    found |= {OURS: [*ours, "compile=true"], f"{OURS}, eager": [*ours, "compile=false"]}
    if algo in ("iql", "td3_bc"):
        found |= {"TorchRL, eager": peer("torchrl"), "TorchRL, compiled": peer("torchrl", "--compiled")}
        found["d3rlpy"] = peer("d3rlpy")
    if algo == "iql" and matmul.is_faster():
        found[f"{OURS}, without its matmul kernel"] = [*found[OURS], "--without-kernel"]
    if algo == "iql" and (torch.cpu._is_amx_tile_supported() or torch.cpu._is_avx512_bf16_supported()):
        found[f"{OURS}, bf16"] = [*ours, "compile=true", "amp=bf16"]
    return found


def operations(algo: str) -> float:
    """Count the floating-point operations in the matrix products of an average update."""
    work, data = WORK[algo], made_data(1000)
    objective = rlpipe.make_objective(algo, rlpipe.load(data), hidden=work.hidden, **work.changes)
    buffer = rlpipe.load(data, work.batch_size, windows=objective.windows)
    batch = buffer.with_goals(buffer.sample(), objective.goals)
    return matmul_operations(objective, dict(batch.items(include_nested=True, leaves_only=True)))


def matmul_limit(operations: float, count: int) -> Loop:
    """Return a loop that makes as many operations in large square products, with the faster of PyTorch's libraries."""
    square = torch.randn(size := 1024, size)

    def repeating(product: Callable[[], object]) -> Loop:
        return lambda updates: [product() is None for _ in range(round(updates * operations / (2 * size**3)))]

    loops = {"BLAS": repeating(lambda: square @ square)}
    if torch.backends.mkldnn.is_available():
        loops["oneDNN"] = repeating(lambda: torch.ops.mkldnn._linear_pointwise(square, square, None, "none", [], ""))
    rates = race(loops, rounds=3, count=count)
    return loops[max(loops, key=lambda name: statistics.median(rates[name]))]


def measure(algo: str, data: Path, args: argparse.Namespace) -> dict[str, Any]:
    start_ups: dict[str, str] = {}
    loops: dict[str, Loop] = {}
    count = 2 * round(ROUND_OPERATIONS / (each := operations(algo)) / 2)  # even, since some actors skip every other
    with ExitStack() as exits:
        for number, (name, command) in enumerate(commands(algo, data, args.peers).items()):
            caches = data.with_name(f"{algo}-{number}")
            with closing(Contender(command, caches)) as cold:
                pass
            loops[name] = warm = exits.enter_context(closing(Contender(command, caches)))
            start_ups[name] = f"{cold.start_up:.0f}, {warm.start_up:.0f}"
        rates = race(loops | {LIMIT: matmul_limit(each, count)}, rounds=args.rounds, count=count)
    print(f"{WORK[algo].title}, ", end="")
    show("Updates/s", rates, {"Start-up, s: cold, warm": start_ups})
    return {"operations": each, "rates": rates, "start_ups": start_ups}


def summarise(measured: dict[str, Any]) -> None:
    """Print one row for each algorithm, with its fastest peer."""
    header = ["", "GFLOP", OURS, "Fastest peer", "Speed-up", "Share of the limit", "Start-up, s", "The peer's start-up"]
    rows = []
    for algo, found in measured.items():
        rates, starts = found["rates"], found["start_ups"]
        medians = {name: statistics.median(values) for name, values in rates.items()}
        peer = max((name for name in rates if not name.startswith((OURS, LIMIT))), key=medians.__getitem__)
        speeds = [rounded(medians[OURS]), f"{peer}: {rounded(medians[peer])}"]
        ratios = [f"{ratio(rates[OURS], rates[peer]):.2f}", f"{ratio(rates[OURS], rates[LIMIT]):.0%}"]
        rows.append(
            [WORK[algo].title, f"{found['operations'] / 1e9:.2f}", *speeds, *ratios, starts[OURS], starts[peer]]
        )
    print(f"Updates per second on {machine()}\n", table(header, rows), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", default=".peers/bin/python", help="the Python that has peers/requirements.txt")
    parser.add_argument("--algos", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--json", type=Path, help="a file for every round's rates")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data = write_made_data(Path(folder, "made.hdf5"), 1_000_000)
        measured = {algo: measure(algo, data, args) for algo in args.algos}
    summarise(measured)
    if args.json:
        args.json.write_text(json.dumps({"machine": machine(), "algorithms": measured}))


if __name__ == "__main__":
    main()
