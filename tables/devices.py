"""Where rows lie and steps run. Manifests and plans store a device as text, which is parsed only here."""

import re
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

_STORED_FORM = re.compile(r"cpu|ssd|cuda:(?P<gpu>[0-9]+)|remote(:(?P<host>[^:]+)(?P<host_ssd>:ssd)?)?")


class DeviceKind(StrEnum):
    CPU = "cpu"  # this host's RAM
    SSD = "ssd"
    CUDA = "cuda"
    REMOTE = "remote"


class Device(NamedTuple):
    """'cpu', 'ssd', 'cuda:N', 'remote:NAME' or 'remote:NAME:ssd'. Plain 'remote' is all other hosts."""

    kind: DeviceKind
    gpu: int = 0  # the number of a CUDA device
    host: str | None = None  # the name of a remote host
    host_ssd: bool = False  # whether a remote host keeps the rows on its SSD, not in its RAM

    @staticmethod
    @lru_cache(256)
    def parse(text: str) -> "Device":
        """Read the stored form. Raises ValueError for any other text."""
        match = _STORED_FORM.fullmatch(text)
        if match is None:
            raise ValueError(f"{text!r} is not a device")
        kind = DeviceKind(text.partition(":")[0])
        return Device(kind, int(match["gpu"] or 0), match["host"], match["host_ssd"] is not None)

    def __str__(self) -> str:
        if self.kind is DeviceKind.CUDA:
            return f"cuda:{self.gpu}"
        if self.host is None:
            return self.kind.value
        if self.host_ssd:
            return f"remote:{self.host}:ssd"
        return f"remote:{self.host}"

    @property
    def pooled_by(self) -> "Device":
        """The device whose submodule pools the rows that lie here."""
        match self.kind:  # with no default, so that mypy asks who pools a new kind
            case DeviceKind.CPU | DeviceKind.SSD:
                return CPU
            case DeviceKind.CUDA:
                return self
            case DeviceKind.REMOTE:
                return REMOTE


CPU = Device(DeviceKind.CPU)
SSD = Device(DeviceKind.SSD)
REMOTE = Device(DeviceKind.REMOTE)
