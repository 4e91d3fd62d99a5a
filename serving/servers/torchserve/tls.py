"""A certificate and its key, in the only form that TorchServe reads."""

import base64
import re
from pathlib import Path
from typing import NamedTuple

from tierserve.common.errors import RequestError
from tierserve.serving.servers.address import Tls

# PEM is ASCII, so it stays bytes here, and whatever else its file holds needs no decoding.
_PEM_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
_PEM_KEY = re.compile(
    rb"-----BEGIN (?P<rsa_label>RSA )?PRIVATE KEY-----(?P<base64>[^-]+)-----END (?:RSA )?PRIVATE KEY-----"
)
_RSA_OID = bytes.fromhex("06092a864886f70d010101")
_PKCS8_HEADER_BYTES = 32  # A key whose label names no algorithm names it within these first bytes.


class PemBlocks(NamedTuple):
    """A certificate chain and its RSA key, with nothing else around them."""

    certificates: bytes
    key: bytes


def read_pem_blocks(tls: Tls) -> PemBlocks:
    """TorchServe fails on a file that holds anything but the blocks that it expects.

    Raises:
        RequestError: TorchServe can't use the key.
    """
    key_block = _PEM_KEY.search(_read_with_unix_line_ends(tls.key))
    if key_block is None or not _is_rsa(key_block):
        raise RequestError(
            f"{tls.key} is not an RSA key, the only kind that TorchServe takes. "
            "Use an RSA certificate or --server granian, or end TLS in a proxy."
        )
    certificate_blocks = _PEM_CERTIFICATE.findall(_read_with_unix_line_ends(tls.cert))
    return PemBlocks(b"\n".join(certificate_blocks), key_block.group())


def _read_with_unix_line_ends(path: str) -> bytes:
    return b"\n".join(Path(path).read_bytes().splitlines())


def _is_rsa(key_block: re.Match[bytes]) -> bool:
    if key_block["rsa_label"]:
        return True
    return _RSA_OID in base64.b64decode(key_block["base64"])[:_PKCS8_HEADER_BYTES]
