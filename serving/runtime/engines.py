"""What can run a graph step. torch is imported only by the engines that need it."""

import io
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from tierserve.serving.folder.manifest import Engine

Run = Callable[[Sequence[Any]], Sequence[Any]]
_LOADING = threading.Lock()  # torch's deserializer is a global


def load_engine(engine: Engine, data: bytes, device: Any, threads: int) -> Run:
    """With no `device` it maps NumPy arrays to NumPy arrays; with one, torch tensors that lie there.

    ONNX is for steps on the CPU alone.
    """
    if engine in ("onnx", "onnx-int8"):
        return _onnx(data, threads)
    import torch

    torch.set_num_threads(threads)
    with warnings.catch_warnings(action="ignore"):
        module = _MODULES[engine](io.BytesIO(data), device or torch.device("cpu"))

    def on_tensors(inputs: Sequence[Any]) -> Sequence[Any]:
        with torch.inference_mode():
            outputs: Sequence[Any] = module(*inputs)
        return outputs

    def on_arrays(inputs: Sequence[Any]) -> Sequence[Any]:
        return [output.detach().numpy() for output in on_tensors([torch.from_numpy(a) for a in inputs])]

    return on_arrays if device is None else on_tensors


def load_program(file: io.BytesIO, extra_files: dict[str, Any] | None = None) -> Any:
    import torch

    with _LOADING:
        return torch.export.load(file, extra_files=extra_files)


def _program(file: io.BytesIO, device: Any) -> Callable[..., Any]:
    from torch.export.passes import move_to_device_pass

    program = load_program(file)
    if device.type != "cpu":
        program = move_to_device_pass(program, device)
        for module in program.graph_module.modules():  # the pass edits the graphs, but not their code
            module.recompile()
    # The bare graph, with its weights first. Requests are checked before they get here, and the
    # guards of `program.module()` cost more than a small model does.
    stored = {**program.state_dict, **program.constants}
    weights = [stored[spec.target] for spec in program.graph_signature.input_specs if spec.target]
    forward = program.graph_module.forward
    return lambda *inputs: forward(*weights, *inputs)


def _script(file: io.BytesIO, device: Any) -> Callable[..., Any]:
    import torch

    module = torch.jit.load(file, map_location=device)

    def run(*inputs: Any) -> Any:
        # On a GPU the optimizer would compile fused kernels for new sizes while requests wait.
        with torch.jit.optimized_execution(device.type == "cpu"):  # type: ignore[attr-defined]
            return module(device, *inputs)

    return run


_MODULES = {"torch": _program, "torchscript": _script}


def _onnx(data: bytes, threads: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # a failed run raises, and its request is told
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the cores are shared
    session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]
    outputs = [output.name for output in session.get_outputs()]
    run = getattr(session, "_sess", session).run  # the wrapper's own checks cost as much as a small layer
    return lambda inputs: run(outputs, dict(zip(names, inputs, strict=True)), None)
