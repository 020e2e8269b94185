"""CuPy's streams, memory and cuBLAS on the host. All work is synchronous."""

import ctypes
import threading
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace

import ml_dtypes
import numpy as np
from cuda.bindings import driver

TOTAL_BYTES = 8 << 30
_thread = threading.local()


class OutOfMemoryError(MemoryError):
    pass


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id):
        self.ptr, self.size, self.owner, self.device_id = ptr, size, owner, device_id


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    def copy_from_host_async(self, source, size, stream):
        driver.cuMemcpyAsync(self.ptr, source, size, stream)

    def copy_to_host_async(self, destination, size, stream):
        driver.cuMemcpyAsync(destination, self.ptr, size, stream)


class MemoryPool:
    limit = TOTAL_BYTES

    def set_limit(self, size):
        self.limit = size

    def malloc(self, size):
        if size > self.limit:
            raise OutOfMemoryError(f"{size} bytes")
        block = np.full(size + 512, 0xFF, np.uint8)
        address = block.ctypes.data + -block.ctypes.data % 256
        return MemoryPointer(UnownedMemory(address, size, block, runtime.getDevice()), 0)

    def free_bytes(self):
        driver.require_context()
        return 0

    total_bytes = free_bytes


def get_allocator():
    return getattr(_thread, "allocator", None) or MemoryPool().malloc


def allocate(size):
    return get_allocator()(max(size, 1))


@contextmanager
def using_allocator(allocator):
    previous, _thread.allocator = getattr(_thread, "allocator", None), allocator
    try:
        yield
    finally:
        _thread.allocator = previous


class Stream:
    _handles = count(16)
    synchronization_count = 0

    def __init__(self, non_blocking=False, handle=None):
        self.ptr = next(self._handles) if handle is None else handle

    @classmethod
    def from_external(cls, source):
        return cls(handle=source.__cuda_stream__()[1])

    def synchronize(self):
        Stream.synchronization_count += 1

    def __enter__(self):
        vars(_thread).setdefault("streams", []).append(self)
        return self

    def __exit__(self, *exception):
        _thread.streams.pop()


Stream.null = Stream(handle=0)


def get_current_stream(device_id=-1):
    return (getattr(_thread, "streams", None) or [Stream.null])[-1]


class Device:
    compute_capability = "90"
    mem_info = TOTAL_BYTES, TOTAL_BYTES

    def __init__(self, index):
        self.id = index

    def __enter__(self):
        driver.cuCtxPushCurrent(self.id)

    def __exit__(self, *exception):
        driver.cuCtxPopCurrent()


def _get_pointer_attributes(address):
    driver.require_context()
    is_pinned = any(0 <= address - start < size for start, size in list(driver.pinned_ranges.items()))
    return SimpleNamespace(type=int(is_pinned))


def _run_gemm(
    handle, transa, transb, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc, *modes
):
    """cublasGemmEx as its documentation defines it, in column-major order."""
    driver.require_context()

    def view_matrix(address, data_type, row_count, column_count, stride, is_transposed=False):
        if is_transposed:
            return view_matrix(address, data_type, column_count, row_count, stride).T
        assert stride >= max(row_count, 1)
        dtype = np.dtype({0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}[data_type])
        memory = (ctypes.c_uint8 * (stride * column_count * dtype.itemsize)).from_address(address)
        return np.ndarray(
            (row_count, column_count), dtype, memory, strides=(dtype.itemsize, stride * dtype.itemsize)
        )

    assert a_type == b_type
    out = view_matrix(c, c_type, m, n, ldc)
    alpha, beta = (view_matrix(address, c_type, 1, 1, 1)[0, 0] for address in (alpha, beta))
    left, right = view_matrix(a, a_type, m, k, lda, transa), view_matrix(b, b_type, k, n, ldb, transb)
    out[...] = alpha * (left.astype(out.dtype) @ right.astype(out.dtype)) + (beta * out if beta else 0)


memory = SimpleNamespace(OutOfMemoryError=OutOfMemoryError)
device = SimpleNamespace(get_cublas_handle=lambda: 0)
runtime = SimpleNamespace(
    CUDA_R_32F=0, CUDA_R_64F=1, CUDA_R_16F=2, CUDA_R_16BF=14,
    CUDARuntimeError=type("CUDARuntimeError", (RuntimeError,), {}),
    getDevice=lambda: (driver.get_context_stack() or [0])[-1],
    getDeviceProperties=lambda index: {"name": b"emulated GPU"},
    memGetInfo=lambda: Device.mem_info,
    pointerGetAttributes=_get_pointer_attributes,
)  # fmt: skip
cublas = SimpleNamespace(
    CUBLAS_OP_N=0, CUBLAS_OP_T=1, CUBLAS_GEMM_DEFAULT=-1, CUBLAS_COMPUTE_32F=68, CUBLAS_COMPUTE_64F=70,
    CUBLAS_COMPUTE_32F_FAST_16BF=75, CUBLAS_COMPUTE_32F_FAST_TF32=77, gemmEx=_run_gemm,
)  # fmt: skip
