"""Compiles a kernel and a formula for one GPU architecture. Needs no GPU."""

import ast
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from lossd._utils.arrays import BFLOAT16
from lossd_server.backends.cuda.primitives import PRIMITIVES
from lossd_server.backends.cuda.tiling import TileLayout, Tiling
from lossd_server.losses.formula import Categorical, Formula, Pointwise, rebind_globals

type Kernel = Callable[[Any], None]
type Pointer = tuple[int, np.dtype]
"""An array argument: its address and dtype. Every other argument is a Python int or float, of 64 bits."""

WARP_SIZE = 32
POINTER_ALIGNMENT = 16
REGISTER_COUNT = 65536
MAX_SHARED_BYTES = {80: 163 << 10, 90: 227 << 10, 100: 227 << 10}
"""A program's shared memory, by compute capability. Other GPUs since Ampere have at least 99 KiB."""


class KernelVariant(NamedTuple):
    """Everything that a kernel is compiled for, besides the types of its operands."""

    kernel: Kernel
    formula: Formula | None
    tiling: Tiling
    compute_dtype: np.dtype
    has_soft_labels: bool = False
    has_weight_cycle: bool = False
    """Whether a pointwise formula has class weights."""


def get_triton_type(dtype: np.dtype) -> str:
    if dtype == BFLOAT16:
        return "bf16"
    return {"f": "fp", "i": "i", "u": "u", "b": "u"}[dtype.kind] + str(8 * dtype.itemsize)


def get_operand_type(operand: Pointer | float) -> str:
    if isinstance(operand, tuple):
        return "*" + get_triton_type(operand[1])
    return "i64" if isinstance(operand, int) else "fp64"


def prepare_launch(operands: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The kernel's arguments, and a key for the types and alignments that it must be compiled for."""
    arguments: list[Any] = []
    key: list[Any] = []
    for operand in operands:
        if type(operand) is tuple:
            address, dtype = operand
            arguments.append(address)
            key += dtype, address % POINTER_ALIGNMENT == 0
        else:
            arguments.append(operand)
    # Triton appends two scratch pointers, which these kernels do not use.
    return (*arguments, 0, 0), tuple(key)


def specialize_kernel(variant: KernelVariant, wrap_function: Callable[[Any], Any]) -> Any:
    """The variant's kernel with its upper-case globals bound, and each function passed to `wrap_function`."""
    formula, tiling = variant.formula, variant.tiling
    names: dict[str, Any] = {each.__name__: rebind_globals(each, {}, wrap_function) for each in PRIMITIVES}
    functions: dict[str, Any] = {}
    constants = {
        "COMPUTE_DTYPE": tl.dtype(get_triton_type(variant.compute_dtype)),
        "HAS_SOFT_LABELS": variant.has_soft_labels,
        "BLOCK_POSITIONS": tiling.block_positions,
        "BLOCK_CLASSES": tiling.block_classes,
        "VECTOR_WIDTH": tiling.vector_width,
        "PIPELINE_STAGES": tiling.pipeline_stages,
        "IS_UNALIGNED_ROWS": tiling.layout == TileLayout.UNALIGNED_ROWS,
        "IS_COLUMNS": tiling.layout in (TileLayout.COLUMNS, TileLayout.PLANES),
        "IS_PLANES": tiling.layout == TileLayout.PLANES,
    }
    if isinstance(formula, Pointwise):
        weighted_function = formula.weighted_function if variant.has_weight_cycle else None
        functions = {"FUNCTION": formula.function, "WEIGHTED_FUNCTION": weighted_function}
    elif isinstance(formula, Categorical):
        constants |= {"IS_SUM": formula.reduce_op == "sum", "TERM_COUNT": formula.term_count}
        functions = {
            "TRANSFORM_SCORE": formula.transform_score,
            "COMPUTE_MAX_OPERAND": formula.compute_max_operand,
            "COMPUTE_TERMS": formula.compute_terms,
            "COMPUTE_LOSS": formula.compute_loss,
            "COMPUTE_ENTROPY": formula.compute_entropy,
            "COMPUTE_GRADIENT": formula.compute_gradient,
            "RESCALE_TERMS": formula.rescale_terms,
        }
    for name, function in functions.items():
        constants[name] = function and rebind_globals(function, names, wrap_function)
    return rebind_globals(variant.kernel, names | constants, wrap_function)


class _TritonSyntax(ast.NodeTransformer):
    """Removes annotations, which Triton would evaluate, and inlines `nan`, which it rejects as a global."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.arg:
        node.annotation = None
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.copy_location(ast.Constant(np.nan), node) if node.id == "nan" else node


class _JitFunction(triton.JITFunction):  # type: ignore[misc]
    """A Triton function made from ordinary Python, which has plain constants and type annotations."""

    def __init__(self, function: Any) -> None:
        scope = function.__globals__
        for name in function.__code__.co_names:
            if name in scope and isinstance(scope[name], int | float | tl.dtype | None):
                scope[name] = tl.constexpr(scope[name])
        function.__annotations__ = {}
        super().__init__(function)

    def parse(self) -> Any:
        return _TritonSyntax().visit(super().parse())


def compile_kernel(variant: KernelVariant, operands: Any, capability: int) -> Any:
    """Triton's compiled kernel for the types and alignments of `operands`, for sm_`capability`."""
    signature = {"operands": type(operands)(*map(get_operand_type, operands))}
    attributes = {
        (0, index): [["tt.divisibility", POINTER_ALIGNMENT]]
        for index, operand in enumerate(operands)
        if isinstance(operand, tuple) and operand[0] % POINTER_ALIGNMENT == 0
    }
    source = ASTSource(specialize_kernel(variant, _JitFunction), signature, attrs=attributes)
    options = {"num_warps": variant.tiling.warp_count, "enable_fp_fusion": True}
    tiling = variant.tiling
    if tiling.pipeline_stages > 1:
        # Left alone, ptxas takes so many registers that a multiprocessor runs only 8 warps.
        options["maxnreg"] = min(128, REGISTER_COUNT // (WARP_SIZE * tiling.warp_count))
    compiled = triton.compile(source, GPUTarget("cuda", capability, WARP_SIZE), options)
    if tiling.pipeline_stages > 1 and compiled.metadata.shared > MAX_SHARED_BYTES.get(capability, 99 << 10):
        tiling = tiling._replace(pipeline_stages=tiling.pipeline_stages - 1)
        return compile_kernel(variant._replace(tiling=tiling), operands, capability)
    assert compiled.metadata.global_scratch_size == compiled.metadata.profile_scratch_size == 0
    return compiled
