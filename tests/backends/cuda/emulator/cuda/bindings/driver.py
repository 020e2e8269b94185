"""CUDA's driver API on host memory. An allocation is a memfd, so its descriptor really can be shared."""

import ctypes
import mmap
import os
import threading
from enum import IntEnum
from types import SimpleNamespace

CUresult = IntEnum("CUresult", "CUDA_SUCCESS CUDA_ERROR_INVALID_VALUE CUDA_ERROR_INVALID_DEVICE", start=0)
SUCCESS = (CUresult.CUDA_SUCCESS,)
CU_MEMHOSTALLOC_PORTABLE = CU_MEMHOSTREGISTER_PORTABLE = 1
CUmemAllocationHandleType = SimpleNamespace(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR=1)
CUmemLocationType = SimpleNamespace(CU_MEM_LOCATION_TYPE_DEVICE=1)
CUmemAllocationType = SimpleNamespace(CU_MEM_ALLOCATION_TYPE_PINNED=1)
CUmemAccess_flags = SimpleNamespace(CU_MEM_ACCESS_FLAGS_PROT_READWRITE=3)
CUmemAllocationGranularity_flags = SimpleNamespace(CU_MEM_ALLOC_GRANULARITY_MINIMUM=0)
ALLOCATION_NAME = "emulated-device-memory"
MAP_FIXED = 0x10

pinned_ranges = {}
"""The size of each page-locked range by its address."""
_thread = threading.local()
_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_long,
)
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t


def get_context_stack():
    return vars(_thread).setdefault("contexts", [])


def require_context():
    """The real runtime would create a context on GPU 0 here."""
    assert get_context_stack(), "CUDA was called without a current context"


def CUmemAllocationProp():
    return SimpleNamespace(location=SimpleNamespace())


CUmemAccessDesc = CUmemAllocationProp


def cuInit(flags):
    return SUCCESS


def cuDeviceGet(index):
    return (*SUCCESS, index) if index < 2 else (CUresult.CUDA_ERROR_INVALID_DEVICE, None)


def cuDeviceGetUuid(device):
    return *SUCCESS, SimpleNamespace(bytes=bytes([device + 1] * 16))


def cuDevicePrimaryCtxRetain(device):
    return *SUCCESS, device


def cuCtxPushCurrent(context):
    get_context_stack().append(context)
    return SUCCESS


def cuCtxPopCurrent():
    return *SUCCESS, get_context_stack().pop()


def cuCtxGetCurrent():
    return *SUCCESS, len(get_context_stack())


def cuMemcpyAsync(destination, source, size, stream):
    require_context()
    ctypes.memmove(destination, source, size)
    return SUCCESS


def cuStreamSynchronize(stream):
    require_context()
    return SUCCESS


def cuMemAddressReserve(size, alignment, address, flags):
    require_context()
    return *SUCCESS, _libc.mmap(
        None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0
    )


def cuMemAddressFree(address, size):
    _libc.munmap(address, size)
    return SUCCESS


def cuMemHostAlloc(size, flags):
    _, address = cuMemAddressReserve(size, 0, 0, 0)
    pinned_ranges[address] = size
    return *SUCCESS, address


def cuMemFreeHost(address):
    require_context()
    return cuMemAddressFree(address, pinned_ranges.pop(address))


def cuMemHostRegister(address, size, flags):
    require_context()
    pinned_ranges[address] = size
    return SUCCESS


def cuMemHostUnregister(address):
    require_context()
    del pinned_ranges[address]
    return SUCCESS


def cuMemGetAllocationGranularity(properties, flags):
    return *SUCCESS, 2 << 20


def cuMemCreate(size, properties, flags):
    descriptor = _libc.memfd_create(f"{ALLOCATION_NAME}-{properties.location.id}".encode(), 1)
    os.ftruncate(descriptor, size)
    return *SUCCESS, descriptor


def cuMemRelease(handle):
    os.close(handle)
    return SUCCESS


def cuMemMap(address, size, offset, handle, flags):
    if size > os.fstat(handle).st_size:
        return (CUresult.CUDA_ERROR_INVALID_VALUE,)
    _libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | MAP_FIXED, handle, 0)
    return SUCCESS


def cuMemUnmap(address, size):
    require_context()
    return SUCCESS


def cuMemSetAccess(address, size, descriptions, count):
    return SUCCESS


def cuMemExportToShareableHandle(handle, handle_type, flags):
    return *SUCCESS, os.dup(handle)


def _get_name(descriptor):
    return os.readlink(f"/proc/self/fd/{descriptor}").removesuffix(" (deleted)")  # noqa: PTH115


def cuMemImportFromShareableHandle(descriptor, handle_type):
    if ALLOCATION_NAME not in _get_name(descriptor):
        return CUresult.CUDA_ERROR_INVALID_VALUE, None
    return *SUCCESS, os.dup(descriptor)


def cuMemGetAllocationPropertiesFromHandle(handle):
    return *SUCCESS, SimpleNamespace(location=SimpleNamespace(type=1, id=int(_get_name(handle)[-1])))
