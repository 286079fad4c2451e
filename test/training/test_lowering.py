"""The library that a CPU's update is compiled to, and the compile cache."""

import ctypes
import itertools
import os
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from helpers import ONE_PER_CLASS, Crash, learned, summary
from rlpipe import torch_private
from rlpipe.config.compose import compose
from rlpipe.threads import using_threads
from rlpipe.training.compile import cache, fusion, lowering, matmul, rewrites, without_gil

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


def layers(left, right, bias, gate):
    """Return products with each chain of operators that the kernel takes over, and with some that it must leave."""
    shared, changed = left @ right, left @ right
    bias.add_(1)
    return [
        torch.relu(left @ right + bias),
        torch.nn.functional.gelu(left @ right + bias),
        torch.ops.aten.threshold_backward(left @ right, gate, 0),
        torch.ops.aten.threshold_backward(left @ right, gate, 2),
        torch.add(left @ right, bias, alpha=3),
        torch.relu(shared) + shared,
        changed + bias,
    ]


def layer_inputs(rng, *batch):
    shapes = [(*batch, 13, 20), (*batch, 20, 70), (70,), (*batch, 13, 70)]
    return [torch.tensor(rng.integers(-4, 5, shape), dtype=torch.float32) for shape in shapes]


@pytest.mark.parametrize("batch", [(), (3,)])
def test_fusing_takes_the_operators_that_follow_a_product_and_changes_no_result(batch):
    inputs = layer_inputs(np.random.default_rng(0), *batch)
    graph = make_fx(layers)(*(each.clone() for each in inputs))
    fusion.fuse_matmuls(graph)
    counts = [graph.code.count(f"{name}.") for name in ("fused_matmul", "relu", "gelu", "threshold_backward")]
    assert counts == [7, 1, 0, 1]
    torch.testing.assert_close(graph(*(each.clone() for each in inputs)), layers(*inputs))


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux" or platform.machine() != "x86_64", reason="the kernel is for x86 Linux")
@pytest.mark.parametrize("lanes", [8, 16])
def test_the_matmul_kernel_is_exact_in_every_layout_and_width_of_vector(monkeypatch, tmp_path, lanes):
    monkeypatch.setattr(matmul, "FLAGS", (*matmul.FLAGS, f"-DLANES={lanes}"))
    matmul._build(tmp_path)
    kernel = ctypes.CDLL(str(tmp_path / "update.matmul")).aoti_torch_cpu_fused_matmul

    def fused(left, right, bias, activation, gate):
        capsules = torch_private.handles_of([each for each in (left, right, bias, gate) if each is not None])
        handles = (ctypes.c_void_p(without_gil._address(each, None)) for each in capsules)
        both, result = [next(handles), next(handles)], ctypes.c_void_p()
        bias, gate = (None if each is None else ctypes.byref(next(handles)) for each in (bias, gate))
        assert kernel(*both, bias, ctypes.c_int64(activation), gate, ctypes.byref(result)) == 0
        return torch_private.tensors_from([without_gil._capsule(result.value, None, None)])[0]

    rng = np.random.default_rng(lanes)
    for _ in range(150):
        left, right = factors(rng)
        (exact,) = exact_matmuls([left, right])
        bias = torch.tensor(rng.integers(-9, 9, exact.shape[-1]), dtype=torch.float32).expand_as(exact)
        gate = torch.tensor(rng.integers(-1, 2, exact.mT.shape), dtype=torch.float32).mT
        with using_threads(int(rng.integers(1, 4))):
            assert torch.equal(fused(left, right, None, matmul.NONE, None), exact)
            assert torch.equal(fused(left, right, bias, matmul.RELU, None), (exact + bias).relu())
            for layout in (gate, gate.contiguous()):
                assert torch.equal(fused(left, right, None, matmul.NONE, layout), exact * (gate > 0))
            smooth = torch.nn.functional.gelu((exact / 16).double()).float()
            torch.testing.assert_close(fused(left / 16, right, None, matmul.GELU, None), smooth, atol=1e-5, rtol=1e-6)
    assert fused(torch.full((2, 2), torch.nan), torch.ones(2, 2), None, matmul.RELU, None).isnan().all()


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux" or platform.machine() != "x86_64", reason="the kernel is for x86 Linux")
def test_a_library_calls_the_kernel_and_serves_several_threads_at_once(monkeypatch, tmp_path):
    monkeypatch.setattr(matmul, "is_faster", lambda: True)
    monkeypatch.setenv("RLPIPE_HOME", str(tmp_path))
    inputs = [layer_inputs(np.random.default_rng(seed)) for seed in range(2)]
    wanted = [[each.clone() for each in own] for own in inputs]
    graph = make_fx(layers)(*(each.clone() for each in inputs[0]))
    runs = [lowering.lower(graph, own, threaded=True) for own in inputs]
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda run, own: [run(own) for _ in range(50)], runs, inputs))
    torch.testing.assert_close(found, [[layers(*own) for _ in range(50)] for own in wanted], atol=1e-4, rtol=1e-5)
    (library,) = tmp_path.rglob("update.so")
    assert b"aoti_torch_cpu_fused_matmul" in library.read_bytes()


