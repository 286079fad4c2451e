"""The library that a CPU's update is compiled to, and the compile cache."""

import ctypes
import itertools
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from helpers import Crash, learned, summary
from rlpipe.training.compile import cache, lowering, matmul, rewrites

SIZES = (1, 2, 6, 16, 17, 32, 33, 64, 70, 131)


def factors(rng):
    """Return two small whole-numbered matrices or batches, whose product is exact, in any of the usual layouts."""
    rows, columns, depth = *rng.choice(SIZES, 2), rng.choice([*SIZES, 512, 513])
    batch = [(), (3,)][rng.integers(2)]

    def matrix(height, width):
        layout = rng.integers(4)
        shape = [(height, width), (width, height), (height, width + 3), (height, width)][layout]
        values = torch.tensor(rng.integers(-4, 5, (*batch, *shape)), dtype=torch.float32)
        shared = values[:1].expand_as(values) if batch else values
        return [values, values.mT, values[..., :width], shared][layout]

    return matrix(rows, depth), matrix(depth, columns)


def matmuls(*tensors):
    return [left @ right for left, right in zip(tensors[::2], tensors[1::2], strict=True)]


def exact_matmuls(tensors):
    return [product.float() for product in matmuls(*(tensor.long() for tensor in tensors))]


def test_the_rewritten_gelu_and_its_slope_are_exact_within_rounding():
    def with_slope(values):
        return torch.nn.functional.gelu(values), torch.ops.aten.gelu_backward(torch.ones_like(values), values)

    values = torch.cat([torch.linspace(-12, 12, 10_001), torch.tensor([-50, 1e6, torch.nan])])
    graph = make_fx(with_slope, rewrites.FOR_CPU)(values)
    assert "gelu" not in graph.code
    for found, exact in zip(graph(values), with_slope(values.double()), strict=True):
        torch.testing.assert_close(found, exact.float(), atol=1e-6, rtol=4e-7, equal_nan=True)


def test_the_rewrites_give_the_same_numbers():
    rng = np.random.default_rng(0)
    tensors = [tensor for _ in range(40) for tensor in factors(rng)]
    graph = make_fx(matmuls, rewrites.FOR_CPU)(*tensors)
    assert "aten.sum" in graph.code
    torch.testing.assert_close(graph(*tensors), exact_matmuls(tensors), rtol=0, atol=0)


@pytest.mark.heavy
@pytest.mark.parametrize(("threads", "count"), [(3, 40), pytest.param(1, 120, marks=pytest.mark.slow)])
def test_the_library_calls_the_matmul_kernel_which_is_exact_in_every_layout(monkeypatch, tmp_path, threads, count):
    source = 'extern "C" { long kernel_calls; }\n' + matmul.SOURCE.read_text()
    (tmp_path / "counting.cpp").write_text(source.replace("return 0;", "return kernel_calls++, 0;"))
    monkeypatch.setattr(matmul, "SOURCE", tmp_path / "counting.cpp")
    monkeypatch.setattr(matmul, "is_faster", lambda: True)
    monkeypatch.setattr(rewrites, "FOR_CPU", {})
    monkeypatch.setenv("RLPIPE_HOME", str(tmp_path))
    rng = np.random.default_rng(threads)
    tensors = [tensor for _ in range(count) for tensor in factors(rng)]
    tensors += [tensor.double() for tensor in factors(rng)]
    torch.set_num_threads(threads)
    try:
        lowered = lowering.lower(make_fx(matmuls)(*tensors), tensors)
        found = lowered(tensors)
    finally:
        torch.set_num_threads(1)
    assert [each.float().tolist() for each in found] == [each.tolist() for each in exact_matmuls(tensors)]
    (library,) = tmp_path.rglob("update.so")
    # Inductor inlines some matmuls with a vector, and BLAS takes the deep ones.
    assert count / 2 < ctypes.c_long.in_dll(ctypes.CDLL(str(library)), "kernel_calls").value <= count


def test_inductor_gets_the_rewritten_graph(monkeypatch, tmp_path):
    def build(graph, inputs, options):
        raise Crash(graph.code)

    monkeypatch.setenv("RLPIPE_HOME", str(tmp_path))
    monkeypatch.setattr(torch._inductor, "aot_compile", build)
    value_head = [torch.ones(4, 3), torch.ones(1, 3), torch.ones(1)]
    with pytest.raises(Crash, match=r"aten\.sum") as caught:
        lowering.lower(make_fx(lambda *each: torch.nn.functional.linear(*each))(*value_head), value_head)
    assert "mm" not in str(caught.value)


