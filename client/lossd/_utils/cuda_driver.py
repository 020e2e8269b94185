"""The calls to CUDA's driver that the client and the server share. Importing it needs `cuda-bindings`."""

import logging
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from queue import SimpleQueue
from typing import Any, Self

from cuda.bindings import driver

log = logging.getLogger(__name__)

_FILE_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_DEVICE_LOCATION = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE


class DriverError(OSError):
    """A call to CUDA's driver failed."""


def call_driver(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function of `cuda.bindings.driver`, and returns its value, if it has one."""
    result = function(*arguments)
    if result[0]:
        raise DriverError(f"{function.__name__} failed with {result[0].name}")
    return result[-1]


class PrimaryContext:
    """A GPU's primary context, which all libraries in a process share. `with` makes it current.

    Unlike `cudaSetDevice`, leaving the block never creates a context on the previous device.
    """

    def __init__(self, device_index: int) -> None:
        call_driver(driver.cuInit, 0)
        device = call_driver(driver.cuDeviceGet, device_index)
        self.device_index = device_index
        self.uuid = bytes(call_driver(driver.cuDeviceGetUuid, device).bytes)
        self._handle = call_driver(driver.cuDevicePrimaryCtxRetain, device)
        self._releases: SimpleQueue[Callable[[], object]] = SimpleQueue()
        threading.Thread(target=self._run_releases, name="lossd-cuda-release", daemon=True).start()

    def __enter__(self) -> None:
        call_driver(driver.cuCtxPushCurrent, self._handle)

    def __exit__(self, *exception: object) -> None:
        driver.cuCtxPopCurrent()

    def release_later(self, release: Callable[[], object]) -> None:
        """Calls `release` on a background thread, because freeing CUDA memory waits for the whole device."""
        self._releases.put(release)

    def release_with(self, owner: object, release: Callable[[], object]) -> None:
        """Calls `release_later(release)` once `owner` has been garbage-collected."""
        weakref.finalize(owner, self.release_later, release).atexit = False

    def _run_releases(self) -> None:
        while True:
            try:
                self._run_release(self._releases.get())
            except Exception:  # The thread must outlive a failure.
                log.exception("could not release memory of cuda:%d", self.device_index)

    def _run_release(self, release: Callable[[], object]) -> None:
        with self:
            release()


get_primary_context = cache(PrimaryContext)


def copy_on_device(destination: int, source: int, byte_count: int, stream: int) -> None:
    """Enqueues a copy between two addresses, in the current context."""
    call_driver(driver.cuMemcpyAsync, destination, source, byte_count, stream)


def synchronize_stream(stream: int) -> None:
    call_driver(driver.cuStreamSynchronize, stream)


class DeviceRegion:
    """GPU memory that processes share as a file descriptor, through CUDA's virtual memory API.

    It is unmapped when this object is collected, and freed when no process maps it.
    """

    def __init__(self, context: PrimaryContext, handle: Any, size: int, cleanup: ExitStack) -> None:
        self.context, self.size, self._handle = context, size, handle
        address = call_driver(driver.cuMemAddressReserve, size, 0, 0, 0)
        cleanup.callback(driver.cuMemAddressFree, address, size)
        # This fails if the allocation is smaller than `size`.
        call_driver(driver.cuMemMap, address, size, 0, handle, 0)
        cleanup.callback(driver.cuMemUnmap, address, size)
        access = driver.CUmemAccessDesc()
        access.location.type, access.location.id = _DEVICE_LOCATION, context.device_index
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        call_driver(driver.cuMemSetAccess, address, size, [access], 1)
        self.address = int(address)
        context.release_with(self, cleanup.pop_all().close)

    @classmethod
    def allocate(cls, context: PrimaryContext, min_size: int) -> Self:
        """A new region of at least `min_size` bytes."""
        properties = driver.CUmemAllocationProp()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type, properties.location.id = _DEVICE_LOCATION, context.device_index
        properties.requestedHandleTypes = _FILE_DESCRIPTOR
        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        with context, ExitStack() as cleanup:
            size = min_size + -min_size % call_driver(
                driver.cuMemGetAllocationGranularity, properties, minimum
            )
            handle = call_driver(driver.cuMemCreate, size, properties, 0)
            cleanup.callback(driver.cuMemRelease, handle)
            return cls(context, handle, size, cleanup)

    @classmethod
    def import_descriptor(cls, context: PrimaryContext, descriptor: int, size: int) -> Self:
        """Maps the region of another process. The caller still has to close `descriptor`."""
        with context, ExitStack() as cleanup:
            handle = call_driver(driver.cuMemImportFromShareableHandle, descriptor, _FILE_DESCRIPTOR)
            cleanup.callback(driver.cuMemRelease, handle)
            location = call_driver(driver.cuMemGetAllocationPropertiesFromHandle, handle).location
            if (location.type, location.id) != (_DEVICE_LOCATION, context.device_index):
                raise DriverError(f"the region is not memory of cuda:{context.device_index}")
            return cls(context, handle, size, cleanup)

    def export_descriptor(self) -> int:
        """A new file descriptor for `import_descriptor`, which the caller has to close."""
        with self.context:
            return int(call_driver(driver.cuMemExportToShareableHandle, self._handle, _FILE_DESCRIPTOR, 0))
