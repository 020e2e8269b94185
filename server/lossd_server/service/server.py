"""The server's lifecycle: startup, periodic maintenance and graceful shutdown."""

import asyncio
import logging
import signal
from collections import deque
from contextlib import AsyncExitStack
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from time import monotonic
from typing import Any

import grpc
import psutil
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from lossd import Error, InvalidInput
from lossd._protocol.address import Address, parse_address
from lossd._protocol.codec import MAX_MESSAGE_BYTES
from lossd._protocol.rpcs import KEEPALIVE_MS, SERVICE, TRANSFER_OPTIONS
from lossd._protocol.shared_memory import find_unsupported_reason
from lossd_server.backends import open_backend
from lossd_server.cgroup import read_memory_limit
from lossd_server.engine.engine import Engine
from lossd_server.service.admission import AdmissionController
from lossd_server.service.authentication import AuthenticationInterceptor, Authenticator, TokenStore
from lossd_server.service.byte_size import parse_byte_size
from lossd_server.service.certificates import ServerCertificates, load_certificates
from lossd_server.service.config import Config
from lossd_server.service.dispatcher import MAX_STREAMS, SHUTDOWN_REASON, Dispatcher
from lossd_server.service.grpc_transport import LossServicer
from lossd_server.service.json_logging import configure_logging
from lossd_server.service.metrics import Metrics, add_gauge, add_labelled_gauge
from lossd_server.service.process import configure_process, freeze_gc
from lossd_server.service.reloading import Reloadable
from lossd_server.service.shared_memory_transport import SharedMemoryListener
from lossd_server.service.stall_detection import StallDetector
from lossd_server.service.stream_reset import enable_stream_reset

logger = logging.getLogger(__name__)

MAINTENANCE_INTERVAL_SECONDS = 0.1
FILE_POLL_INTERVAL_SECONDS = 0.5
_SERVER_OPTIONS = TRANSFER_OPTIONS | {
    # Otherwise a second server would silently share the port.
    "grpc.so_reuseport": 0,
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    # Scores compress poorly, and a small message could decompress to gigabytes.
    "grpc.compression_enabled_algorithms_bitset": 1 << grpc.Compression.NoCompression,
    "grpc.max_concurrent_streams": MAX_STREAMS // 4,
    # BDP probing enlarges every stream's window, and with it gRPC's buffers for queued calls.
    "grpc.http2.bdp_probe": 0,
    "grpc.keepalive_time_ms": 3 * KEEPALIVE_MS,
    "grpc.keepalive_timeout_ms": KEEPALIVE_MS,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": KEEPALIVE_MS // 4,
    "grpc.http2.max_pings_without_data": 0,
    # A client resolves the host name only when it reconnects, so this lets it discover new replicas.
    "grpc.max_connection_age_ms": 300_000,
}


def serve(config: Config) -> None:
    """Runs a server until SIGTERM or SIGINT."""
    loop_factory = import_module("uvloop").new_event_loop if find_spec("uvloop") else None
    asyncio.run(Server(config).run(), loop_factory=loop_factory)


