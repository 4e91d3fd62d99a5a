"""Where a server listens, and its TLS files. We check both first, since the JVM's errors are stack traces."""

import base64
import ipaddress
import re
import socket
import ssl
from pathlib import Path
from typing import NamedTuple

from tierserve.common.errors import RequestError, UnavailableError, shown

LOOPBACK = "127.0.0.1"

# PEM is ASCII, so it stays bytes here, and whatever else its file holds needs no decoding.
_PEM_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
_PEM_KEY = re.compile(
    rb"-----BEGIN (?P<rsa_label>RSA )?PRIVATE KEY-----(?P<base64>[^-]+)-----END (?:RSA )?PRIVATE KEY-----"
)
_RSA_OID = bytes.fromhex("06092a864886f70d010101")
_PKCS8_HEADER_BYTES = 32  # A key whose label names no algorithm names it within these first bytes.


class Address(NamedTuple):
    """An IPv4 address and a port to listen on."""

    host: str  # as the user gave it
    ip: str
    port: int

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.ip).is_loopback

    @property
    def reachable_host(self) -> str:
        """The host that a client on this machine connects to. It can't connect to 0.0.0.0."""
        if ipaddress.ip_address(self.ip).is_unspecified:
            return LOOPBACK
        return self.host


class Tls(NamedTuple):
    """A certificate chain and its RSA key, as PEM blocks with nothing else around them."""

    certificates: bytes
    key: bytes


def free_address(host: str, port: int, option: str) -> Address:
    """Returns an address that nothing listens on.

    Args:
        host: A name or an IPv4 address of this machine.
        port: The port, or 0 for any free one.
        option: The flag that gave the port, for error messages.

    Raises:
        RequestError: The port is out of range, or the host has no IPv4 address.
        UnavailableError: The address is taken, or is not this machine's.
    """
    if not 0 <= port < 65535:
        raise RequestError(f"{option} is {port}. Give 1 to 65534, or 0 for any free port.")
    try:
        ip = socket.gethostbyname(host)
    except (OSError, UnicodeError) as error:
        raise RequestError(
            f"--host {shown(host)} has no IPv4 address, which TorchServe needs. Try 127.0.0.1 or 0.0.0.0."
        ) from error
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # The JVM sets it too.
        try:
            probe.bind((ip, port))
        except OSError as error:
            raise UnavailableError(
                f"Can't listen on {host}:{port}: {error.strerror}. Choose another {option} or --host."
            ) from error
        _, bound_port = probe.getsockname()
    return Address(host or ip, ip, bound_port)


def read_tls(cert: Path | None, key: Path | None) -> Tls | None:
    """Returns the PEM blocks of these two files, which may be the same file, or None if neither is given.

    Raises:
        RequestError: Only one is given, they don't belong together, or TorchServe can't use the key.
    """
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
    # TorchServe fails on a file that holds anything but the blocks that it expects.
    key_block = _PEM_KEY.search(_read_with_unix_line_ends(key))
    if key_block is None or not _is_rsa(key_block):
        raise RequestError(
            f"{key} is not an RSA key, the only kind that TorchServe takes. "
            "Use an RSA certificate, or end TLS in a proxy."
        )
    certificate_blocks = _PEM_CERTIFICATE.findall(_read_with_unix_line_ends(cert))
    return Tls(b"\n".join(certificate_blocks), key_block.group())


def _read_with_unix_line_ends(path: Path) -> bytes:
    return b"\n".join(path.read_bytes().splitlines())


def _is_rsa(key_block: re.Match[bytes]) -> bool:
    if key_block["rsa_label"]:
        return True
    return _RSA_OID in base64.b64decode(key_block["base64"])[:_PKCS8_HEADER_BYTES]