@pytest.mark.slow
def test_a_library_finds_the_operators_that_it_calls_by_name():
    matrix = [torch.tensor([[2.0, 0.0], [0.0, 4.0]])]
    (found,) = lowering.lower(make_fx(lambda values: [torch.matrix_exp(values)])(*matrix), matrix)(matrix)
    torch.testing.assert_close(found, torch.tensor([2.0, 4.0]).exp().diag())


def test_a_damaged_library_is_built_again(monkeypatch, tmp_path, caplog):
    def doubled():
        values = [torch.arange(3.0)]
        return lowering.lower(make_fx(lambda each: [2 * each])(*values), values)(values)[0].tolist()

    def build(graph, inputs, options):
        (library := Path(options["aot_inductor.output_path"])).parent.mkdir()
        library.write_bytes(b"whole")

    def load(path, _):
        assert Path(path).read_bytes() == b"whole"
        return SimpleNamespace(run=lambda tensors: [2 * tensors[0]])

    monkeypatch.setenv("RLPIPE_HOME", str(tmp_path))
    monkeypatch.setattr(torch._inductor, "aot_compile", build)
    monkeypatch.setattr(torch._C._aoti, "AOTIModelContainerRunnerCpu", load)
    assert doubled() == doubled() == [0, 2, 4]
    (library,) = tmp_path.rglob("update.so")
    for damage in (b"", b"who", b"whale", None):
        library.unlink() if damage is None else library.write_bytes(damage)
        assert doubled() == [0, 2, 4]
    assert (caplog.text.count("Compiling"), caplog.text.count("is built again")) == (5, 4)


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """Record where libraries would be built, without the compiler."""
    entries = []

    def build(*arguments):
        entries.append(arguments[-1])

    monkeypatch.setenv("RLPIPE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(lowering, "_build", build)
    monkeypatch.setattr(torch._C._aoti, "AOTIModelContainerRunnerCpu", lambda *_: Skipped())
    return entries


class Skipped:
    def run(self, tensors):
        raise Crash


@pytest.mark.heavy
def test_a_library_serves_every_seed_and_length_of_run_and_no_other_update(train, builds):
    def is_built_for(*overrides):
        before = len(builds)
        with pytest.raises(Crash):
            train("compile=true", "algo.hidden=[4]", *overrides, name=f"run{next(numbers)}")
        return len(builds) > before

    numbers = itertools.count()
    assert is_built_for()
    assert not any(map(is_built_for, ["seed=1", "train.steps=50", "log.every=3", "data.holdout=0.3"]))
    assert all(map(is_built_for, ["algo.expectile=0.9", "algo.value_lr=0.1", "train.batch_size=8", "amp=bf16"]))


@pytest.mark.heavy
def test_a_cache_that_cannot_be_written_costs_only_time(train, builds, tmp_path, caplog):
    (tmp_path / "home").write_text("a file")
    with pytest.raises(Crash):
        train("compile=true", "algo=bc")
    assert "cannot be cached" in caplog.text
    assert not builds[0].exists()


def test_the_cache_drops_what_was_used_longest_ago(monkeypatch, tmp_path):
    def use(key):
        with cache.entry(key, lambda folder: (folder / "update.so").write_bytes(bytes(1000))) as folder:
            for each in folder.parent.iterdir():
                os.utime(each, (each.stat().st_mtime - 10,) * 2)
            return sorted(each.name for each in folder.parent.iterdir() if each.is_dir())

    monkeypatch.setenv("RLPIPE_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "MOST_BYTES", 2500)
    assert ["".join(use(key)) for key in "abacd"] == ["a", "ab", "ab", "ac", "cd"]
    monkeypatch.setattr(cache, "MOST_BYTES", 1)
    assert use("e") == ["e"]
    assert len(list(tmp_path.rglob("*.lock"))) == 1


@pytest.mark.heavy
@pytest.mark.parametrize("inductor", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_plain_torch_compile_serves_where_the_cache_cannot(train, monkeypatch, caplog, inductor):
    if not inductor:
        compile = torch.compile
        monkeypatch.setattr(
            torch, "compile", lambda function, options, **rest: compile(function, backend="eager", **rest)
        )
    monkeypatch.delattr(torch._inductor, "aot_compile")
    options = ("algo=td3_bc", "algo.hidden=[4]")
    folder = train(*options, "compile=true")
    assert summary(folder)["compiled"]
    assert caplog.text.count("Using plain torch.compile") == 1
    torch.testing.assert_close(learned(folder), learned(train(*options, name="eager")), rtol=1e-4, atol=5e-5)
