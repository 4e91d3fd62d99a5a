"""Finds the Java that TorchServe runs on."""

import os
import re
import subprocess
import sys
from typing import NamedTuple

from tierserve.common.errors import UnavailableError

MIN_VERSION = 17
INSTALL = "sudo apt-get install default-jre-headless    (or: conda install -c conda-forge openjdk=17)"


class Java(NamedTuple):
    command: str
    version: int


def find_java() -> Java:
    """The first that is new enough of JAVA_HOME's, PATH's, and the one that `make setup` may install."""
    commands = ["java", f"{sys.prefix}/java/bin/java"]
    if home := os.environ.get("JAVA_HOME"):
        commands.insert(0, f"{home}/bin/java")
    found = "none was found"
    for command in commands:
        version = _version(command)
        if version >= MIN_VERSION:
            return Java(command, version)
        if version:
            found = f"{command} is Java {version}"
    raise UnavailableError(f"TorchServe needs Java {MIN_VERSION} or later, and {found}. Run: {INSTALL}")


def _version(command: str) -> int:
    try:
        said = subprocess.run([command, "-version"], capture_output=True, timeout=60).stderr
    except (OSError, subprocess.TimeoutExpired):
        return 0
    match = re.search(rb' version "(?:1\.)?(\d+)', said)  # Java 8 calls itself 1.8
    return int(match[1]) if match else 0
