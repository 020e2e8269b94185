"""Matrix products through cuBLAS's `gemmEx`, which can multiply 16-bit operands into float32."""

import cupy
import numpy as np
from cupy.cuda import cublas, runtime

from lossd._utils.arrays import BFLOAT16
from lossd_server.backends.base import FLOAT16, FLOAT32, FLOAT64, Array

CUDA_TYPES = {
    FLOAT64: runtime.CUDA_R_64F,
    FLOAT32: runtime.CUDA_R_32F,
    FLOAT16: runtime.CUDA_R_16F,
    BFLOAT16: runtime.CUDA_R_16BF,
}
FLOAT32_COMPUTE_TYPES = {
    "highest": cublas.CUBLAS_COMPUTE_32F,
    "high": cublas.CUBLAS_COMPUTE_32F_FAST_TF32,
    "medium": cublas.CUBLAS_COMPUTE_32F_FAST_16BF,
}


def run_gemm(left: Array, right: Array, out: Array, scale: float, accumulate: bool, precision: str) -> None:
    """Enqueues `Backend.matmul` on the current stream."""
    compute_type = cublas.CUBLAS_COMPUTE_64F if out.dtype == FLOAT64 else cublas.CUBLAS_COMPUTE_32F
    if left.dtype == FLOAT32:
        compute_type = FLOAT32_COMPUTE_TYPES[precision]
    (row_count, column_count), inner_count = out.shape, left.shape[1]
    # cuBLAS is column-major, so it computes outᵀ = rightᵀ · leftᵀ.
    right, right_operation, right_stride = _prepare_operand(right)
    left, left_operation, left_stride = _prepare_operand(left)
    out_stride = out.strides[0] // out.itemsize if row_count > 1 else column_count
    alpha_and_beta = np.array([scale, accumulate], out.dtype)
    alpha_address = alpha_and_beta.ctypes.data
    cublas.gemmEx(
        cupy.cuda.device.get_cublas_handle(), right_operation, left_operation,
        column_count, row_count, inner_count,
        alpha_address,
        right.data.ptr, CUDA_TYPES[right.dtype], right_stride,
        left.data.ptr, CUDA_TYPES[left.dtype], left_stride,
        alpha_address + out.itemsize,
        out.data.ptr, CUDA_TYPES[out.dtype], out_stride,
        compute_type, cublas.CUBLAS_GEMM_DEFAULT,
    )  # fmt: skip


def _prepare_operand(matrix: Array) -> tuple[Array, int, int]:
    """The matrix, copied if cuBLAS cannot read it, and the operation and stride for its transpose."""
    for operation, view in ((cublas.CUBLAS_OP_N, matrix), (cublas.CUBLAS_OP_T, matrix.T)):
        row_count, column_count = view.shape
        # The stride of an axis of length 1 is arbitrary.
        row_stride = view.strides[0] // view.itemsize if row_count > 1 else column_count
        if (column_count == 1 or view.strides[1] == view.itemsize) and row_stride >= column_count:
            return matrix, operation, row_stride
    return cupy.ascontiguousarray(matrix), cublas.CUBLAS_OP_N, matrix.shape[1]
