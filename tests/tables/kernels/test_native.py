import shutil
from pathlib import Path

import pytest

from tierserve.tables.kernels import native


@pytest.mark.parametrize("source", ["formats.py", "fallback.py", "kernels/simd.py"])
def test_kernels_are_compiled_again_when_a_file_that_they_use_changes(source, tmp_path, monkeypatch):
    """Otherwise a new row format would meet cached kernels that don't know it."""
    tables = tmp_path / "tables"
    shutil.copytree(Path(native.__file__).parents[1], tables, ignore=shutil.ignore_patterns("__pycache__"))
    installed = native._cache_folder()
    monkeypatch.setattr(native, "__file__", str(tables / "kernels" / "native.py"))
    assert native._cache_folder() == installed
    with (tables / source).open("a") as file:
        file.write("# changed\n")
    assert native._cache_folder() != installed
