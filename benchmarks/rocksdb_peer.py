"""RocksDB, holding the same rows as an exported table."""

from pathlib import Path

import numpy as np
import rocksdict

from tierserve.serving.folder.generations import files_of, read_manifest


def row_files(folder: Path) -> list[Path]:
    (table,) = read_manifest(folder).tables
    return [files_of(folder).path(blob) for blob in table.data.files]


def keys_of(ids: np.ndarray) -> list[bytes]:
    return ids.astype(">u4").view("V4").tolist()


def uncompressed_options() -> rocksdict.Options:
    """Quantized rows don't compress, so trying would only slow RocksDB."""
    options = rocksdict.Options(raw_mode=True)
    options.set_compression_type(rocksdict.DBCompressionType.none())
    return options


def copy_to_rocksdb(folder: Path, path: Path, options: rocksdict.Options) -> rocksdict.Rdict:
    """Each bucket becomes a sorted file of the last level, as after a full compaction."""
    (table,) = read_manifest(folder).tables
    database = rocksdict.Rdict(str(path), options)
    sorted_file = Path(f"{path}.sst")
    first_row = 0
    for file in row_files(folder):
        rows = np.fromfile(file, f"V{table.data.row_bytes}").tolist()
        writer = rocksdict.SstFileWriter(options)
        writer.open(str(sorted_file))
        for key, row in zip(keys_of(first_row + np.arange(len(rows))), rows, strict=True):
            writer[key] = row
        writer.finish()
        database.ingest_external_file([str(sorted_file)])
        sorted_file.unlink()
        first_row += len(rows)
    return database
