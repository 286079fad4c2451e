"""Write a policy as a file that runs without rlpipe: ONNX, or a `torch.export` program."""

import io
import json
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torch.export import Dim, ExportedProgram

from rlpipe import schema
from rlpipe.errors import RlpipeError, import_extra
from rlpipe.files import atomic
from rlpipe.policies.policy import Policy
from rlpipe.policies.profile import Profile
from rlpipe.policies.standalone import PlainModulePolicy, Standalone

FORMAT = 1

_TOLERANCE = 1e-4
_DENOISING_TOLERANCE = 1e-2  # each denoising step can amplify the rounding of those before it
_LARGEST_ONNX = 2**31  # protobuf's limit on one message

Metadata = dict[str, Any]
Runner = Callable[..., Tensor]


def export(
    policy: TensorDictModuleBase, target: Path, profile: Profile | None = None, **facts: Any
) -> tuple[Metadata, float]:
    """Write the format that `target`'s suffix names. Return its metadata, with `facts`, and its largest error.

    A module that is not a `Policy` needs `profile`, which says what its inputs are.
    """
    if target.suffix not in _KINDS:
        raise RlpipeError(f"{target} must end in .onnx, or in .pt2 for a torch.export program")
    write, open_again = _KINDS[target.suffix]
    if not isinstance(policy, Policy):
        if profile is None:
            raise RlpipeError(f"a {type(policy).__name__} cannot be exported without the profile of its data")
        policy = PlainModulePolicy(profile, policy)
    module = Standalone(policy).eval()
    with _explained("it fails on a batch of observations alone"), torch.no_grad():
        metadata = {"rlpipe_format": FORMAT, **facts, **module.describe()}
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic(target) as partial, _quiet(), torch.no_grad():
            partial.touch()  # an unwritable target fails before the slow export
            partial.write_bytes(write(module, metadata))
            return metadata, _difference(open_again(partial), module)
    except OSError as error:
        raise RlpipeError(f"cannot write {target}: {error.strerror}") from error


def _traced(module: Standalone) -> ExportedProgram:
    examples = module.examples(2)  # a batch of 1 would be taken for a constant
    batch = {0: Dim("batch", min=1)}
    with _explained("torch.export cannot trace it"):
        program = torch.export.export(module, examples, dynamic_shapes=((batch,) * len(examples),), strict=False)
    for graph_module in program.graph_module.modules():
        for node in graph_module.graph.nodes:
            node.meta.pop("stack_trace", None)  # it names files of this machine
    return program


def _as_program(module: Standalone, metadata: Metadata) -> bytes:
    torch.export.save(_traced(module), file := io.BytesIO(), extra_files={"metadata.json": json.dumps(metadata)})
    return file.getvalue()


def _open_program(path: Path) -> Runner:
    with path.open("rb") as file:
        return torch.export.load(file).module()


def _as_onnx(module: Standalone, metadata: Metadata) -> bytes:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or else onnxruntime reports to its makers
    for name in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(name, "onnx")
    if sum(weight.nbytes for weight in module.parameters()) >= _LARGEST_ONNX:
        raise RlpipeError("one ONNX file holds at most 2 GiB, and this policy is larger. Export it as .pt2")
    traced, names = _traced(module), module.names
    with _explained("ONNX cannot express it. Export it as .pt2"):
        program = torch.onnx.export(
            traced, input_names=names, output_names=[schema.ACTION], opset_version=18, verbose=False
        )
    assert program is not None
    shape: Any = program.model.graph.inputs[0].shape
    program.rename_axes({shape[0]: "batch"})
    import_extra("onnxscript.ir.passes.common", "onnx").ClearMetadataAndDocStringPass()(program.model)
    program.model.metadata_props.update({name: json.dumps(value) for name, value in metadata.items()})
    return program.model_proto.SerializeToString()


def _open_onnx(path: Path) -> Runner:
    session = import_extra("onnxruntime", "onnx").InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*tensors: Tensor) -> Tensor:
        inputs = {each.name: tensor.numpy() for each, tensor in zip(session.get_inputs(), tensors, strict=True)}
        return torch.from_numpy(session.run(None, inputs)[0])

    return run


_KINDS = {".onnx": (_as_onnx, _open_onnx), ".pt2": (_as_program, _open_program)}


def _difference(run: Runner, module: Standalone) -> float:
    """Return the largest difference from the policy. Like float32's rounding, the tolerance grows with the bounds."""
    batches = [module.examples(count) for count in (1, 4)]
    differences = torch.cat([(run(*batch) - module.expected(batch)).abs() for batch in batches])
    low, high = module.policy.module.action_low, module.policy.module.action_high
    scale = 1 if low is None else torch.maximum(-low, high).clamp(min=1)
    if not (differences <= scale * (_DENOISING_TOLERANCE if module.spec.noise_shape else _TOLERANCE)).all():
        raise RlpipeError(f"the exported actions are up to {differences.max():.2g} from the policy's. Nothing is kept")
    return differences.max().item()


@contextmanager
def _explained(problem: str) -> Iterator[None]:
    """Report a failure of a user's own network, or of the exporters on it, as a mistake."""
    try:
        yield
    except (RlpipeError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise RlpipeError(f"this policy cannot be exported: {problem} ({type(error).__name__}: {cause})") from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporters' warnings. They are for their own developers, and the result is checked."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
