"""The interface of a backend. It does not validate its operands: the engine has done so."""

import logging
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import numpy as np

from lossd._utils.arrays import BFLOAT16
from lossd._utils.buffer_pool import BufferPool
from lossd_server.backends.context import CallContext
from lossd_server.backends.partitioning import split_array
from lossd_server.losses.classification import NEXT_ARGMAX
from lossd_server.losses.formula import Formula, Pointwise, SoftmaxConstants
from lossd_server.losses.ranking import ARGMAX
from lossd_server.losses.weighting import multiply_no_nan

log = logging.getLogger(__name__)

type Array = Any
"""A NumPy or CuPy array."""
type Total = Any
"""A float or, from an asynchronous backend, a float64 device array of partial sums."""

FLOAT64, FLOAT32, FLOAT16 = np.dtype("float64"), np.dtype("float32"), np.dtype("float16")
INT64, INT32, INT8 = np.dtype("int64"), np.dtype("int32"), np.dtype("int8")
HALF_FLOATS = frozenset({FLOAT16, BFLOAT16})
FLOATS = HALF_FLOATS | {FLOAT64, FLOAT32}
MAX_SELECTION_PASSES = 64
"""`select_top_k` makes one pass for each rank up to this many, and otherwise sorts."""


@cache
def get_compute_dtype(dtype: np.dtype) -> np.dtype:
    """The float in which scores of `dtype` are computed."""
    return FLOAT32 if dtype in FLOATS and dtype.itemsize < 8 else FLOAT64


@cache
def get_gradient_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of `dzdx`. float16 is widened, because the gradient of a large mean underflows in it."""
    return dtype if dtype == BFLOAT16 else get_compute_dtype(dtype)


def get_exact_float_dtype(dtype: np.dtype) -> np.dtype:
    """A float in which labels of `dtype` can be compared by value."""
    return FLOAT32 if dtype.itemsize <= 2 or dtype == FLOAT32 else FLOAT64


def get_kernel_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which kernels read scores of `dtype`."""
    return dtype if dtype in FLOATS else FLOAT64


def is_dense(array: Array, dtype: np.dtype) -> bool:
    """Whether `array` is an aligned C-contiguous array of `dtype`."""
    flags = array.flags
    return array.dtype == dtype and flags.c_contiguous and getattr(flags, "aligned", True)


def get_address(array: Array) -> int:
    """The address of the first element of `array`."""
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


class LayoutProtocol(Protocol):
    """How scores, with their axes ordered from slowest to fastest, map to (outer, D, inner)."""

    shape: tuple[int, int, int]
    class_axis: int
    """For an attribute loss, in which every score is a position, the rank."""


class LabelEncoding(NamedTuple):
    """An encoded label is `function(label, *constants)`, stored as `dtype`."""

    function: Callable[..., Any]
    constants: tuple[float, float, float, float]
    dtype: np.dtype


class LabelStatistics(NamedTuple):
    """Sums over a batch's encoded labels."""

    valid_count: float
    invalid_count: float
    weight: float
    """The sum of the valid positions' weights."""


@dataclass(slots=True)
class LossPass:
    """One formula applied to a batch.

    Arrays are C-contiguous and, except for `gradient`, on the device. Per-position arrays are flat.
    `weights` may be float32; it and the other per-position floats otherwise have the compute dtype.
    """

    formula: Formula
    hyperparameter: float
    encoded_labels: Array
    """Each position's class (int32) or presence (int8, or a float if soft); negative if it is ignored."""
    weights: Array | None = None
    soft_labels: Array | None = None
    """Class probabilities, in the shape of the scores."""
    class_weights: Array | None = None
    """(D,). For a pointwise formula, a cycle: position i has the weight at index i modulo its length."""
    losses: Array | None = None
    """Receives each position's weighted loss."""
    gradient: Array | None = None
    """Receives the gradient. It is in the scores' memory space, and in the last pass it may alias them."""
    factor: float = 1.0
    """Multiplies the gradient."""
    dzdy: Array | None = None
    """Multiplies each position's gradient."""
    divisor: Array | None = None
    """Asynchronous backends only: one float64 that divides `factor`. If it is 0, so is the gradient."""
    entropy: Array | None = None
    """Receives each position's entropy. It is set if and only if the formula has `compute_entropy`."""
    constants: SoftmaxConstants = SoftmaxConstants()  # noqa: RUF009 (it is immutable)

    def select_items(self, items: slice | Array, positions_per_item: int) -> "LossPass":
        """This pass for some `items` of the outer axis. An index array yields copies, a slice views."""

        def select_positions(array: Array | None) -> Array:
            if array is None:
                return None
            if positions_per_item == 1:
                return array[items]
            return array.reshape(-1, positions_per_item)[items].reshape(-1)

        class_weights = self.class_weights
        if class_weights is not None and isinstance(self.formula, Pointwise):
            class_weights = _select_from_cycle(class_weights, items, positions_per_item)
        return LossPass(
            self.formula,
            self.hyperparameter,
            select_positions(self.encoded_labels),
            select_positions(self.weights),
            None if self.soft_labels is None else self.soft_labels[items],
            class_weights,
            select_positions(self.losses),
            None if self.gradient is None else self.gradient[items],
            self.factor,
            select_positions(self.dzdy),
            self.divisor,
            select_positions(self.entropy),
            self.constants,
        )


