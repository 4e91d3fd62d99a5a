"""Read the checkpoints that training leaves, in one CPU process, without holding them in memory."""

from collections.abc import Collection, Mapping, Sequence

from tierserve.export.checkpoints.names import match_names
from tierserve.export.checkpoints.readers import CheckpointSource, read_source
from tierserve.export.checkpoints.stored import StoredTensor, assemble, in_memory

__all__ = ["CheckpointSource", "StoredTensor", "in_memory", "open_checkpoint"]


def open_checkpoint(
    source: CheckpointSource,
    wanted: Mapping[str, tuple[int, ...]],
    *,
    prefix: str | None = None,
    allow_pickle: bool = False,
    tied: Collection[Sequence[str]] = (),
    buffers: Collection[str] = (),
) -> dict[str, StoredTensor]:
    """The tensors that `wanted` gives the state-dict names and shapes of, under those names.

    Each group in `tied` names one tensor, which may be stored under any of them. Copies of a tensor in
    several files must be equal, except that `buffers` come from the first file: ranks update them apart,
    and DistributedDataParallel keeps rank 0's.
    """
    saved = read_source(source, allow_pickle)
    shapes = {key: parts[0].shape for key, parts in saved.items()}
    keys = match_names(shapes, wanted, tied, prefix)
    return {name: assemble(name, saved[key], is_buffer=name in buffers) for name, key in keys.items()}
