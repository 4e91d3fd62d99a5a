"""Which files a checkpoint consists of, and in which order they are read."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tierserve.common.errors import ExportError, shown
from tierserve.export.checkpoints.formats import CheckpointFormat, format_of, read_file
from tierserve.export.checkpoints.mapped import reading
from tierserve.export.checkpoints.state_dicts import find_tensors
from tierserve.export.checkpoints.stored import SavedTensor

CheckpointSource = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Mapping[str, Any]

# The names that Accelerate's `save_state` gives, and Hugging Face's Trainer, which is built on it.
_TRAINER_STATE = re.compile(r"random_states_\d+\.pkl|rng_state(_\d+)?\.pth|training_args\.bin")
_MODEL_FILE = re.compile(r"(pytorch_)?model[._-]")


def read_source(source: CheckpointSource, allow_pickle: bool) -> dict[str, list[SavedTensor]]:
    """Find every tensor of a checkpoint. No values are read, unless a file can't be mapped.

    Returns:
        For each key, what each file holds of that tensor, in the order of the files.

    Raises:
        ExportError: The source names no checkpoint, or a file can't be read.
    """
    found: list[tuple[str, SavedTensor]] = []
    if isinstance(source, Mapping):
        found += find_tensors(source, "the state dict")
    else:
        for file in _list_files(source):
            found += read_file(file, allow_pickle)

    saved = defaultdict(list)
    for key, tensor in found:
        saved[key].append(tensor)
    return saved


def _list_files(source: object) -> list[Path]:
    patterns = source
    if isinstance(source, str | os.PathLike):
        patterns = [source]
    if not isinstance(patterns, Sequence) or not all(isinstance(p, str | os.PathLike) for p in patterns):
        raise ExportError(f"A checkpoint is a path, a list of paths or a state dict: got {shown(source)}.")

    files = []
    for pattern in patterns:
        for path in _matching_paths(Path(pattern).expanduser()):
            if path.is_dir():
                files += _files_in_folder(path)
            else:
                files.append(path)
    return files


def _matching_paths(pattern: Path) -> list[Path]:
    if pattern.exists():
        return [pattern]
    names = glob.glob(str(pattern))  # noqa: PTH207 (Path.glob takes no absolute pattern)
    if not names:
        raise ExportError(f"There is no checkpoint at {pattern}.")
    return sorted(map(Path, names), key=_rank_order)


def _files_in_folder(folder: Path) -> list[Path]:
    """Return the files of the first format that the folder holds. An index, say, names the other files."""
    files_by_format = defaultdict(list)
    with reading(folder):
        for path in _without_trainer_state(list(folder.iterdir())):
            if path.is_file():
                files_by_format[format_of(path)].append(path)
    for file_format in CheckpointFormat:
        if file_format in files_by_format:
            return sorted(files_by_format[file_format], key=_rank_order)
    raise ExportError(
        f"{folder} holds no checkpoint: no file from torch.save or safetensors, and no .metadata or "
        ".snapshot_metadata, which a distributed checkpoint writes last (`cp folder/*` leaves it behind)."
    )


def _without_trainer_state(paths: list[Path]) -> list[Path]:
    """Keep only the models' files of a folder from Accelerate, whose others need a full unpickling."""
    if not any(_TRAINER_STATE.fullmatch(path.name) for path in paths):
        return paths
    model_files: list[Path] = []
    for path in paths:
        if not _MODEL_FILE.match(path.name):
            continue
        if path.is_dir():  # FSDP's sharded state dict
            model_files += path.iterdir()
        else:
            model_files.append(path)
    return model_files or paths


def _rank_order(path: Path) -> str:
    """Pad each number in a path with zeros, so that rank2 sorts before rank10."""
    return re.sub(r"\d+", lambda number: number.group().zfill(20), str(path))
