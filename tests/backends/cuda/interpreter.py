"""The fused kernels on NumPy arrays, through Triton's interpreter. It needs TRITON_INTERPRET=1."""

import threading
from dataclasses import replace
from functools import cache

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from lossd._utils.arrays import BFLOAT16
from lossd._utils.buffer_pool import allocate_host_block
from lossd_server.backends.cuda.compiler import get_operand_type, specialize_kernel
from lossd_server.backends.cuda.fused import FusedBackend

_interpreter_lock = threading.Lock()


@cache
def _build_kernel(variant):
    return interpreter.InterpretedFunction(specialize_kernel(variant, lambda function: function))


def _to_tensor(operand):
    triton_type = tl.str_to_ty(get_operand_type(operand), None)
    value = np.uint64(operand[0]) if isinstance(operand, tuple) else operand
    return tl.tensor(interpreter.TensorHandle(np.array([value]), triton_type), triton_type)


def _convert_like_device(data, source, target, rounding, convert=interpreter._convert_float):
    """The interpreter's own conversion to bfloat16 does not round to nearest."""
    if target == tl.bfloat16:
        return data.astype(BFLOAT16).view(np.uint16)
    if source == tl.bfloat16:
        return data.view(BFLOAT16).astype(np.float32)
    return convert(data, source, target, rounding)


def _apply_binary_operator(self, left, right, operator, apply=interpreter.InterpreterBuilder.binary_op):
    """The interpreter gives a comparison its operands' type, which breaks broadcasting the result."""
    result = apply(self, left, right, operator)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


interpreter._convert_float = _convert_like_device
interpreter.InterpreterBuilder.binary_op = _apply_binary_operator


class InterpretedBackend(FusedBackend):
    def launch(self, variant, operands, program_count):
        with _interpreter_lock, np.errstate(all="ignore"):
            _build_kernel(variant)[(program_count,)](operands._make(map(_to_tensor, operands)))

    def empty(self, shape, dtype):
        """Aligned as on a device, and poisoned so that an element that no kernel writes is noticed."""
        block = allocate_host_block(int(np.prod(shape)) * dtype.itemsize)
        block.fill(0xFF)
        return block.view(dtype).reshape(shape)

    def empty_like(self, array, dtype):
        return self.empty(array.shape, dtype)

    def enqueue_pass(self, scores, loss_pass, tiling=None):
        """As for host arrays on a device: on an aligned copy, which the gradient overwrites."""
        if not scores.flags.c_contiguous:
            return super().enqueue_pass(scores, loss_pass, tiling)
        uploaded, gradient = self.empty_like(scores, scores.dtype), loss_pass.gradient
        uploaded[...] = scores
        if gradient is None or gradient.dtype != scores.dtype:
            return super().enqueue_pass(uploaded, loss_pass, tiling)
        totals = super().enqueue_pass(uploaded, replace(loss_pass, gradient=uploaded), tiling)
        gradient[...] = uploaded
        return totals
