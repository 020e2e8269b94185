"""The CUDA backend: the fused kernels, cuBLAS and the transfers, on a real device."""

import threading
import uuid
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver

from lossd import InvalidInput, Overloaded, Unavailable
from lossd._utils.arrays import get_axis_order, view_with_axis_order
from lossd._utils.buffer_pool import BufferPool
from lossd._utils.cuda_driver import DeviceRegion, DriverError, call_driver, synchronize_stream
from lossd._utils.device_arrays import DeviceArray
from lossd_server.backends.base import Array, DeviceStatistics, LossPass, Total
from lossd_server.backends.context import CallContext
from lossd_server.backends.cuda import self_test
from lossd_server.backends.cuda.compiler import WARP_SIZE, KernelVariant, compile_kernel, prepare_launch
from lossd_server.backends.cuda.device import CallerMemory, Device, StreamScope, view_device_memory
from lossd_server.backends.cuda.fused import FusedBackend
from lossd_server.backends.cuda.matmul import run_gemm
from lossd_server.backends.cuda.transfer import TransferManager
from lossd_server.backends.reference import ReferenceBackend

ADMISSION_FRACTION = 0.8
"""Of the memory that is free at start-up, the fraction that calls are admitted against."""


class CudaBackend(FusedBackend):
    xp = cupy
    uses_host_memory = False
    host_backend = ReferenceBackend()
    target_block_bytes = 128 << 20
    max_block_bytes = 2304 << 20
    """Holds 2,048 rows of 262,144 classes."""
    min_block_rows = 2048

    def __init__(self, index: int) -> None:
        super().__init__()
        self.gpu = Device(index)
        self.device = f"cuda:{index}"
        self.device_uuid = self.gpu.context.uuid
        self.device_memory = int(ADMISSION_FRACTION * self.gpu.initial_free_bytes)
        if self.device_memory < 8 * self.max_block_bytes:
            self.max_block_bytes = self.device_memory // 8
        self.notes = [self.gpu.name]
        self.buffers = BufferPool(allocate=self.gpu.allocate_pinned)
        self.transfers = TransferManager(self.gpu)
        self._loaded_kernels: dict[Any, tuple[Any, int]] = {}
        self._compile_lock = threading.Lock()
        self_test.check_backend(self)

    def open_session(self, caller_array: DeviceArray | None = None) -> "_Session":
        if caller_array is not None and caller_array.device_index != self.gpu.index:
            caller_array = None  # `import_array` rejects it by name.
        return _Session(self, caller_array)

    def synchronize(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def limit_idle_memory(self, host_bytes: int, device_bytes: int) -> None:
        super().limit_idle_memory(host_bytes, device_bytes)
        with self.gpu.context:
            self.gpu.trim_pool(min(device_bytes, self.gpu.max_idle_bytes))

    def enqueue_passes(self, scores: Array, passes: Sequence[LossPass], context: CallContext) -> list[Total]:
        if not isinstance(scores, np.ndarray):
            return super().enqueue_passes(scores, passes, context)
        outer, _, inner = scores.shape
        transfers = self.transfers

        def run_chunk(items: slice) -> list[float]:
            context.raise_if_cancelled()
            device_scores = transfers.upload(scores[items])
            chunk_passes = [loss_pass.select_items(items, inner) for loss_pass in passes]
            host_gradient = chunk_passes[-1].gradient
            if host_gradient is not None:
                is_in_place = host_gradient.dtype == scores.dtype
                gradient = (
                    device_scores if is_in_place else cupy.empty(host_gradient.shape, host_gradient.dtype)
                )
                chunk_passes[-1] = replace(chunk_passes[-1], gradient=gradient)
            totals = FusedBackend.enqueue_passes(self, device_scores, chunk_passes, context)
            if host_gradient is not None:
                transfers.download(gradient, host_gradient)
            return self.read_totals(totals)

        # A few large items are one chunk, so that their copy can use all threads.
        item_bytes = scores[0].nbytes
        has_few_large_items = item_bytes > transfers.chunk_bytes and outer < transfers.thread_count
        chunk_length = outer if has_few_large_items else max(transfers.chunk_bytes // item_bytes, 1)
        chunk_totals = transfers.map_chunks(run_chunk, outer, chunk_length)
        return [sum(totals) for totals in zip(*chunk_totals, strict=True)]

    def read_arrays(self, arrays: Sequence[Any]) -> list[Any]:
        return self.gpu.read_arrays(arrays)

    def matmul(
        self,
        left: Array,
        right: Array,
        out: Array,
        *,
        scale: float = 1.0,
        accumulate: bool = False,
        precision: str = "highest",
    ) -> Array:
        if not self.tensor_core_dtypes:
            return super().matmul(left, right, out, scale=scale, accumulate=accumulate)
        run_gemm(left, right, out, scale, accumulate, precision)
        return out

    def launch(self, variant: KernelVariant, operands: Any, program_count: int) -> None:
        arguments, operand_key = prepare_launch(operands)
        if (loaded := self._loaded_kernels.get((variant, operand_key))) is None:
            loaded = self._loaded_kernels[variant, operand_key] = self._load_kernel(variant, operands)
        kernel, shared_bytes = loaded
        kernel((program_count,), (WARP_SIZE * variant.tiling.warp_count,), arguments, shared_mem=shared_bytes)

    def _load_kernel(self, variant: KernelVariant, operands: Any) -> tuple[Any, int]:
        with self._compile_lock:
            compiled = compile_kernel(variant, operands, self.gpu.capability)
        # Triton's own launcher needs PyTorch and a C compiler, so CuPy loads the binary from Triton's cache.
        path = compiled.metadata_group[f"{compiled.name}.cubin"]
        kernel = cupy.RawModule(path=path).get_function(compiled.name)
        kernel.max_dynamic_shared_size_bytes = compiled.metadata.shared
        return kernel, compiled.metadata.shared

    def empty(self, shape: Sequence[int], dtype: np.dtype) -> Array:
        return cupy.ndarray(shape, dtype)

    def allocate_scratch(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        # The pool is several microseconds faster than the caller's allocator.
        return cupy.ndarray(shape, dtype, self.gpu.pool.malloc(shape[0] * dtype.itemsize))

    def import_array(self, name: str, array: Any) -> Array:
        if not isinstance(array, DeviceArray):
            return array
        if array.device_index != self.gpu.index:
            raise InvalidInput(
                f"{name} is on cuda:{array.device_index}, but this client computes on {self.device}. "
                f"Use LocalClient('cuda:{array.device_index}'), or move the array",
                name,
            )
        if array.stream not in (None, cupy.cuda.get_current_stream().ptr):
            synchronize_stream(array.stream or 0)
        if isinstance(array.value, cupy.ndarray):
            return array.value
        return cupy.from_dlpack(array.library.to_dlpack(array.value))

    def export_array(self, array: Array, caller_array: DeviceArray) -> Any:
        library, array = caller_array.library, self.to_device(array)
        memory = array.data.mem
        if isinstance(memory, CallerMemory):
            offset = array.data.ptr - memory.ptr
            return library.view_bytes(memory.buffer, offset, array.dtype, array.shape, array.strides)
        return library.from_dlpack(array)

    def to_device(self, array: Array) -> Array:
        if not isinstance(array, np.ndarray):
            return array
        order = get_axis_order(array)
        uploaded = self.transfers.upload(self.make_dense(array.transpose(order), array.dtype))
        return view_with_axis_order(uploaded, array.shape, order)

    def to_host(self, array: Array) -> np.ndarray:
        if isinstance(array, np.ndarray):
            return array
        order = get_axis_order(array)
        dense = self.make_dense(array.transpose(order), array.dtype)
        host_array = self.buffers.empty(dense.shape, dense.dtype)
        self.transfers.download(dense, host_array)
        return view_with_axis_order(host_array, array.shape, order)

    def map_device_region(self, descriptor: int, size: int) -> Array:
        region = DeviceRegion.import_descriptor(self.gpu.context, descriptor, size)
        with self.gpu.context:
            return view_device_memory(region.address, size, region, self.gpu.index)

    def register_host_region(self, memory: Any) -> np.ndarray:
        region = np.frombuffer(memory, np.uint8)
        address = region.ctypes.data
        try:
            with self.gpu.context:
                call_driver(
                    driver.cuMemHostRegister, address, region.size, driver.CU_MEMHOSTREGISTER_PORTABLE
                )
        except DriverError as error:
            self.report_disabled_path("pinning of shared memory", "its copies are staged", error)
        else:
            self.gpu.context.release_with(region, partial(_unregister_host_region, address, memory))
        return region

    def get_device_statistics(self) -> DeviceStatistics:
        import pynvml

        with self.gpu.context:
            pool_bytes = self.gpu.pool.total_bytes()
            free_bytes, total_bytes = cupy.cuda.runtime.memGetInfo()
        try:
            utilization = pynvml.nvmlDeviceGetUtilizationRates(self._nvml_handle).gpu / 100
        except pynvml.NVMLError:  # A MIG instance has no utilisation.
            utilization = float("nan")
        transferred_bytes = dict(self.transfers.transferred_bytes)
        return DeviceStatistics(
            pool_bytes, total_bytes - free_bytes, total_bytes, utilization, transferred_bytes
        )

    @cached_property
    def _nvml_handle(self) -> Any:
        import pynvml

        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid.UUID(bytes=self.gpu.context.uuid)}")


def _unregister_host_region(address: int, memory: Any) -> None:
    """`memory` is an argument so that it stays mapped until now."""
    call_driver(driver.cuMemHostUnregister, address)


class _Session(StreamScope):
    """A `StreamScope` that turns failures of the device into lossd's errors."""

    __slots__ = ("_backend",)

    def __init__(self, backend: CudaBackend, caller_array: DeviceArray | None) -> None:
        super().__init__(backend.gpu, caller_array)
        self._backend = backend

    def __exit__(self, error_type: type[BaseException] | None, *exception: Any) -> None:
        backend = self._backend
        try:
            super().__exit__(error_type, *exception)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            # Synchronising fails only after a kernel fault, which fails every later call of the process.
            backend.is_device_lost = True
            raise Unavailable(f"{backend.device} has failed: {error}") from error
        if error_type and issubclass(error_type, cupy.cuda.memory.OutOfMemoryError):
            raise Overloaded(f"{backend.device} is out of memory: {exception[0]}") from exception[0]
