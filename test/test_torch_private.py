"""Private names of PyTorch, TorchRL and TensorDict are used in one module alone."""

import ast
import importlib
import inspect
import re

import pytest
import torch

from helpers import ROOT
from rlpipe import torch_private

LIBRARIES = ("torch", "torchrl", "tensordict")
# These use the private names of simulators, of pickle and of named tuples.
OTHERS = re.compile(r"envs/sims/|formats/io/pickles")
NAMED_TUPLES = {"_asdict", "_fields", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def foreign_names(trees):
    """Yield each private name that is imported from those libraries, or that is used and never defined."""
    nodes = [(path, node) for path, tree in trees.items() for node in ast.walk(tree)]
    defined = set(NAMED_TUPLES)
    for _, node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            defined.add(ast.unparse(node).removeprefix("self."))
    for path, node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
                if parts[0] in LIBRARIES and any(map(is_private, parts)):
                    yield f"{path}: {'.'.join(parts)}"
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            foreign = node.attr not in defined or ast.unparse(node).partition(".")[0] in LIBRARIES
            yield from [f"{path}: {node.attr}"] * (foreign and not OTHERS.search(path))


def sources():
    paths = sorted(set((ROOT / "rlpipe").rglob("*.py")) - {ROOT / "rlpipe/torch_private.py"})
    return {path.relative_to(ROOT).as_posix(): path.read_text() for path in paths}


@pytest.mark.heavy
def test_no_other_module_uses_a_private_name():
    trees = {path: ast.parse(text) for path, text in sources().items()}
    trees["DrawingBuffer's own"] = ast.parse("_generator = _only_gathers = _count_sample = None")
    assert sorted(set(foreign_names(trees))) == []


def test_the_search_finds_each_kind_of_use():
    planted = "from torch._guards import tracing\ntorch._C._aoti\nsampler._rng = None\nself._own = self._own"
    found = sorted(foreign_names({"a": ast.parse(planted)}))
    assert found == ["a: _C", "a: _aoti", "a: _rng", "a: torch._guards.tracing"]


def test_no_other_module_overrides_a_private_method():
    paths = [path for path in sources() if re.match("rlpipe/(buffers|networks|objectives|policies)/", path)]
    modules = [importlib.import_module(path.removesuffix(".py").replace("/", ".")) for path in paths]
    overridden = [
        f"{kind.__name__}.{name}"
        for module in modules
        for kind in vars(module).values()
        if inspect.isclass(kind) and kind.__module__ == module.__name__
        for base in kind.__mro__
        if base.__module__.partition(".")[0] in LIBRARIES
        for name in vars(kind).keys() & vars(base).keys()
        if is_private(name) and inspect.isfunction(vars(kind)[name])
    ]
    assert overridden == []


def test_the_compilers_names_exist_in_this_version():
    with torch_private.sharing_one_fake_mode():
        assert callable(torch._inductor.aot_compile) and callable(torch._inductor.compile)
    with pytest.raises(RuntimeError, match=r"absent\.so"):
        torch_private.load_library("absent.so")
    options = {"fallback_random": True, "cpp.min_chunk_size": 1}
    assert torch_private.known_inductor_options(options | {"a_later_option": 1}) == options
