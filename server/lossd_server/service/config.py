"""The server's configuration. It defers its imports, because `lossd serve --help` loads it."""

from dataclasses import dataclass
from math import inf
from pathlib import Path

MIN_STREAM_WINDOW_BYTES, MAX_STREAM_WINDOW_BYTES = 64 << 10, 1 << 30
LOG_LEVELS = ("debug", "info", "warning", "error")


@dataclass(frozen=True)
class Config:
    """The options of `lossd serve`, documented in `docs/running.md`. The constructor checks ranges."""

    listen: str = "127.0.0.1:50051"
    device: str = "auto"
    memory_limit: str | None = None
    queue_limit: int = 256
    stall_timeout: float = 10.0
    drain_timeout: float = 300.0
    stream_window: str | None = None
    token_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    allow_anonymous: bool = False
    shared_memory: bool = True
    shared_memory_socket: Path | None = None
    metrics_listen: str | None = None
    log_level: str = "info"

    def __post_init__(self) -> None:
        from lossd import InvalidInput

        window_is_valid = (
            MIN_STREAM_WINDOW_BYTES <= self.get_stream_window_bytes(0) <= MAX_STREAM_WINDOW_BYTES
        )
        for name, is_valid, expected in (
            ("queue_limit", self.queue_limit >= 0, "at least 0"),
            ("stall_timeout", 0 < self.stall_timeout < inf, "a finite number of seconds above 0"),
            ("drain_timeout", 0 < self.drain_timeout < inf, "a finite number of seconds above 0"),
            ("stream_window", window_is_valid, "between 64KiB and 1GiB"),
            ("log_level", self.log_level.lower() in LOG_LEVELS, f"one of {', '.join(LOG_LEVELS)}"),
        ):
            if not is_valid:
                flag = "--" + name.replace("_", "-")
                raise InvalidInput(f"{flag} must be {expected}, got {getattr(self, name)!r}", name)

    def get_stream_window_bytes(self, memory_limit: int) -> int:
        """gRPC may buffer one window for each stream, so the default depends on `memory_limit`."""
        from lossd_server.service.byte_size import parse_byte_size

        if self.stream_window is None:
            return min(max(memory_limit // 256, 1 << 20), 32 << 20)
        return parse_byte_size("--stream-window", self.stream_window)