class Server:
    def __init__(self, config: Config) -> None:
        """Rejects an invalid or unsafe configuration before any socket is opened."""
        self._config = config
        self._address = parse_listen_address(config)
        self._metrics_address = config.metrics_listen and parse_address(
            "--metrics-listen", config.metrics_listen
        )
        path = config.token_file
        self._tokens = Reloadable("tokens", partial(TokenStore, path), path) if path else None
        self._certificates = _load_tls_files(config)
        if config.memory_limit is None:
            memory = int(min(psutil.virtual_memory().total, read_memory_limit())) // 2
        else:
            memory = parse_byte_size("--memory-limit", config.memory_limit)
        configure_process(config.get_stream_window_bytes(memory))
        configure_logging(config.log_level)

        self._engine = Engine(open_backend(config.device))
        device_memory = self._engine.backend.device_memory
        self._engine.limits.update(
            memory=memory,
            device_memory=device_memory,
            queue=config.queue_limit,
            message_size=MAX_MESSAGE_BYTES,
            stream_window=config.get_stream_window_bytes(memory),
        )
        self._admission = AdmissionController(memory, device_memory, config.queue_limit)
        self._metrics = Metrics(self._admission, self._engine.backend)
        self._dispatcher = Dispatcher(
            self._engine, self._admission, self._metrics, Authenticator(self._tokens)
        )
        if not find_spec("uvloop"):
            logger.warning(note := "uvloop is not installed on the server, so small calls are slower")
            self._dispatcher.notes.append(note)
        self._stall_detector = StallDetector(self._dispatcher.streams, config.stall_timeout)
        self._new_certificates: deque[Any] = deque(maxlen=1)
        self._signal_count, self._is_reload_requested, self._file_poll_time = 0, False, 0.0
        add_gauge(
            "reload_failed",
            "1 while a changed token file or TLS file is invalid.",
            lambda: any(files and files.has_failed for files in (self._tokens, self._certificates)),
        )
        if certificates := self._certificates:
            add_labelled_gauge(
                "certificate_expiry_timestamp_seconds",
                "The Unix time at which a certificate expires.",
                "certificate",
                lambda: certificates.value.expiry_times,
            )

    async def run(self) -> None:
        for signal_number in signal.SIGTERM, signal.SIGINT:
            signal.signal(signal_number, self._count_signal)
        if hasattr(signal, "SIGHUP"):
            signal.signal(signal.SIGHUP, self._request_reload)
        async with AsyncExitStack() as cleanup:
            server, health_servicer = await self._start_listeners(cleanup)
            while not (self._signal_count or self._engine.backend.is_device_lost):
                await self._run_maintenance()
            logger.info("stopping, once the calls in flight have ended")
            self._dispatcher.is_draining = True
            await health_servicer.enter_graceful_shutdown()
            deadline = monotonic() + self._config.drain_timeout
            # This closes the port and sends GOAWAY. The `stop` in `cleanup` shortens the grace period.
            stopping = asyncio.create_task(server.stop(self._config.drain_timeout + 1))
            while self._dispatcher.has_active_calls and self._signal_count < 2 and monotonic() < deadline:
                await self._run_maintenance()
            for stream in self._dispatcher.streams:
                stream.abort_stream(SHUTDOWN_REASON)
        await stopping
        # The threads of aborted calls need the event loop to release their memory.
        while self._admission.running:
            await asyncio.sleep(MAINTENANCE_INTERVAL_SECONDS)
        if self._engine.backend.is_device_lost:
            raise Error(f"{self._engine.backend.device} has failed permanently, so the server has stopped")

    def _count_signal(self, *_: object) -> None:
        self._signal_count += 1

    def _request_reload(self, *_: object) -> None:
        self._is_reload_requested = True

    async def _run_maintenance(self) -> None:
        await asyncio.sleep(MAINTENANCE_INTERVAL_SECONDS)
        self._stall_detector.abort_stalled_streams()
        self._admission.start_queued_calls()
        self._engine.backend.buffers.evict_idle_buffers()
        if self._is_reload_requested or monotonic() > self._file_poll_time + FILE_POLL_INTERVAL_SECONDS:
            self._reload_files()

    def _reload_files(self) -> None:
        force, self._is_reload_requested, self._file_poll_time = self._is_reload_requested, False, monotonic()
        if self._tokens and self._tokens.poll_files(force):
            self._dispatcher.refresh_callers()
        if self._certificates and self._certificates.poll_files(force):
            self._new_certificates.append(self._certificates.value.configuration)

    async def _start_listeners(self, cleanup: AsyncExitStack) -> tuple[grpc.aio.Server, Any]:
        """Opens the sockets, and returns the gRPC server and its health service."""
        enable_stream_reset()
        shared_memory = self._start_shared_memory()
        if shared_memory:
            cleanup.push_async_callback(shared_memory.close)
        servicer = LossServicer(self._dispatcher, self._metrics, shared_memory, self._config.stall_timeout)
        server = grpc.aio.server(
            handlers=[servicer.build_handler()],
            interceptors=[AuthenticationInterceptor(self._tokens, servicer.reject_unauthenticated)]
            if self._tokens
            else None,
            options=[
                *_SERVER_OPTIONS.items(),
                ("grpc.http2.lookahead_bytes", self._engine.limits["stream_window"]),
            ],
        )
        health_servicer = health.aio.HealthServicer()
        await health_servicer.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
        reflection.enable_server_reflection((SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME), server)

        address = self._bind_port(server)
        metrics = self._metrics_address and self._metrics.start_http_server(self._metrics_address)
        await server.start()
        cleanup.push_async_callback(server.stop, 1.0)
        freeze_gc()
        fields = {"address": str(address), "device": self._engine.backend.device, **self._engine.limits}
        logger.info("serving", extra=fields)
        print(f"listening on {address}" + (f"\nmetrics on {metrics}" if metrics else ""), flush=True)
        return server, health_servicer

    def _start_shared_memory(self) -> SharedMemoryListener | None:
        """Starts the listener, or reports in the log and in `GetInfo` why it is unavailable."""
        config = self._config
        reason = find_unsupported_reason() if config.shared_memory else "--no-shared-memory is set"
        if reason is None:
            return SharedMemoryListener(
                self._dispatcher,
                config.shared_memory_socket,
                self._admission.host.limit,
                config.stall_timeout,
            )
        note = f"shared memory is unavailable on the server: {reason}"
        logger.log(logging.WARNING if config.shared_memory else logging.INFO, note)
        self._dispatcher.notes.append(note)
        return None

    def _pop_new_certificates(self) -> Any:
        return self._new_certificates.pop() if self._new_certificates else None

    def _bind_port(self, server: grpc.aio.Server) -> Address:
        address = str(self._address)
        try:
            if certificates := self._certificates:
                # gRPC calls the function before each handshake, and keeps its certificates if it gets None.
                credentials = grpc.dynamic_ssl_server_credentials(
                    certificates.value.configuration,
                    self._pop_new_certificates,
                    require_client_authentication=self._config.tls_client_ca is not None,
                )
                return self._address._replace(port=server.add_secure_port(address, credentials))
            return self._address._replace(port=server.add_insecure_port(address))
        except RuntimeError:
            raise Error(
                f"cannot listen on {address}: the port is in use, or the address is not local"
            ) from None


def parse_listen_address(config: Config) -> Address:
    """Parses `--listen`. A non-loopback address requires authentication or `--allow-anonymous`."""
    address = parse_address("--listen", config.listen)
    if not (address.is_loopback or config.token_file or config.tls_client_ca or config.allow_anonymous):
        raise InvalidInput(
            f"anyone who can reach {address} could use this server. Give --token-file or --tls-client-ca "
            "or, on a trusted network, --allow-anonymous",
            "listen",
        )
    return address


def _load_tls_files(config: Config) -> Reloadable[ServerCertificates] | None:
    if not (config.tls_cert or config.tls_key or config.tls_client_ca):
        return None
    if not (config.tls_cert and config.tls_key):
        raise InvalidInput(
            "TLS requires both --tls-cert and --tls-key", "tls_key" if config.tls_cert else "tls_cert"
        )
    paths = config.tls_cert, config.tls_key, config.tls_client_ca
    return Reloadable("certificates", partial(load_certificates, *paths), *paths)
