"""The engine's entry point: parses requests for a backend, and holds the state that they share."""

from functools import lru_cache

import lossd
from lossd._protocol.method import Method
from lossd.v1.service_pb2 import GetInfoResponse
from lossd_server.backends.base import Backend
from lossd_server.engine.batch.options import MAX_CLASSES
from lossd_server.engine.linear.cache import HeadCache
from lossd_server.engine.requests import Request, build_request
from lossd_server.losses.registry import LOSSES

MAX_CACHED_REQUESTS = 256
MAX_CACHED_HEADER_BYTES = 512


class Engine:
    """Any number of threads may use it at once."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.heads = HeadCache(backend)
        self.limits = {"classes": MAX_CLASSES}
        """Reported by `get_info`. The service adds its own."""
        backend, heads = self.backend, self.heads
        self._parse = lambda method, header: build_request(method, header, backend, heads)
        self._parse_cached = lru_cache(MAX_CACHED_REQUESTS)(self._parse)

    def parse_request(self, method: Method, header: bytes) -> Request:
        """Parses and validates a serialised header. It is cached, as a training loop repeats it."""
        return (self._parse_cached if len(header) <= MAX_CACHED_HEADER_BYTES else self._parse)(method, header)

    def get_info(self) -> GetInfoResponse:
        return GetInfoResponse(
            version=lossd.__version__,
            devices=[self.backend.device],
            losses=LOSSES,
            limits=self.limits,
            notes=self.backend.notes,
        )

    def limit_caches(self, host_bytes: int, device_bytes: int) -> None:
        """Limits what is kept between calls. Heads take precedence over idle buffers."""
        if self.backend.uses_host_memory:
            host_bytes -= self.heads.set_limit(host_bytes)
        else:
            device_bytes -= self.heads.set_limit(device_bytes)
        self.backend.limit_idle_memory(host_bytes, device_bytes)