def _select_from_cycle(cycle: Array, items: slice | Array, positions_per_item: int) -> Array:
    """The cycle for some `items`. Its length is a divisor or a multiple of `positions_per_item`."""
    if len(cycle) <= positions_per_item:
        return cycle
    rows = cycle.reshape(-1, positions_per_item)
    if not isinstance(items, slice):
        return rows[items % len(rows)].reshape(-1)
    start, length = items.start % len(rows), min(items.stop - items.start, len(rows))
    return np.concatenate([rows[start : start + length], rows[: max(start + length - len(rows), 0)]]).ravel()


class DeviceStatistics(NamedTuple):
    """A GPU's state, for the metrics."""

    pool_bytes: int
    """The memory that this process's pool holds, in use or idle."""
    used_bytes: int
    """The memory that all processes hold."""
    total_bytes: int
    utilization: float
    """The fraction of recent time in which any process ran a kernel."""
    transferred_bytes: dict[str, int]
    """By direction, since start-up."""


class Backend(ABC):
    """Runs loss formulas and matrix products on one device. Any number of threads may use it at once."""

    xp: ModuleType = np
    device = "cpu"
    device_memory = 0
    """The bytes of GPU memory that calls may use."""
    device_uuid = b""
    """The UUID of the GPU, if `map_device_region` is available."""
    uses_host_memory = True
    """Whether this backend's arrays are NumPy arrays."""
    is_asynchronous = False
    """Whether `enqueue_passes` and `enqueue_encode` return device arrays, which `read_arrays` waits for."""
    is_device_lost = False
    """Set after an unrecoverable device failure. The server must then report itself unhealthy and exit."""
    block_bytes = sys.maxsize
    """The maximum size of a block in which a strided view is copied."""

    target_block_bytes = 8 << 20
    """The preferred size of a temporary. On a CPU, it fits in the cache."""
    max_block_bytes = 128 << 20
    """The maximum size of the features and scores of a block of rows."""
    min_block_rows = 1024
    """BLAS repacks or rereads the weights for each block, which takes this many rows to amortise."""
    row_alignment = 1
    """The row stride of a block of scores is padded to a multiple of this many elements."""
    tensor_core_dtypes: frozenset[np.dtype] = frozenset()
    """The 16-bit floats that `matmul` multiplies without widening them."""

    def __init__(self) -> None:
        self.buffers = BufferPool()
        """The host memory that this backend reads fastest."""
        self.notes: list[str] = []
        """Reported by `info()`."""

    @abstractmethod
    def encode_labels(
        self, labels: Array, encoding: LabelEncoding, weights: Array | None, context: CallContext
    ) -> tuple[Array, LabelStatistics]:
        """Encodes flat `labels` into a new array, and sums them under `weights`."""

    @abstractmethod
    def run_passes(self, scores: Array, passes: Sequence[LossPass], context: CallContext) -> list[float]:
        """Fills in the outputs of each pass, and returns each pass's total.

        Args:
            scores: (outer, D, inner), on the host or the device. It is C-contiguous, except that the rows
                of categorical scores with `inner` 1 may be padded to `row_alignment`, as the gradient's are.
            passes: Run in order.
            context: Polled for cancellation.
        """

    def enqueue_encode(
        self, labels: Array, encoding: LabelEncoding, weights: Array | None
    ) -> tuple[Array, Array]:
        """Asynchronous backends only: `encode_labels`, with the statistics as three float64 on the device."""
        raise NotImplementedError

    def enqueue_passes(self, scores: Array, passes: Sequence[LossPass], context: CallContext) -> list[Total]:
        """`run_passes`, without waiting for an asynchronous backend."""
        return self.run_passes(scores, passes, context)

    def read_arrays(self, arrays: Sequence[Any]) -> list[Any]:
        """Copies small dense arrays to the host, with one synchronisation. Host values pass through."""
        return list(arrays)

    def read_totals(self, totals: Sequence[Total]) -> list[float]:
        """Waits for totals that `enqueue_passes` returned."""
        if not self.is_asynchronous:
            return list(totals)
        return [sum_partials(partials) for partials in self.read_arrays(totals)]

    def run_on_view(
        self, scores: Array, layout: LayoutProtocol, passes: Sequence[LossPass], context: CallContext
    ) -> list[Total]:
        """Call `enqueue_passes` on scores of any rank, strides and dtype, copied in blocks unless dense."""
        dtype = get_kernel_dtype(scores.dtype)
        if is_dense(scores, dtype):
            return self.enqueue_passes(scores.reshape(layout.shape), passes, context)
        _, class_count, inner = layout.shape
        byte_count = scores.size * dtype.itemsize

        def copy_to_dense(view: Array, gradient: Array | None) -> Array:
            block = gradient
            if block is None or block.dtype != dtype:
                block = self.empty_like(view, dtype).reshape(-1, class_count, inner)
            self.copy(view, block.reshape(view.shape))
            return block

        if byte_count <= self.block_bytes:
            return self.enqueue_passes(copy_to_dense(scores, passes[-1].gradient), passes, context)
        totals, start = [0.0] * len(passes), 0
        for index in split_array(scores.shape, range(layout.class_axis), byte_count, self.block_bytes):
            view = scores[*index, ...]
            stop = start + view.size // (class_count * inner)
            block_passes = [loss_pass.select_items(slice(start, stop), inner) for loss_pass in passes]
            block_totals = self.run_passes(
                copy_to_dense(view, block_passes[-1].gradient), block_passes, context
            )
            totals = [total + block_total for total, block_total in zip(totals, block_totals, strict=True)]
            start = stop
        return totals

    def select_top_k(self, scores: Array, count: int, context: CallContext) -> Array:
        """The int32 indices, (outer, count, inner), of the highest `scores`, which are on the device.

        Ties go to the lower index, and NaN ranks as +∞.
        """
        (outer, _, inner), xp, dtype = scores.shape, self.xp, get_compute_dtype(scores.dtype)
        if count > MAX_SELECTION_PASSES:
            keys = -scores.astype(dtype)
            keys = xp.where(xp.isnan(keys), dtype.type(-np.inf), keys)
            return xp.argsort(keys, axis=1, kind="stable")[:, :count].astype(INT32)
        indices, selected = self.empty((outer, count, inner), INT32), self.empty((outer * inner,), dtype)
        previous = xp.zeros(outer * inner, INT32)
        for rank in range(count):
            selection = LossPass(NEXT_ARGMAX if rank else ARGMAX, 0.0, previous, losses=selected)
            self.enqueue_passes(scores, [selection], context)
            previous = selected.astype(INT32)
            indices[:, rank] = previous.reshape(outer, inner)
        return indices

    def count_pairs(
        self, labels: Array, predictions: Array, weights: Array | None, counts: Array, context: CallContext
    ) -> None:
        """Adds each position's weight to `counts[label, prediction]`, unless its label is negative.

        Args:
            labels: Flat int32.
            predictions: Flat classes, as floats. They are 0 where the label is negative.
            weights: Flat, or None for ones.
            counts: (D, D) float64.
            context: The call's context.
        """
        cells = (labels * len(counts) + predictions.astype(INT32) + 1).clip(0, None)
        counts += self.xp.bincount(cells, weights, counts.size + 1)[1:].reshape(counts.shape)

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
        """Computes `out = scale * left @ right`, or adds it to `out`, and returns `out`.

        Args:
            left: (M, K), row-major or column-major.
            right: (K, N), of the dtype of `left`.
            out: (M, N), row-major, of the compute dtype of the operands.
            scale: Applied after the product.
            accumulate: Adds to `out` instead of overwriting it.
            precision: Below "highest", float32 operands may be rounded to TF32 or bfloat16.
        """
        if scale == 1 and not accumulate and left.dtype == out.dtype and out.flags.c_contiguous:
            return self.xp.matmul(left, right, out=out)
        product = scale * (left.astype(out.dtype, copy=False) @ right.astype(out.dtype, copy=False))
        out[...] = out + product if accumulate else product
        return out

    def matmul_serial(self, left: Array, right: Array, out: Array, **options: Any) -> Array:
        """`matmul` on the calling thread alone, for use inside `map_parallel`."""
        if self.uses_host_memory:
            return Backend.matmul(self, left, right, out, **options)
        return self.matmul(left, right, out, **options)

    def split_for_threads(self, length: int, multiplications_per_item: int) -> list[slice]:
        """Splits `range(length)` into one slice for each thread that the work justifies."""
        return [slice(0, length)]

    def map_parallel[T](self, function: Callable[[slice], T], slices: Sequence[slice]) -> list[T]:
        """Applies `function` to each of `slices`, concurrently if the backend has a thread pool."""
        return list(map(function, slices))

    def configure_blas(self) -> AbstractContextManager[Any]:
        """The context that `matmul` and `map_parallel` must be called in."""
        return nullcontext()

    @property
    def host_backend(self) -> "Backend":
        """The backend for arrays that stay in host memory."""
        return self

    def open_session(self, caller_array: Any = None) -> AbstractContextManager[Any]:
        """The context in which a thread uses this backend for one call. See `CallContext.caller_array`."""
        return nullcontext()

    def synchronize(self) -> None:
        """Waits for all work that this thread's session has enqueued."""
        return

    def limit_idle_memory(self, host_bytes: int, device_bytes: int) -> None:
        """Limits the memory that is kept for reuse between calls."""
        self.buffers.set_idle_limit(host_bytes)

    def estimate_scratch_bytes(
        self, class_count: int, score_count: int, saved_count: int = 1, *, is_rows: bool = False
    ) -> int:
        """Bounds the host memory of `run_passes`, for formulas of this `saved_value_count`.

        `is_rows` says that `inner` is 1, for which the bound is tighter.
        """
        return 0

    def empty(self, shape: Sequence[int], dtype: np.dtype) -> Array:
        """An uninitialised array on the device."""
        return self.buffers.empty(shape, dtype)

    def empty_like(self, array: Array, dtype: np.dtype) -> Array:
        """An uninitialised C-contiguous array of the shape of `array`, on the host if `array` is."""
        return (self.buffers if isinstance(array, np.ndarray) else self).empty(array.shape, dtype)

    def make_dense(self, array: Array, dtype: np.dtype) -> Array:
        """`array` as C-contiguous `dtype`, copied only if it is not."""
        if is_dense(array, dtype):
            return array
        copy = self.empty_like(array, dtype)
        self.copy(array, copy)
        return copy

    @np.errstate(over="ignore")
    def copy(self, source: Array, destination: Array) -> None:
        """Copies and casts between two arrays of one shape in the same memory space."""
        destination[...] = source

    def import_array(self, name: str, array: Any) -> Array:
        """A view of the argument `name` that this backend can read, if it is a `DeviceArray`."""
        return array

    def export_array(self, array: Array, caller_array: Any) -> Any:
        """A device array as an array of the library of `caller_array`, without a copy."""
        return array

    def to_device(self, array: Array) -> Array:
        """`array` on the device, copied only if it is not there."""
        return array

    def to_host(self, array: Array) -> np.ndarray:
        """`array` in host memory, copied only if it is not there."""
        return array

    def scale_gradient(self, gradient: Array, scales: Array) -> None:
        """Multiplies each of `scales.size` equal parts of a dense `gradient` by its scale. 0 stays 0."""
        parts = gradient.reshape(scales.size, -1)
        values = parts.astype(get_compute_dtype(parts.dtype), copy=False)
        self.copy(multiply_no_nan(values, scales.reshape(-1, 1)), parts)

    def map_device_region(self, descriptor: int, size: int) -> Array:
        """A byte array on GPU memory that another process exported. Raises `OSError` on failure."""
        raise OSError(f"{self.device} has no device memory to share")

    def register_host_region(self, memory: Any) -> np.ndarray:
        """A byte array on a shared mapping, which a GPU reads directly while the array exists. May block."""
        return np.frombuffer(memory, np.uint8)

    def get_device_statistics(self) -> DeviceStatistics:
        """For backends that do not use host memory."""
        raise NotImplementedError

    def report_disabled_path(self, name: str, consequence: str, error: Exception) -> None:
        """Logs that a fast path is off and why, and adds that to `notes`, once."""
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        if not any(note.startswith(f"{name} is disabled") for note in self.notes):
            log.warning("%s is disabled, so %s: %s", name, consequence, cause)
            self.notes.append(f"{name} is disabled, so {consequence}: {cause:.300}")


def sum_partials(total: Total) -> float:
    """The value of a total that has been read to the host."""
    if isinstance(total, float):
        return total
    if total.size == 1:
        return total.item()
    with np.errstate(all="ignore"):
        return float(total.sum())
