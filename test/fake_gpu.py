"""A GPU that is really the CPU, to catch device mistakes on a machine that has none.

Memory that is made for the device, or moved there, is marked. Its tensors report that device, compute on the CPU, and
refuse what a real GPU refuses. Nothing here runs a GPU's kernels, its autocast, its compiler or a CUDA graph.
"""

import contextlib
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
# These take tensors of two devices.
MIXING = {"copy_", "_foreach_copy_", "__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as"}
INDEXING = {"__getitem__", "__setitem__"}
READING = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero"}


class FakeGPU(TorchFunctionMode):
    def __init__(self, kind):
        super().__init__()
        self.device = torch.device(kind, 0)
        self.capturing = False
        """Also refuse what a CUDA graph cannot hold: any CPU tensor, and any value that the host reads or sends."""
        self.calls = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__":
            return self._attribute(function, args[0])
        if name == "_parse_to":
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._moved(name, args[0], args[1:], kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        there = any(map(is_marked, tensors))
        if name in MIXING:
            self._refuse_in_a_graph(not all(map(is_marked, tensors)), name)
            return function(*args, **kwargs)
        if there:
            self._check(name, args, tensors)
        if isinstance(kwargs.get("device"), str | torch.device) and str(kwargs["device"]) != "meta":
            there, kwargs["device"] = torch.device(kwargs["device"]).type == self.device.type, CPU
            if name in ("tensor", "as_tensor", "asarray"):
                self._refuse_in_a_graph(there and not all(map(is_marked, tensors or [torch.empty(0)])), name)
                if tensors and is_marked(tensors[0]) == there:
                    return self._marked(function(*args, **kwargs), there)
                return self._marked(function(*args, **kwargs).clone(), there)
        self._refuse_in_a_graph(there and name == "new_tensor", name)
        return self._marked(function(*args, **kwargs), there)

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        answers = {"device": self.device, "is_cpu": False, f"is_{self.device.type}": True}
        return answers[name] if name in answers and is_marked(tensor) else getter(tensor)

    def _moved(self, name, tensor, args, kwargs):
        if name in ("cpu", "cuda"):
            device, dtype = torch.device(name), None
        elif args and isinstance(args[0], Tensor):
            device, dtype = self.device if is_marked(args[0]) else CPU, args[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **{key: kwargs[key] for key in kwargs.keys() - {"copy"}})
        there = is_marked(tensor) if device is None else device.type == self.device.type
        self._refuse_in_a_graph(there != is_marked(tensor), name)
        copy = there != is_marked(tensor) or kwargs.get("copy", False)
        return self._marked(tensor.to(dtype or tensor.dtype, copy=copy), there)

    def _check(self, name, args, tensors):
        self.calls += 1
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        self._refuse_in_a_graph(name in READING or not all(map(is_marked, tensors)), name)
        if name in INDEXING and is_marked(args[0]):  # indices may be on the CPU, and so may the values for a slice
            by_tensor = any(isinstance(each, Tensor) for each in tree_leaves(args[1]))
            tensors = [each for each in args[2:] if isinstance(each, Tensor) and by_tensor]
        elif name == "__setitem__":
            tensors = (
                [args[0]] if any(isinstance(each, Tensor) and is_marked(each) for each in tree_leaves(args[1])) else []
            )
        in_place = name.endswith("_") and not name.endswith("__") and tensors and not is_marked(tensors[0])
        if in_place or any(each.ndim and not is_marked(each) for each in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {self.device} and cpu")

    def _refuse_in_a_graph(self, touches_the_host, name):
        if self.capturing and touches_the_host:
            raise RuntimeError(f"a CUDA graph cannot hold {name}, which touches the host")

    def _marked(self, result, there):
        for tensor in tree_leaves(result) if there else ():
            if isinstance(tensor, Tensor):
                if self.device.type == "mps" and tensor.dtype == torch.float64:
                    raise TypeError("the MPS framework doesn't support float64")
                tensor.untyped_storage().on_the_gpu = True
        return result


def is_marked(tensor):
    return not tensor.is_meta and hasattr(tensor.untyped_storage(), "on_the_gpu")


@contextlib.contextmanager
def fake_gpu(kind="cuda", *, count=1, free_bytes=2**34, bf16=True):
    def answer(value):
        return lambda *_, **__: value

    both = {
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "set_rng_state": answer(None),
        "synchronize": answer(None),
    }
    cuda = {
        "is_available": answer(True),
        "device_count": answer(count),
        "current_device": answer(0),
        "mem_get_info": answer((free_bytes, 2**34)),
        "is_bf16_supported": answer(bf16),
        "is_current_stream_capturing": lambda: gpu.capturing,
        "device": lambda _: contextlib.nullcontext(),
    }
    with (
        mock.patch.multiple(getattr(torch, kind), **both, **(cuda if kind == "cuda" else {})),
        mock.patch.object(torch.backends.mps, "is_available", answer(kind == "mps")),
        mock.patch.object(Tensor, "pin_memory", Tensor.clone),
        FakeGPU(kind) as gpu,
    ):
        yield gpu
