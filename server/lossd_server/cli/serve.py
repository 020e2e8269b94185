"""`lossd serve`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from lossd_server.service.config import Config


def _build_option(name: str, metavar: str | None, help_text: str, **settings: Any) -> Any:
    return typer.Option(envvar=f"LOSSD_{name}", metavar=metavar, help=help_text, **settings)


def run_serve(
    listen: Annotated[str, _build_option("LISTEN", "HOST:PORT", "Port 0 picks a free one.")] = Config.listen,
    device: Annotated[str, _build_option("DEVICE", "NAME", "auto, cpu, cuda or cuda:N.")] = Config.device,
    memory_limit: Annotated[
        str | None,
        _build_option(
            "MEMORY_LIMIT", "SIZE", "The total for all calls, such as 4GiB.", show_default="half the memory"
        ),
    ] = None,
    queue_limit: Annotated[
        int, _build_option("QUEUE_LIMIT", "CALLS", "The maximum number of calls that wait for memory.", min=0)
    ] = Config.queue_limit,
    stall_timeout: Annotated[
        float,
        _build_option("STALL_TIMEOUT", "SECONDS", "Abort a call whose transfer stops for this time."),
    ] = Config.stall_timeout,
    drain_timeout: Annotated[
        float, _build_option("DRAIN_TIMEOUT", "SECONDS", "The timeout for in-flight calls after SIGTERM.")
    ] = Config.drain_timeout,
    stream_window: Annotated[
        str | None,
        _build_option(
            "STREAM_WINDOW",
            "SIZE",
            "The HTTP/2 flow-control window: 64KiB to 1GiB.",
            show_default="1/256 of the memory limit",
        ),
    ] = None,
    token_file: Annotated[
        Path | None, _build_option("TOKEN_FILE", "FILE", "One token per line, optionally followed by a name.")
    ] = None,
    tls_cert: Annotated[
        Path | None, _build_option("TLS_CERT", "FILE", "The server's certificate chain.")
    ] = None,
    tls_key: Annotated[Path | None, _build_option("TLS_KEY", "FILE", "The server's private key.")] = None,
    tls_client_ca: Annotated[
        Path | None, _build_option("TLS_CLIENT_CA", "FILE", "Require client certificates signed by this CA.")
    ] = None,
    allow_anonymous: Annotated[
        bool,
        _build_option("ALLOW_ANONYMOUS", None, "Allow a non-loopback address without authentication."),
    ] = False,
    shared_memory: Annotated[
        bool, _build_option("SHARED_MEMORY", None, "Let clients on this host call through shared memory.")
    ] = True,
    shared_memory_socket: Annotated[
        Path | None,
        _build_option("SHARED_MEMORY_SOCKET", "PATH", "A socket file, for clients in other containers."),
    ] = None,
    metrics_listen: Annotated[
        str | None, _build_option("METRICS_LISTEN", "HOST:PORT", "Serve Prometheus metrics here.")
    ] = None,
    log_level: Annotated[
        str, _build_option("LOG_LEVEL", "LEVEL", "debug (every call), info, warning or error.")
    ] = Config.log_level,
) -> None:
    """Run a server until SIGTERM or Ctrl-C. SIGHUP reloads the token file and the TLS files."""
    config = Config(**locals())
    from lossd_server.service import server

    server.serve(config)
