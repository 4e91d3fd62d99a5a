"""Capture: record one entry as a graph of ATen ops and lookups, over plain tensors.

The batch, each feature's number of ids, and any other axis that the model allows are dynamic.
The graph has no in-place op, no FBGEMM op and no table.
"""

from collections.abc import Callable

import torch
from torch.export import Dim, ExportedProgram

from tierserve.common.errors import ExportError
from tierserve.export.capture.captured import Captured, Interface
from tierserve.export.capture.entry_point import EntryPoint
from tierserve.export.capture.tracing import Tracing
from tierserve.export.patches.quiet import quiet

_ADVICE = (
    "A graph can't branch on or loop over the values in a tensor, nor hand them to NumPy. Use torch.where "
    "or a mask in place of `if`, and pad to a fixed length in place of .tolist() or a packed sequence."
)


class _Flat(torch.nn.Module):
    def __init__(self, entry_point: EntryPoint, names: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.model = entry_point.prepared.model
        self._call: Callable[..., tuple[torch.Tensor, ...]] = lambda tensors: _traced(
            entry_point, dict(zip(names, tensors, strict=True)), outputs
        )

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self._call(tensors)


def _traced(
    entry_point: EntryPoint, sample: dict[str, torch.Tensor], names: list[str]
) -> tuple[torch.Tensor, ...]:
    for name in entry_point.samples.batched[1:]:
        torch._check(sample[name].shape[0] == sample[entry_point.samples.batched[0]].shape[0])
    for feature in entry_point.signature.features:
        if feature.weighted:
            torch._check(
                sample[f"{feature.name}.weights"].shape[0] == sample[f"{feature.name}.values"].shape[0]
            )
    sizes = (
        {"the batch size": sample[entry_point.samples.batched[0]].shape[0]}
        if entry_point.samples.batched
        else {}
    )
    sizes |= {
        f"the number of ids in '{f.name}'": sample[f"{f.name}.values"].shape[0]
        for f in entry_point.signature.features
    }
    stage = entry_point.prepared.lookups
    stage.tracing = Tracing({what: size for what, size in sizes.items() if isinstance(size, torch.SymInt)})
    try:
        with entry_point.len_callers.symbolic(), stage.tracing.active():
            outputs = entry_point.call(sample)
    finally:
        stage.tracing = None
    names[:] = outputs
    return tuple(outputs.values())


def capture(entry_point: EntryPoint) -> Captured:
    sample = entry_point.samples.for_capture()
    outputs: list[str] = []
    flat = _Flat(entry_point, list(sample), outputs)

    def record(other_axes: object) -> ExportedProgram:
        shapes = tuple(
            {
                axis: other_axes if axis else Dim.DYNAMIC if name in entry_point.samples.batched else Dim.AUTO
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
        raise entry_point.failure("can't be captured as a graph", error, _ADVICE) from error
    _check_deterministic(entry_point, program)
    return Captured(
        program, Interface(list(sample), entry_point.samples.batched, entry_point.signature.features, outputs)
    )


def _check_deterministic(entry_point: EntryPoint, program: ExportedProgram) -> None:
    sample, runs = entry_point.samples.for_capture(), []
    for seed in (1, 2):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            runs.append(entry_point.run(sample))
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
        f"{entry_point.title} is random in eval mode{culprit}: the same inputs give different outputs, so no "
        "export could be verified. A common cause is F.dropout(x, p) without training=self.training."
    )
