"""Limits the caches to the memory that running calls have not reserved."""

import mmap

from lossd_server.engine.engine import Engine
from lossd_server.service.admission import AdmissionController, MemoryReservation

HEADROOM_DIVISOR = 16
"""The caches leave `limit / HEADROOM_DIVISOR` bytes free, so that the smallest calls need no eviction."""


class CacheEvictor:
    """Evicts heads, buffers and the pages of idle shared regions, which are resident while mapped."""

    def __init__(self, engine: Engine, admission: AdmissionController) -> None:
        self._engine, self._admission = engine, admission
        self.idle_regions: dict[mmap.mmap, None] = {}
        """An ordered set, least recently used first."""
        self.trim_caches()

    def trim_caches(self, ending: MemoryReservation | None = None) -> None:
        """Evicts what exceeds the free memory. The memory of `ending` counts as free, to keep its buffers."""
        host, device = self._admission.host, self._admission.device
        free_host_bytes = host.limit - host.limit // HEADROOM_DIVISOR - host.used
        free_host_bytes -= sum(map(len, self.idle_regions))
        free_device_bytes = device.limit - device.used
        if ending:
            free_host_bytes += ending.host_bytes
            free_device_bytes += ending.device_bytes
        while free_host_bytes < 0 and self.idle_regions:
            region = next(iter(self.idle_regions))
            del self.idle_regions[region]
            # This only drops the server's page table entries. The client's pages keep their contents.
            region.madvise(mmap.MADV_DONTNEED)
            free_host_bytes += len(region)
        self._engine.limit_caches(max(free_host_bytes, 0), free_device_bytes)
