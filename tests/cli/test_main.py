import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tierserve.cli.main import app


def tierserve(*arguments, flags=()):
    command = [sys.executable, *flags, "-m", "tierserve.cli", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_help_loads_nothing_heavy():
    done = tierserve("--help", flags=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "serve" in done.stdout and "typer" in imported
    assert not imported & {"torch", "numba", "onnxruntime", "torchrec"}


def test_the_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert CliRunner().invoke(app, ["--version"]).output == f"tierserve {project['version']}\n"


def test_a_mistake_is_plain_text_without_a_traceback(tmp_path):
    done = tierserve("serve", tmp_path / "[bold]no\x1b[2Jmodel")
    assert done.returncode == 1 and done.stderr.startswith("error: ")
    assert r"[bold]no\x1b[2Jmodel" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "line",
    ["predict model in", "write model in", "bench url", "export model.py:build", "reshard model", "demo"],
)
def test_an_unknown_encoding_is_refused_before_any_work(line):
    result = CliRunner().invoke(app, [*line.split(), "--encoding", "klingon"])
    assert "'klingon' is not a known text encoding" in str(result.exception)
