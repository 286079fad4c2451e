"""Run the GPU tests and benchmarks on a machine that has PyTorch, torchvision and NumPy, but no network.

First run `gather` with the Python of `make setup`. Then copy the checkout, with its folder .gpu-wheels, to that
machine, and run `test` and `bench` there. Further arguments go to pytest or to the benchmark.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / ".gpu-wheels"
MOST_BYTES = 60 * 2**20
WANTED = ("rlpipe", "pytest", "pytest-xdist", "hypothesis")
# PyTorch's installation brings the first five, and no GPU test needs the others.
LEFT_OUT = {"torch", "torchvision", "numpy", "pillow", "fsspec", "av", "pyarrow", "hf-xet", "pyopengl"}


def needed() -> dict[str, str]:
    """Return the installed version of everything that `WANTED` depends on."""
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    versions, waiting = {}, [Requirement(name) for name in WANTED]
    while waiting:
        wanted = waiting.pop()
        if (name := canonicalize_name(wanted.name)) not in LEFT_OUT:
            versions[name] = metadata.version(name)
            for each in map(Requirement, metadata.requires(name) or ()):
                if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in ("", *wanted.extras)):
                    waiting += [each] * (canonicalize_name(each.name) not in versions)
    return {name: version for name, version in versions.items() if name != "rlpipe"}


def gather(python: str) -> None:
    shutil.rmtree(WHEELS, ignore_errors=True)
    pins = {name: f"{name}=={version}" for name, version in needed().items()}
    pip = [sys.executable, "-m", "pip", "--quiet"]
    source_only = pins.pop("antlr4-python3-runtime")
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", WHEELS, source_only], check=True)
    platforms = [f"--platform=manylinux{glibc}_x86_64" for glibc in ("2014", *(f"_2_{n}" for n in range(17, 35)))]
    download = [*pip, "download", "--no-deps", "--only-binary=:all:", f"--python-version={python}", *platforms]
    subprocess.run([*download, "--dest", WHEELS, *pins.values()], check=True)
    size = sum(wheel.stat().st_size for wheel in WHEELS.iterdir())
    print(f"{WHEELS.name} holds {len(pins) + 1} wheels, {size / 2**20:.1f} MiB")
    if size > MOST_BYTES:
        sys.exit(f"That is more than {MOST_BYTES // 2**20} MiB")


def run(*arguments: str, **variables: str) -> None:
    """Run Python with the wheels unpacked on its path, which leaves the machine's own packages as they are."""
    if not (wheels := list(WHEELS.glob("*.whl"))):
        sys.exit(f"{WHEELS} holds no wheels. Run `gather` on a machine with a network")
    with tempfile.TemporaryDirectory() as packages:
        for wheel in wheels:
            zipfile.ZipFile(wheel).extractall(packages)
        variables |= {"PYTHONPATH": f"{ROOT}{os.pathsep}{packages}", "RLPIPE_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        sys.exit(subprocess.run([sys.executable, *arguments], cwd=ROOT, env=os.environ | variables).returncode)


def test(rehearse: bool, others: list[str]) -> None:
    # Other files of tests import packages that were left out.
    files = [str(path) for path in sorted(ROOT.glob("test/**/test_*.py")) if _has_gpu_tests(path)]
    workers = max(1, min(12, (os.cpu_count() or 1) - 1))
    pytest = ["-m", "pytest", "-q", "-n", str(workers), "--dist=worksteal", *files]
    if rehearse:
        run(*pytest, "-m", "gpu_twin and not slow", *others)
    run(*pytest, "-m", "gpu and not slow", *others, RLPIPE_TEST_GPU="1")


def _has_gpu_tests(path: Path) -> bool:
    return bool(re.search(r"def test\w+\([^)]*\bdevice\b", path.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("step", choices=["gather", "test", "bench"])
    parser.add_argument("--python", default="3.12", help="for gather: the other machine's version of Python")
    parser.add_argument("--rehearse", action="store_true", help="run the same tests or benchmarks on the CPU")
    given, others = parser.parse_known_args()
    if given.step == "gather":
        gather(given.python)
    elif given.step == "test":
        test(given.rehearse, others)
    else:
        run("benchmarks/gpu_speed.py", *["--rehearse"] * given.rehearse, *others)


if __name__ == "__main__":
    main()
