"""Explains why a server closes a new connection, for which gRPC reports only that it was closed."""

import re
import socket
import ssl
from contextlib import suppress

from lossd._protocol.address import Address
from lossd._protocol.credentials import Endpoint
from lossd._transport.grpc_channel import uses_proxy

DIAGNOSIS_TIMEOUT_SECONDS = 0.5
_CLOSED_PATTERN = re.compile("socket closed|end of tcp stream|connection reset|broken pipe|alert", re.I)


def was_closed_by_server(endpoint: Endpoint, error: Exception) -> bool:
    return bool(_CLOSED_PATTERN.search(str(error))) and not uses_proxy(endpoint)


def find_tls_mismatch(endpoint: Endpoint, address: Address) -> str | None:
    """Performs a TLS handshake with `address`, and returns what the server requires of `endpoint`."""
    # The connection carries no data and no credentials, so the server needs no verification.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    tls = endpoint.tls
    server_name = (tls and tls.server_name) or endpoint.addresses[0].host
    with (
        suppress(OSError, ValueError),
        socket.create_connection(address, DIAGNOSIS_TIMEOUT_SECONDS) as connection,
        context.wrap_socket(connection, server_hostname=server_name) as stream,
    ):
        if tls is None:
            return "it requires TLS. Set tls (--tls or --tls-ca)"
        # In TLS 1.3 a server rejects the client after the handshake. Otherwise it sends its HTTP/2 settings.
        with suppress(ssl.SSLError, ConnectionError):
            if stream.recv(1):
                return None
        if tls.cert is None:
            return (
                "it requires a client certificate. Set TLS(cert=, key=) (--tls-client-cert, --tls-client-key)"
            )
        return "it rejected the client certificate, which has expired or is not from its --tls-client-ca"
    return None
