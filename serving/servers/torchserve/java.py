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
    version: int  # the major version, such as 17


class NoJavaError(UnavailableError):
    """There is no Java that is new enough. `problem` says so without the remedy, which is INSTALL."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem} Run: {INSTALL}")
        self.problem = problem


def find_java() -> Java:
    """Returns the first Java that is new enough: JAVA_HOME's, PATH's, or the one that `make setup` installs.

    Raises:
        NoJavaError: There is none. The message says how to install one.
    """
    commands = ["java", f"{sys.prefix}/java/bin/java"]
    java_home = os.environ.get("JAVA_HOME")
    if java_home:
        commands.insert(0, f"{java_home}/bin/java")
    problem = "none was found"
    for command in commands:
        version = _major_version(command)
        if version is None:
            continue
        if version >= MIN_VERSION:
            return Java(command, version)
        problem = f"{command} is Java {version}"
    raise NoJavaError(f"TorchServe needs Java {MIN_VERSION} or later, and {problem}.")


def _major_version(command: str) -> int | None:
    """Returns None if the command doesn't run, or doesn't answer as Java does."""
    try:
        process = subprocess.run([command, "-version"], capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return None
    match = re.search(rb' version "(?:1\.)?(?P<major>\d+)', process.stderr)  # Java 8 calls itself 1.8.
    if match is None:
        return None
    return int(match["major"])
