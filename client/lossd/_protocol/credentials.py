"""The addresses, token and TLS settings of a client."""

import os
import re
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from lossd._errors import InvalidInput, Unauthenticated, get_argument_name
from lossd._protocol.address import Address, parse_address

type Pem = str | os.PathLike[str] | bytes
"""The path or the contents of a PEM file."""

TOKEN_PATTERN = re.compile(r"[!-~]{1,1024}")
TOKEN_FORMAT = "1 to 1024 printable ASCII characters without spaces"

_PRIVATE_KEY_PATTERN = re.compile(rb"-----BEGIN ([A-Z0-9 ]*PRIVATE KEY)-----.*?-----END \1-----", re.DOTALL)
_TLS_VARIABLES = "LOSSD_TLS_CA", "LOSSD_TLS_CLIENT_CERT", "LOSSD_TLS_CLIENT_KEY", "LOSSD_TLS_SERVER_NAME"
_TRUE_LITERALS = "1", "true", "t", "yes", "y", "on"
_FALSE_LITERALS = "", "0", "false", "f", "no", "n", "off"


@dataclass(frozen=True)
class TLS:
    """TLS settings of a client. Certificates and keys are paths or contents of PEM files.

    Attributes:
        ca: The certificate authorities to trust. Default: gRPC's public roots.
        cert: The client certificate, for mutual TLS.
        key: The private key of `cert`.
        server_name: The name to verify in the server's certificate. Default: the first address's host.

    Example:
        >>> client = lossd.Client("node-1:50051", tls=lossd.TLS("ca.pem", "worker.pem", "worker.key"))
    """

    ca: Pem | None = None
    cert: Pem | None = None
    key: Pem | None = field(default=None, repr=False)
    server_name: str | None = None


@dataclass(frozen=True)
class Endpoint:
    """Validated connection settings. `tls` holds file contents, not paths."""

    addresses: tuple[Address, ...]
    token: str | None = field(repr=False)
    tls: TLS | None
    token_from_environment: bool = False

    def __str__(self) -> str:
        return ",".join(map(str, self.addresses))

    def remove_secrets(self) -> Self:
        """Returns a copy without the token and the private key."""
        tls = self.tls and replace(self.tls, key=None)
        from_environment = self.token_from_environment or self.token is not None
        return replace(self, token=None, tls=tls, token_from_environment=from_environment)

    def restore_secrets(self) -> Self:
        """Returns a copy in which the environment supplies what `remove_secrets` removed."""
        token, tls = self.token, self.tls
        if self.token_from_environment:
            token = _validate_token(os.environ.get("LOSSD_TOKEN") or None)
        if tls and tls.cert and not tls.key:
            if not (key := os.environ.get("LOSSD_TLS_CLIENT_KEY")):
                raise Unauthenticated("this client was saved without its key: set LOSSD_TLS_CLIENT_KEY")
            tls = _load_tls(replace(tls, cert=os.environ.get("LOSSD_TLS_CLIENT_CERT") or tls.cert, key=key))
        return replace(self, token=token, tls=tls)


def parse_endpoint(
    address: str | Sequence[str] | None,
    token: str | None,
    tls: TLS | Pem | bool | None,
    allow_cleartext_token: bool,
) -> Endpoint:
    """Validates the arguments of `Client`. If `address` is None, the environment supplies the defaults."""
    if address is None:
        # Credentials from the environment are sent only to the server that the environment names.
        address = os.environ.get("LOSSD_ADDRESS") or "localhost"
        token = token or os.environ.get("LOSSD_TOKEN") or None
        if tls is None:
            tls = _read_tls_variables()
    texts = address.removeprefix("dns:///").split(",") if isinstance(address, str) else address
    if not (isinstance(texts, Sequence) and texts):
        raise InvalidInput(f"address must be HOST:PORT or a list of them, got {address!r}", "address")
    addresses = tuple(parse_address("address", text) for text in texts)
    endpoint = Endpoint(addresses, _validate_token(token), _load_tls(tls))
    is_loopback = all(address.is_loopback for address in addresses)
    if token is not None and not (endpoint.tls or allow_cleartext_token or is_loopback):
        raise InvalidInput(
            f"the token would be sent to {endpoint} in clear text. Use tls or, on a trusted network, "
            "allow_cleartext_token=True (--allow-cleartext-token)",
            "token",
        )
    return endpoint


def _validate_token(token: str | None) -> str | None:
    if token is not None and not (isinstance(token, str) and TOKEN_PATTERN.fullmatch(token)):
        raise InvalidInput(f"token must be {TOKEN_FORMAT}", "token")
    return token


def _read_tls_variables() -> TLS | None:
    values = [os.environ.get(name) or None for name in _TLS_VARIABLES]
    flag = os.environ.get("LOSSD_TLS", "").strip().lower()
    if flag not in _TRUE_LITERALS + _FALSE_LITERALS:
        raise InvalidInput(f"LOSSD_TLS must be a boolean such as 1 or 0, got {flag!r}", "tls")
    return TLS(*values) if flag in _TRUE_LITERALS or any(values) else None


def _load_tls(tls: TLS | Pem | bool | None) -> TLS | None:
    if tls is None or tls is False:
        return None
    if not isinstance(tls, TLS):
        tls = TLS() if tls is True else TLS(ca=tls)
    if (tls.cert is None) != (tls.key is None):
        raise InvalidInput("tls has only one of cert and key. A client certificate requires both", "tls")
    return TLS(
        read_certificates("tls ca", tls.ca),
        read_certificates("tls cert", tls.cert),
        read_pem("tls key", tls.key),
        tls.server_name,
    )


def read_pem(label: str, source: Pem | None) -> bytes | None:
    """Returns the contents of a PEM file. `label` names the parameter or flag in errors."""
    argument = get_argument_name(label)
    if source is None or isinstance(source, bytes):
        return source
    if isinstance(source, str) and "-----BEGIN" in source:
        return source.encode()
    if not isinstance(source, str | os.PathLike):
        raise InvalidInput(f"{label} must be a PEM file path or bytes, got {type(source).__name__}", argument)
    try:
        return Path(source).read_bytes()
    except OSError as error:
        raise InvalidInput(f"{label} {source} cannot be read: {error.strerror}", argument) from error


def read_certificates(label: str, source: Pem | None) -> bytes | None:
    """Like `read_pem`, but requires a certificate and omits any private key in the same file."""
    if (pem := read_pem(label, source)) is None:
        return None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem.decode("ascii", "ignore"))
    except (ssl.SSLError, ValueError) as error:
        raise InvalidInput(f"{label} contains no PEM certificate", get_argument_name(label)) from error
    return _PRIVATE_KEY_PATTERN.sub(b"", pem)
