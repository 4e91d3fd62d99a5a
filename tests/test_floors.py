"""A lower bound in pyproject.toml is a release that `make test-floors` tries."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]
NOT_TRIED = {"torch", "pyyaml"}  # docs/install.md says so of torch; PyYAML 6.0 has no later minor release


def versions(lines, operator):
    found = {}
    for requirement in map(Requirement, lines):
        for specifier in requirement.specifier:
            if specifier.operator == operator:
                found[requirement.name] = Version(specifier.version).release[:2]
    return found


def test_each_floor_is_a_release_that_is_tried():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    floors = versions(project["dependencies"] + project["optional-dependencies"]["parquet"], ">=")
    tried = versions((ROOT / "requirements/floors.txt").read_text().splitlines()[1:], "==")
    assert {name: floor for name, floor in floors.items() if name not in NOT_TRIED} == tried
