"""Every use of a private name of PyTorch, TorchRL or TensorDict. Check this module first when one of them is upgraded.

The compiler's names are looked up only when they are called, so that losing one costs speed and nothing else.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_map as tree_map
from torchrl.data import TensorDictReplayBuffer
from torchrl.data.replay_buffers.samplers import prioritized
from torchrl.data.replay_buffers.utils import pin_memory_output
from torchrl.objectives.common import _updater_check_forward_prehook

# Operators on lists of tensors, as in torch.optim

foreach_add_ = torch._foreach_add_
foreach_addcmul_ = torch._foreach_addcmul_
foreach_copy_ = torch._foreach_copy_
foreach_div = torch._foreach_div
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
foreach_sqrt = torch._foreach_sqrt
foreach_sub_ = torch._foreach_sub_
FOREACH_NORM_OPERATOR = torch.ops.aten._foreach_norm.Scalar
FOREACH_LERP_OPERATOR = torch.ops.aten._foreach_lerp_.Scalar
FOREACH_SUB_OPERATOR = torch.ops.aten._foreach_sub.List
FOREACH_MUL_OPERATOR = torch.ops.aten._foreach_mul.Scalar
FOREACH_ADD_OPERATOR = torch.ops.aten._foreach_add_.List
FOREACH_PREFIX = "_foreach_"


# Modules, operators and tensors

UNSAFE_VIEW_OPERATOR = torch.ops.aten._unsafe_view.default


def has_python_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def mutates(operator: Any) -> bool:
    """Tell whether an operator, or one of its overloads, changes an argument."""
    schema = getattr(operator, "_schema", None)
    return schema.is_mutable if schema else getattr(operator, "__name__", "").endswith("_")


def is_mapped(tensor: Tensor) -> bool:
    """Tell whether the tensor is inside `vmap`."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def overload_with_generator(operator: Any) -> Any:
    """Return the form of a random operator that takes a generator, or None."""
    for name in (operator._overloadname, f"{operator._overloadname}_generator", "generator"):
        overload = getattr(operator.overloadpacket, name, None)
        if overload and any(each.name == "generator" for each in overload._schema.arguments):
            return overload
    return None


def traceable_all_reduce(tensor: Tensor, group_name: str) -> Tensor:
    """Sum over the ranks, with operators that a graph can hold."""
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_reduce(tensor, "sum", group_name))


# The compiler


def sharing_one_fake_mode() -> AbstractContextManager[Any]:
    """Speed up `make_fx`. It otherwise builds a fake mode for every value, which takes over half of its time."""
    from torch._guards import TracingContext, tracing
    from torch._subclasses import FakeTensorMode

    return tracing(TracingContext(FakeTensorMode(allow_fallback_kernels=True)))


def known_inductor_options(options: dict[str, Any]) -> dict[str, Any]:
    """Leave out the options that this version of PyTorch does not have yet."""
    from torch._inductor import list_options

    known = set(list_options())
    return {name: value for name, value in options.items() if name in known}


def inductor_compile(graph: GraphModule, inputs: list[Tensor], options: dict[str, Any]) -> Callable[..., Any]:
    return torch._inductor.compile(graph, [*inputs], known_inductor_options(options))


def build_library(graph: GraphModule, inputs: list[Tensor], options: dict[str, Any]) -> None:
    """Compile the graph into a shared library, with AOTInductor."""
    torch._inductor.aot_compile(graph, tuple(inputs), options=known_inductor_options(options))


def load_library(path: str) -> Callable[[list[Tensor]], Any]:
    return torch._C._aoti.AOTIModelContainerRunnerCpu(path, 1).run


def handles_of(tensors: list[Tensor]) -> list[Any]:
    """Return capsules with new handles of the tensors, for AOTInductor's C interface."""
    return torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors(tensors)


def tensors_from(handles: list[Any]) -> list[Tensor]:
    return torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs(handles)


# TorchRL and TensorDict

unchecked_tensordict = TensorDict._new_unsafe


class DrawingBuffer(TensorDictReplayBuffer):
    """A replay buffer whose subclass decides which rows a sample has."""

    def _draw_rows(self, batch_size: int) -> tuple[Tensor, dict[str, Any]]:
        """Return the rows' numbers, and the sampler's info."""
        raise NotImplementedError

    def _set_first_priorities(self) -> None:
        raise NotImplementedError

    def _generator(self) -> torch.Generator | None:
        return self._rng

    def _only_gathers(self, size: int) -> bool:
        """Tell whether a sample of this size would be drawn and gathered, with nothing else done to it."""
        extras = self._transform or self._prefetch or self._pin_memory or self._service_shutdown
        return self._batch_size in (None, size) and not extras

    def _count_sample(self, size: int) -> None:
        self._increment_counter("_sample_call_count_value", 1)
        self._increment_counter("_sampled_item_count_value", size)

    def _initialize_prioritized_sampler(self) -> None:
        self._set_first_priorities()

    @pin_memory_output
    def _sample(self, batch_size: int) -> tuple[TensorDict, dict[str, Any]]:
        with self._replay_lock:
            rows, info = self._draw_rows(batch_size)
        sample = self._sampler._set_sample_names(self._storage.get(rows))
        return (self._transform(sample) if len(self._transform) else sample), info | {"index": rows}


class EmptiedThroughSet:
    """Makes a read-only storage refuse `buffer.empty()` as it refuses `set`."""

    set: Callable[..., Any]

    def _empty(self) -> None:
        self.set()


def collated(buffer: Any, items: Any) -> Any:
    """Join items of a buffer's storage as its samples are joined."""
    return buffer._collate_fn(items)


def oldest_position(buffer: Any) -> int:
    """Return the place in a buffer's storage of its oldest step. It is past 0 once the writer has gone round."""
    return int(getattr(buffer.writer, "_cursor", 0)) if buffer.storage._is_full else 0


def declare_targets_updated(loss: Any) -> None:
    """Remove a `LossModule`'s hook that warns if nothing moves its targets. It would keep the update from compiling."""
    for key, hook in list(loss._forward_pre_hooks.items()):
        if hook is _updater_check_forward_prehook:
            del loss._forward_pre_hooks[key]
    loss._has_update_associated.update(dict.fromkeys(loss._has_update_associated, True))


def gymnasium_env_in(wrapper: Any) -> Any:
    """Return the environment inside TorchRL's `GymEnv` or `GymWrapper`."""
    return wrapper._env


@contextmanager
def drawing_with(generator: torch.Generator | None, *owners: Any) -> Iterator[None]:
    """Make TorchRL's samplers and storages draw with a generator. None means PyTorch's global one."""
    before = [owner._rng for owner in owners]
    for owner in owners:
        owner._rng = generator
    try:
        yield
    finally:
        for owner, own in zip(owners, before, strict=True):
            owner._rng = own


def supply_segment_trees(sum_tree: type, min_tree: type) -> None:
    """Give TorchRL's prioritised samplers these trees, if its own did not load. Those are built for one PyTorch."""
    if prioritized.SumSegmentTreeFp32 is None:
        for suffix, dtype in (("Fp32", "float32"), ("Fp64", "float64")):
            setattr(prioritized, f"SumSegmentTree{suffix}", partial(sum_tree, dtype=dtype))
            setattr(prioritized, f"MinSegmentTree{suffix}", partial(min_tree, dtype=dtype))
