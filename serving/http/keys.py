"""The keys that admit requests: from the environment, else from a private file in the state folder."""

import hmac
import logging
import os
import secrets
import tempfile
from pathlib import Path
from typing import Literal

from tierserve.common.errors import FolderError

logger = logging.getLogger(__name__)


def write_key(state: Path) -> str:
    return AccessKeys(state, "write").current()[0]


def read_key(state: Path) -> str:
    return AccessKeys(state, "read").current()[0]


def keys_in(path: Path) -> list[str]:
    lines = (line.strip() for line in path.read_bytes().decode("utf-8-sig", "replace").splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def matches(given: str, keys: list[str]) -> bool:
    """Compares with every key, in a time that doesn't tell how much of one was right."""
    sent = given.strip().encode(errors="replace")
    return sum(hmac.compare_digest(sent, key.encode(errors="replace")) for key in keys) > 0


class AccessKeys:
    """The valid keys of one kind. The file holds one a line, so old and new overlap during a rotation."""

    def __init__(self, state: Path, kind: Literal["read", "write"]) -> None:
        self.variable = f"TIERSERVE_{kind.upper()}_KEY"
        self.path = state / f"{kind}.key"
        self._from_environment = os.environ.get(self.variable, "").strip()
        self._keys = [self._from_environment] if self._from_environment else self._first_use()
        self._warned = False

    def current(self) -> list[str]:
        if self._from_environment:
            return self._keys
        try:
            keys = keys_in(self.path)
        except OSError:
            keys = []
        if not keys and not self._warned:  # as for a moment while an editor saves it
            logger.warning("%s is missing or empty. The keys that it last held stay valid.", self.path)
        self._keys, self._warned = keys or self._keys, not keys
        return self._keys

    def _first_use(self) -> list[str]:
        try:
            if not self.path.exists():
                self._create()
            keys = keys_in(self.path)
        except OSError as error:
            raise FolderError(
                f"Can't keep a key in {self.path}: {error.strerror}. "
                f"Choose a writable state folder with --state, or set {self.variable}."
            ) from None
        if not keys:
            raise FolderError(f"{self.path} holds no key. Put one in it, or delete it to have one made.")
        return keys

    def _create(self) -> None:
        """Linking a finished file lets exactly one of several starting workers win."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=self.path.parent, prefix=".key-") as file:  # mode 0600
            file.write(secrets.token_hex(24) + "\n")
            file.flush()
            os.fsync(file.fileno())
            try:
                os.link(file.name, self.path)
            except FileExistsError:
                return
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
