"""A model folder, served in this process."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from tierserve.common.errors import RequestError
from tierserve.common.sizes import parse_size
from tierserve.serving.inputs.upserts import upserts
from tierserve.serving.messages import Prediction, Query
from tierserve.serving.runtime.runner import Runner
from tierserve.serving.settings import Settings
from tierserve.serving.writes.choice import new_write_service
from tierserve.tables.formats import Floats

T = TypeVar("T")


class Predictor:
    """Thread-safe. It becomes the folder's one writer at its first write, and stays so until closed."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        state: str | os.PathLike[str] | None = None,
        *,
        cache: str | int | None = None,
        threads: int | None = None,
        require_gpu: bool = False,
        ray: str | None = None,
        rollback_window: str | int = "256MB",
        updates: str | None = None,
    ) -> None:
        settings = Settings(
            folder=str(Path(folder).expanduser().absolute()),
            state=None if state is None else str(Path(state).expanduser().absolute()),
            cache_bytes=None if cache is None else parse_size(cache),
            threads=threads,
            require_gpu=require_gpu,
            ray=ray,
            rollback_bytes=parse_size(rollback_window),
            updates=updates,
        )
        self._runner = Runner(settings)
        self._write_service = new_write_service(settings)
        self._pid = os.getpid()

    def predict(
        self, inputs: Any, shared: Any = None, entry: str | None = None, min_version: int | None = None
    ) -> Prediction:
        """Score a batch. `shared` holds the inputs that are the same for every example, given once."""
        self._check_process()
        return _only(self._runner.predict_many([Query(inputs, shared, entry, min_version)]))

    def write(self, table: Any, ids: Any = None, values: Any = None) -> int:
        """Replace or add rows. They are durable, and in every prediction, once this returns their version."""
        return self.apply(upsert=upserts(table, ids, values))

    def apply(
        self,
        upsert: Sequence[Mapping[str, Any]] | None = (),
        delete: Sequence[Mapping[str, Any]] | None = (),
        id: str | None = None,
        export: str | None = None,
    ) -> int:
        """Several changes as one. The same `id` is applied once; `export` refuses any other export."""
        self._check_process()
        return _only(
            self._write_service.apply_many([{"upsert": upsert, "delete": delete, "id": id, "export": export}])
        )

    def rollback(self, to: int, export: str | None = None) -> int:
        """Make the rows of an earlier version the next version."""
        self._check_process()
        return self._write_service.rollback(to, export)

    def read(self, table: str, ids: Any) -> Floats:
        """The rows of these ids as they are served."""
        self._check_process()
        return self._runner.read(table, ids)

    def describe(self) -> dict[str, Any]:
        self._check_process()
        return self._runner.describe()

    def close(self) -> None:
        if self._pid == os.getpid():
            self._write_service.close()
            self._runner.close()

    def _check_process(self) -> None:
        # A fork has none of the threads or the queue of reads, and would be a second writer.
        if self._pid != os.getpid():
            raise RequestError("This Predictor was made before the process forked. Make one in each process.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _only(results: Sequence[T | Exception]) -> T:
    if isinstance(results[0], Exception):
        raise results[0]
    return results[0]
