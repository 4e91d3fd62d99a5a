"""The launcher's own request to its server."""

import http.client
import ssl
from contextlib import closing

from tierserve.serving.http.keys import READ_HEADER, read_key
from tierserve.serving.servers.config import ServedModel, ServerConfig


def ask_ready(
    config: ServerConfig, model: ServedModel, timeout_s: float, suffix: str = ""
) -> tuple[int, str]:
    """Sends a readiness check through the queue of a model, or with `suffix` of its writer.

    Returns:
        The status and the body of the answer.
    """
    headers = {"Content-Type": "application/json"}
    if config.require_read_key:
        headers[READ_HEADER] = read_key(model.settings.state_path)
    with closing(_connection(config, timeout_s)) as connection:
        connection.request("POST", f"/predictions/{model.name}{suffix}", b'{"op": "ready"}', headers)
        response = connection.getresponse()
        return response.status, response.read().decode(errors="replace")


def _connection(config: ServerConfig, timeout_s: float) -> http.client.HTTPConnection:
    host = config.address.reachable_host
    port = config.address.port
    if not config.tls:
        return http.client.HTTPConnection(host, port, timeout=timeout_s)
    # The server is our own child, and its certificate need not name the address that we reach it by.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return http.client.HTTPSConnection(host, port, timeout=timeout_s, context=context)
