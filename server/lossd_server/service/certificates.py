"""Loads and validates the server's TLS files."""

import ssl
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from lossd import InvalidInput
from lossd._errors import get_argument_name
from lossd._protocol.credentials import read_certificates, read_pem


class ServerCertificates(NamedTuple):
    configuration: grpc.ServerCertificateConfiguration
    expiry_times: dict[str, float]
    """Unix times, by the `certificate` label of the metrics."""


def load_certificates(cert: Path, key: Path, client_ca: Path | None) -> ServerCertificates:
    """Reads the files, or raises `InvalidInput` if no client could connect with them."""
    key_and_chain: Any = read_pem("--tls-key", key), read_certificates("--tls-cert", cert)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except OSError as error:
        raise InvalidInput(
            f"--tls-key {key} is not the unencrypted PEM key of --tls-cert {cert}", "tls_key"
        ) from error
    # A chain needs all of its certificates, and a bundle of authorities needs only one.
    expiry_times = {"server": _check_validity(f"--tls-cert {cert}", key_and_chain[1], min)}
    if authorities := read_certificates("--tls-client-ca", client_ca):
        expiry_times["client_ca"] = _check_validity(f"--tls-client-ca {client_ca}", authorities, max)
    configuration = grpc.ssl_server_certificate_configuration([key_and_chain], authorities)
    return ServerCertificates(configuration, expiry_times)


def _check_validity(label: str, pem: bytes, select: Callable[..., Any]) -> float:
    """Returns the expiry time of the certificate that `select` picks by that time. It must be valid now."""
    from cryptography import x509  # A server without TLS starts faster without it.

    try:
        certificates = x509.load_pem_x509_certificates(pem)
    except ValueError as error:
        raise InvalidInput(f"{label} has a malformed certificate", get_argument_name(label)) from error
    certificate = select(certificates, key=lambda candidate: candidate.not_valid_after_utc)
    start, end, now = certificate.not_valid_before_utc, certificate.not_valid_after_utc, datetime.now(UTC)
    if not start <= now <= end:
        problem, date = ("expired on", end) if now > end else ("is not valid before", start)
        subject = certificate.subject.rfc4514_string()
        raise InvalidInput(
            f"{label} {problem} {date:%Y-%m-%d %H:%M:%S} UTC (subject {subject!r})", get_argument_name(label)
        )
    return end.timestamp()
