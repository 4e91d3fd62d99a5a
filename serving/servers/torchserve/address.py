"""Where a server listens, checked before the JVM starts, whose own errors are stack traces."""

import base64
import ipaddress
import re
import socket
import ssl
from pathlib import Path
from typing import NamedTuple

from tierserve.common.errors import RequestError, UnavailableError, shown

LOOPBACK = "127.0.0.1"
_RSA_OID = bytes.fromhex("06092a864886f70d010101")


class Address(NamedTuple):
    host: str  # as the user gave it
    ip: str
    port: int

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.ip).is_loopback

    @property
    def reachable_host(self) -> str:
        return LOOPBACK if ipaddress.ip_address(self.ip).is_unspecified else self.host


class Tls(NamedTuple):
    """PEM text."""

    certificates: str
    key: str


def free_address(host: str, port: int, option: str) -> Address:
    """An address that nothing listens on. Port 0 picks a port."""
    if not 0 <= port < 65535:
        raise RequestError(f"{option} is {port}. Give 1 to 65534, or 0 for any free port.")
    try:
        ip = socket.gethostbyname(host)
    except (OSError, UnicodeError) as error:
        raise RequestError(
            f"--host {shown(host)} has no IPv4 address, which TorchServe needs. Try 127.0.0.1 or 0.0.0.0."
        ) from error
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as the JVM does
        try:
            probe.bind((ip, port))
        except OSError as error:
            raise UnavailableError(
                f"Can't listen on {host}:{port}: {error.strerror}. Choose another {option} or --host."
            ) from error
        return Address(host or ip, ip, probe.getsockname()[1])


def read_tls(cert: Path | None, key: Path | None) -> Tls | None:
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise RequestError("TLS needs both --tls-cert and --tls-key.")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except OSError as error:
        raise RequestError(
            f"Can't use {cert} and {key} for TLS: {error.strerror}. "
            "Give a PEM certificate and its own PEM key, without a passphrase."
        ) from error
    # TorchServe fails on a file with anything else in it.
    keys = _pem_blocks(key, "(?:RSA )?PRIVATE KEY")
    if not keys or not _is_rsa(keys[0]):
        raise RequestError(
            f"{key} is not an RSA key, the only kind that TorchServe takes. "
            "Use an RSA certificate, or end TLS in a proxy."
        )
    return Tls("\n".join(_pem_blocks(cert, "CERTIFICATE")), keys[0])


def _pem_blocks(path: Path, label: str) -> list[str]:
    return re.findall(f"-----BEGIN {label}-----[^-]+-----END {label}-----", path.read_text("latin-1"))


def _is_rsa(block: str) -> bool:
    _, label, body, *_ = block.split("-----")
    return "RSA" in label or _RSA_OID in base64.b64decode(body)[:32]
