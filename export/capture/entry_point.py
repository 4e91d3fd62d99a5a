"""One way into the prepared model, callable on named plain tensors."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tierserve.common.errors import ExportError, TierserveError
from tierserve.export.capture.prepare import Prepared
from tierserve.export.capture.samples import Samples
from tierserve.export.capture.signature import Sample, Signature, named_outputs
from tierserve.export.patches.quiet import quiet
from tierserve.export.patches.symbolic_len import LenCallers
from tierserve.serving.folder.manifest import MAIN

_LIBRARIES = ("torch", "torchrec", "tierserve", "fbgemm_gpu", "sympy", "contextlib", "unittest", "copy")


class EntryPoint:
    def __init__(
        self, name: str, prepared: Prepared, function: Callable[..., Any] | None, example: Any
    ) -> None:
        """`function(model, *inputs)`, or the model's own forward."""
        self.name, self.prepared = name, prepared
        self._function = partial(function, prepared.model) if function else prepared.model
        self.signature = Signature.of(self._function if function else prepared.model.forward, example)
        self.len_callers = LenCallers()
        self.samples = Samples(self.signature)
        self._probe()

    @property
    def title(self) -> str:
        return "The model" if self.name == MAIN else f"The entry '{self.name}'"

    def call(self, sample: Sample) -> dict[str, torch.Tensor]:
        args, kwargs = self.signature.build(sample)
        return named_outputs(self._function(*args, **kwargs))

    def run(self, sample: Sample) -> dict[str, Any]:
        """The original's outputs, with whichever rows the stand-ins are set to give."""
        with _eagerly():
            outputs = self.call({name: value.clone() for name, value in sample.items()})
        return {name: value.detach().numpy() for name, value in outputs.items()}

    def _probe(self) -> None:
        """Run the example once, and find out what can't be seen from its shapes."""
        samples = self.samples
        try:
            gives_offsets = self._gives_offsets(samples.example)
        except Exception as error:
            raise self.failure(
                "fails on example_inputs", error, "Check that model(*example_inputs) runs."
            ) from error
        if gives_offsets:  # offsets are places in one request's ids: rows can't be picked or joined
            samples.batched = []
        elif samples.batched:
            self._probe_batch()

    def _gives_offsets(self, sample: Sample) -> bool:
        """Run the model, and say whether an input went to a bag as its offsets."""
        sample, seen = (
            {name: value.clone() for name, value in sample.items()},
            self.prepared.lookups.offsets_seen,
        )
        seen.clear()
        with _eagerly(), torch.random.fork_rng(devices=[]), self.len_callers:
            self.call(sample)
        return any(sample[name].untyped_storage().data_ptr() in seen for name in self.signature.tensors)

    def _probe_batch(self) -> None:
        """An input without a row for each example may still go with the rows, as ids do with lengths."""
        samples = self.samples
        if all(name in samples.batched or not samples.example[name].dim() for name in self.signature.tensors):
            return
        try:
            self._gives_offsets(samples.pick(samples.example, [*range(samples.size)] * 2))
        except Exception:
            samples.batched = []

    def failure(self, what: str, error: BaseException, advice: str) -> ExportError:
        """An error that points at the user's own line."""
        cause = str(error).strip().partition("\n")[0][:400]
        if isinstance(error, TierserveError):
            cause, advice = str(error), ""
        else:
            cause = f"{type(error).__name__}: {cause}"
        frames = list(traceback.walk_tb(error.__traceback__))
        own = [
            (f, n) for f, n in frames if f.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
        ]
        own = [(frame, line) for frame, line in own if Path(frame.f_code.co_filename).exists()]
        where = f" at {own[-1][0].f_code.co_filename}:{own[-1][1]}" if own else ""
        return ExportError(f"{self.title} {what}{where}. {cause}\n{advice}".strip())


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    with quiet(), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield
