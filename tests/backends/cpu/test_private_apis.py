"""Each undocumented behaviour of Numba, NumPy, LLVM and threadpoolctl that the CPU backend relies on.

test_disk_cache.py covers Numba's cache classes, and test_thread_pool.py the release of the GIL.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import BuiltinFunctionType

import numpy as np
import pytest
from llvmlite import binding, ir
from threadpoolctl import ThreadpoolController

from lossd._utils.arrays import BFLOAT16
from lossd_server.backends.base import FLOAT32, FLOAT64, INT8, INT32
from lossd_server.backends.cpu.blas import limit_blas_threads
from lossd_server.backends.cpu.codegen import simd
from lossd_server.backends.cpu.codegen.compiler import compile_kernel
from lossd_server.backends.cpu.codegen.elementary import fabs, floor
from lossd_server.backends.cpu.codegen.memory import ArrayPointer
from lossd_server.backends.cpu.codegen.scheduler import JOB_SLOTS_LENGTH
from tests.backends.cpu.guard_page import copy_before_guard_page


def launch_one_task(kernel, *operands, scratch_bytes=0):
    return kernel(
        (np.zeros(JOB_SLOTS_LENGTH, np.int64), np.zeros(1, np.int64), 1, 1, scratch_bytes, *operands)
    )


def compile_constant_kernel(value):
    def emit_task(operands, scratch, start, stop):
        return [simd.make_constant(simd.DOUBLE, value)]

    return compile_kernel(f"constant {value}", emit_task, (), FLOAT64, 1)


def test_numba_compile_returns_the_native_entry_point():
    kernel = compile_constant_kernel(1)
    assert isinstance(kernel, BuiltinFunctionType)
    assert launch_one_task(kernel) == (1,)


def test_numba_cache_key_includes_the_qualified_name():
    """All kernels have the same bytecode, and these also have the same signature."""
    assert [launch_one_task(compile_constant_kernel(value)) for value in (2, 3, 2)] == [(2,), (3,), (2,)]


def test_numba_loads_cached_kernels_without_importing_its_compiler(local):
    local.evaluate([[3.0, 0.0]], [1], loss="svm")
    program = (
        "import sys, lossd_server; "
        "assert lossd_server.LocalClient('cpu').evaluate([[3.0, 0.0]], [1], loss='svm').loss == 4; "
        "assert 'numba.np.arraymath' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_numba_calling_convention_propagates_an_exception():
    with pytest.raises(MemoryError, match="scratch memory"):
        launch_one_task(compile_constant_kernel(1), scratch_bytes=1 << 60)


def test_numpy_array_struct_has_the_expected_layout():
    def emit_task(operands, scratch, start, stop):
        [array] = operands
        address = simd.Value(simd.get_builder().ptrtoint(array._pointer, simd.INT64))
        return [address.cast("sitofp", simd.DOUBLE), array.size.cast("sitofp", simd.DOUBLE)]

    kernel = compile_kernel("address and size", emit_task, (INT8,), FLOAT64, 2)
    array = np.zeros((2, 3, 5, 7), BFLOAT16)
    for view in array, array[::-1, 1:].T, array[1, 2, 3, 4, ...], array[:, :0], array.view(np.recarray):
        assert launch_one_task(kernel, view) == (view.ctypes.data, view.size)
    assert launch_one_task(kernel, None) == (0, 0)


@pytest.mark.parametrize("dtype", [FLOAT64, FLOAT32, BFLOAT16, INT32, INT8], ids=str)
def test_llvm_accepts_the_intrinsic_signatures(dtype):
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [simd.INT64, simd.INT64]), "function")
    builder = ir.IRBuilder(function.append_basic_block())
    simd.current_builder.set(builder)
    address, size = map(simd.Value, function.args)
    array = ArrayPointer(address, size, dtype, FLOAT64 if dtype == FLOAT64 else FLOAT32)
    array.prefetch_vector(size)
    array.store_vector(0, floor(fabs(array.load_vector(0))), size)
    builder.ret_void()
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    declarations = [function for function in parsed.functions if function.is_declaration]
    assert len(declarations) == 4
    for declaration in declarations:
        # LLVM adds attributes only to the intrinsics that it recognises.
        assert "nounwind" in str(declaration)


def test_llvm_masked_store_and_prefetch_do_not_fault():
    def emit_task(operands, scratch, start, stop):
        [array] = operands
        array.prefetch_vector(array.size)
        array.store_vector(0, simd.make_lane_indices(simd.FLOAT), array.size)
        return []

    kernel = compile_kernel("masked store", emit_task, (FLOAT32,), FLOAT32, 0)
    for length in range(1, simd.LANE_COUNT + 1):
        array = copy_before_guard_page(np.full(length, -1, FLOAT32))
        launch_one_task(kernel, array)
        assert array.tolist() == list(range(length))


def test_threadpoolctl_lets_another_thread_restore_the_blas_limit(request):
    """threadpoolctl ignores other threads until the one that set a limit exits a `with` block."""
    blas = ThreadpoolController().select(user_api="blas")

    def get_thread_counts():
        return {library["num_threads"] for library in blas.info()}

    def set_limits(limits):
        blas.limit(limits=limits)
        with blas.limit():
            pass

    original_limits = {library["prefix"]: library["num_threads"] for library in blas.info()}
    set_limits(2)
    request.addfinalizer(lambda: set_limits(original_limits))
    with ThreadPoolExecutor(1) as other_thread:
        first_caller = limit_blas_threads()
        other_thread.submit(first_caller.__enter__).result()
        with limit_blas_threads():
            other_thread.submit(first_caller.__exit__, None, None, None).result()
            assert get_thread_counts() == {1}
        assert get_thread_counts() == {2}
        # The thread that restored the limit must not keep ownership of it.
        third_caller = limit_blas_threads()
        other_thread.submit(third_caller.__enter__).result()
        thread_counts = get_thread_counts()
        other_thread.submit(third_caller.__exit__, None, None, None).result()
        assert (thread_counts, get_thread_counts()) == ({1}, {2})
