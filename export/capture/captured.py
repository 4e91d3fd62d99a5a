"""Capture: record one entry as a graph of ATen ops and lookups, over plain tensors.

The batch, each feature's number of ids, and any other axis that the model allows are dynamic.
The graph has no in-place op, no FBGEMM op and no table.
"""

import io
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import torch
from torch.export import Dim, ExportedProgram

from tierserve.common.errors import ExportError
from tierserve.export.capture.entries import Way
from tierserve.export.capture.graph import ModelGraph
from tierserve.export.capture.quiet import quiet
from tierserve.export.capture.tracing import Tracing
from tierserve.serving.folder.manifest import Feature
from tierserve.serving.runtime.engines import load_program

_ADVICE = (
    "A graph can't branch on or loop over the values in a tensor, nor hand them to NumPy. Use torch.where "
    "or a mask in place of `if`, and pad to a fixed length in place of .tolist() or a packed sequence."
)
_INTERFACE = "interface.json"


class Interface(msgspec.Struct, frozen=True):
    inputs: list[str]
    batched: list[str]
    features: list[Feature]
    outputs: list[str]


@dataclass
class Captured:
    program: ExportedProgram
    interface: Interface

    def graph(self) -> ModelGraph:
        return ModelGraph.of(self.program, self.interface.inputs, self.interface.batched)

    @property
    def has_sizes_from_data(self) -> bool:
        return any(node.meta.get("unbacked_bindings") for node in self.program.graph.nodes)

    def to_bytes(self) -> bytes:
        return saved(self.program, {_INTERFACE: msgspec.json.encode(self.interface).decode()})

    @classmethod
    def from_bytes(cls, data: bytes) -> "Captured":
        extra = {_INTERFACE: ""}
        with quiet():
            program = load_program(io.BytesIO(data), extra)
        return cls(program, msgspec.json.decode(extra[_INTERFACE], type=Interface))


def saved(program: ExportedProgram, extra: dict[str, str] | None = None) -> bytes:
    for module in program.graph_module.modules():
        for node in getattr(getattr(module, "graph", None), "nodes", ()):
            for key in ("stack_trace", "from_node"):  # they hold the paths of the user's files
                node.meta.pop(key, None)
    file = io.BytesIO()
    with quiet():
        torch.export.save(program, file, extra_files=extra)
    return file.getvalue()


class _Flat(torch.nn.Module):
    def __init__(self, way: Way, names: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.model = way.prepared.model
        self._call: Callable[..., tuple[torch.Tensor, ...]] = lambda tensors: _traced(
            way, dict(zip(names, tensors, strict=True)), outputs
        )

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self._call(tensors)


def _traced(way: Way, sample: dict[str, torch.Tensor], names: list[str]) -> tuple[torch.Tensor, ...]:
    for name in way.samples.batched[1:]:
        torch._check(sample[name].shape[0] == sample[way.samples.batched[0]].shape[0])
    for feature in way.signature.features:
        if feature.weighted:
            torch._check(
                sample[f"{feature.name}.weights"].shape[0] == sample[f"{feature.name}.values"].shape[0]
            )
    sizes = {"the batch size": sample[way.samples.batched[0]].shape[0]} if way.samples.batched else {}
    sizes |= {
        f"the number of ids in '{f.name}'": sample[f"{f.name}.values"].shape[0]
        for f in way.signature.features
    }
    stage = way.prepared.stage
    stage.tracing = Tracing({what: size for what, size in sizes.items() if isinstance(size, torch.SymInt)})
    try:
        with way.len_callers.symbolic(), stage.tracing.active():
            outputs = way.call(sample)
    finally:
        stage.tracing = None
    names[:] = outputs
    return tuple(outputs.values())


def capture(way: Way) -> Captured:
    sample = way.samples.for_capture()
    outputs: list[str] = []
    flat = _Flat(way, list(sample), outputs)

    def record(other_axes: object) -> ExportedProgram:
        shapes = tuple(
            {
                axis: other_axes if axis else Dim.DYNAMIC if name in way.samples.batched else Dim.AUTO
                for axis in range(t.dim())
            }
            for name, t in sample.items()
        )
        with (
            quiet(),
            torch.enable_grad(),
        ):  # without gradients, nn.Transformer takes a fused path that no engine has
            program = torch.export.export(
                flat, tuple(sample.values()), dynamic_shapes=(shapes,), strict=False
            )
            functional: ExportedProgram = program.run_decompositions({})
            return functional

    try:
        try:
            program = record(Dim.AUTO)
        except Exception:
            program = record(Dim.STATIC)
    except Exception as error:
        raise way.failure("can't be captured as a graph", error, _ADVICE) from error
    _check_deterministic(way, program)
    return Captured(program, Interface(list(sample), way.samples.batched, way.signature.features, outputs))


def _check_deterministic(way: Way, program: ExportedProgram) -> None:
    sample, runs = way.samples.for_capture(), []
    for seed in (1, 2):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            runs.append(way.run(sample))
    if all(
        first.tobytes() == second.tobytes()
        for first, second in zip(*(run.values() for run in runs), strict=True)
    ):
        return
    random = [
        n for n in program.graph.nodes if torch.Tag.nondeterministic_seeded in getattr(n.target, "tags", ())
    ]
    random = [node for node in random if False not in node.args[1:]]  # not a dropout that is turned off
    culprit = f" (it calls {random[0].target})" if random else ""
    raise ExportError(
        f"{way.title} is random in eval mode{culprit}: the same inputs give different outputs, so no "
        "export could be verified. A common cause is F.dropout(x, p) without training=self.training."
    )