def test_lifted_numbers_leave_the_code_and_change_no_result():
    def arithmetic(number, values, counts):
        targets = [values.clone()]
        torch._foreach_lerp_(targets, [values.square()], number / 10)
        changed = [
            number * values + 1,
            (number - values).clamp(-number, number),
            values.masked_fill(values > number, 2),
        ]
        return [*targets, *changed, torch.where(values < 0, number, 1 - number), counts * 3, values.double() / 3]

    inputs, codes = [torch.linspace(-2, 2, 9), torch.arange(9) + 2**40], set()
    for number in (0.3, 0.99, 1.0):
        graph, constants = lowering._without_constants(make_fx(partial(arithmetic, number))(*inputs), inputs[0].device)
        torch.testing.assert_close(graph(*inputs, *constants), arithmetic(number, *inputs), rtol=2e-7, atol=0)
        codes.add(graph.code)
    assert len(codes) == 1


def test_inductor_gets_the_rewritten_graph(monkeypatch, tmp_path):
    def build(graph, inputs, options):
        raise Crash(graph.code)

    monkeypatch.setenv("RLPIPE_HOME", str(tmp_path))
    monkeypatch.setattr(torch._inductor, "aot_compile", build)
    monkeypatch.setattr(matmul, "is_faster", lambda: False)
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
    monkeypatch.setattr(matmul, "is_faster", lambda: False)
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
    monkeypatch.setattr(matmul, "is_faster", lambda: False)
    monkeypatch.setattr(torch._C._aoti, "AOTIModelContainerRunnerCpu", lambda *_: Skipped())
    return entries


class Skipped:
    def run(self, tensors):
        raise Crash


@pytest.mark.heavy
def test_a_library_serves_every_seed_length_and_hyperparameter_and_no_other_update(train, builds):
    def is_built_for(*overrides):
        before = len(builds)
        with pytest.raises(Crash):
            train("compile=true", "algo.hidden=[4]", *overrides, name=f"run{next(numbers)}")
        return len(builds) > before

    numbers = itertools.count()
    assert is_built_for()
    assert not any(map(is_built_for, ["seed=1", "train.steps=50", "log.every=3", "data.holdout=0.3"]))
    assert not is_built_for("algo.expectile=0.9", "algo.value_lr=0.1", "algo.discount=1", "algo.tau=0.1", "algo.beta=1")
    assert all(map(is_built_for, ["train.batch_size=8", "amp=bf16"]))


@pytest.mark.slow
@pytest.mark.parametrize("algo", ONE_PER_CLASS)
def test_no_algorithm_compiles_again_for_a_new_rate_discount_or_weight(train, monkeypatch, algo):
    def note(graph, inputs, **_):
        keys[-1].append(lowering._cache_key(lowering._without_constants(graph, inputs[0].device)[0], inputs))
        return lambda tensors: graph(*tensors)

    monkeypatch.setattr(lowering, "lower", note)
    settings, keys = compose([f"algo={algo}", "task=custom"]).algo, []
    changes = [f"algo.{name}={0.9 * value}" for name, value in settings.items() if type(value) is float]
    for number, overrides in enumerate([[], [each for each in changes if "dropout" not in each]]):
        keys.append([])
        train(f"algo={algo}", "compile=true", *overrides, name=str(number))
    assert keys[0] == keys[1] != []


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
