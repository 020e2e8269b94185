"""The options for connecting to a server."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from lossd import Client


def _build_option(name: str, metavar: str | None, help_text: str, envvar: str | None = None) -> Any:
    return typer.Option(name, metavar=metavar, help=help_text, envvar=envvar, rich_help_panel="Server")


@dataclass(frozen=True)
class Connection:
    server: Annotated[
        str | None, _build_option("--server", "HOST:PORT", "The server's address, or a comma-separated list.")
    ] = None
    token: Annotated[
        str | None,
        _build_option("--token", "TOKEN", "Visible in the process list: prefer the variable.", "LOSSD_TOKEN"),
    ] = field(default=None, repr=False)
    tls: Annotated[
        bool, _build_option("--tls", None, "Use TLS. The options below imply it.", "LOSSD_TLS")
    ] = False
    tls_ca: Annotated[
        Path | None,
        _build_option("--tls-ca", "FILE", "The CA certificate that verifies the server.", "LOSSD_TLS_CA"),
    ] = None
    tls_client_cert: Annotated[
        Path | None,
        _build_option(
            "--tls-client-cert", "FILE", "The client certificate for mutual TLS.", "LOSSD_TLS_CLIENT_CERT"
        ),
    ] = None
    tls_client_key: Annotated[
        Path | None,
        _build_option("--tls-client-key", "FILE", "The client's private key.", "LOSSD_TLS_CLIENT_KEY"),
    ] = None
    tls_server_name: Annotated[
        str | None,
        _build_option(
            "--tls-server-name", "NAME", "The name in the server's certificate.", "LOSSD_TLS_SERVER_NAME"
        ),
    ] = None
    allow_cleartext_token: Annotated[
        bool,
        _build_option(
            "--allow-cleartext-token",
            None,
            "Send the token to a non-loopback address without TLS.",
            "LOSSD_ALLOW_CLEARTEXT_TOKEN",
        ),
    ] = False
    timeout: Annotated[float | None, _build_option("--timeout", "SECONDS", "The timeout of each call.")] = (
        None
    )

    def create_client(self) -> "Client":
        """Returns a client for `server`, which defaults to $LOSSD_ADDRESS and then to localhost:50051."""
        from lossd import Client

        return Client(self.server, timeout=self.timeout, **self.get_credentials())

    def get_credentials(self) -> dict[str, Any]:
        from lossd import TLS

        tls = TLS(self.tls_ca, self.tls_client_cert, self.tls_client_key, self.tls_server_name)
        return {
            "token": self.token,
            "tls": tls if self.tls or tls != TLS() else None,
            "allow_cleartext_token": self.allow_cleartext_token,
        }


def add_connection_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces the `connection` parameter of `command` by one option per field of `Connection`."""
    connection_parameters = inspect.signature(Connection).parameters

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        connection = Connection(**{name: arguments.pop(name) for name in connection_parameters})
        command(connection=connection, **arguments)

    command_parameters = [
        parameter
        for parameter in inspect.signature(command).parameters.values()
        if parameter.name != "connection"
    ]
    parameters = [
        *command_parameters,
        *(parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in connection_parameters.values()),
    ]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command
