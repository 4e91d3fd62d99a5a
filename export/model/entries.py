"""One way into the prepared model, callable on named plain tensors."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tierserve.export.model.prepare import Prepared
from tierserve.export.model.samples import Samples
from tierserve.export.model.signature import Sample, Signature, named_outputs
from tierserve.serving.manifest import MAIN
from tierserve.tables.errors import ExportError, TierserveError

_LIBRARIES = ("torch", "torchrec", "tierserve", "fbgemm_gpu", "sympy", "contextlib", "unittest", "copy")


class Way:
    def __init__(
        self, name: str, prepared: Prepared, function: Callable[..., Any] | None, example: Any
    ) -> None:
        """`function(model, *inputs)`, or the model's own forward."""
        self.name, self.prepared = name, prepared
        self._function = function or (lambda model, *inputs: model(*inputs))
        example = tuple(example) if type(example) in (tuple, list) else (example,)
        inner = getattr(
            prepared.model, "_orig_mod", prepared.model
        )  # torch.compile hides the parameters' names
        self.signature = (
            Signature.of(function, example, 1) if function else Signature.of(inner.forward, example)
        )
        self.samples = Samples(self.signature)
        self._probe()

    @property
    def title(self) -> str:
        return "The model" if self.name == MAIN else f"The entry '{self.name}'"

    def call(self, sample: Sample) -> dict[str, torch.Tensor]:
        return named_outputs(self._function(self.prepared.model, *self.signature.build(sample)))

    def run(self, sample: Sample) -> dict[str, Any]:
        """The original's outputs, with whichever rows the stand-ins are set to give."""
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            outputs = self.call({name: value.clone() for name, value in sample.items()})
        return {name: value.detach().numpy() for name, value in outputs.items()}

    def _probe(self) -> None:
        """Run the example once, and find out what can't be seen from its shapes."""
        sample, stage = (
            {name: value.clone() for name, value in self.samples.example.items()},
            self.prepared.stage,
        )
        stage.offsets_seen.clear()
        try:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"), torch.random.fork_rng(devices=[]):
                self.call(sample)
        except Exception as error:
            raise self.failure(
                "fails on example_inputs", error, "Check that model(*example_inputs) runs."
            ) from error
        if any(
            sample[name].untyped_storage().data_ptr() in stage.offsets_seen for name in self.signature.tensors
        ):
            self.samples.batched = []  # offsets are places in one request's ids: rows can't be picked or joined

    def failure(self, what: str, error: BaseException, advice: str) -> ExportError:
        """An error that points at the user's own line."""
        cause = str(error).strip().partition("\n")[0][:400]
        if isinstance(error, TierserveError):
            advice = ""
        else:
            cause = f"{type(error).__name__}: {cause}"
        frames = list(traceback.walk_tb(error.__traceback__))
        own = [
            (f, n) for f, n in frames if f.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
        ]
        own = [(frame, line) for frame, line in own if Path(frame.f_code.co_filename).exists()]
        where = f" at {own[-1][0].f_code.co_filename}:{own[-1][1]}" if own else ""
        return ExportError(f"{self.title} {what}{where}. {cause}\n{advice}".strip())
