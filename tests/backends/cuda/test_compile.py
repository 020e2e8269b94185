"""Without a GPU: the kernels compile for real architectures, and take the launcher's arguments."""

import re

import numpy as np
import pytest

import lossd
from lossd._utils.arrays import BFLOAT16, DTYPES
from lossd_server import LocalClient
from lossd_server.losses.registry import LOSSES
from tests.conformance.cases import CATEGORICAL, FLOATS, make_random_batch
from tests.optional import require_package

SHAPES = {
    "short rows": (3, 10),
    "rows": (3, 1000),
    "unaligned rows": (3, 1001),
    "long rows": (2, 16384),
    "long unaligned rows": (2, 50257),
    "segmented rows": (2, 200_001),
    "columns": (2, 21, 64),
    "long columns": (2, 1000, 9),
    "planes": (2, 21, 1024),
}


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def compiling_client(request):
    """Compiles each kernel of a call into `client.compiled`, and gets the results from the reference code."""
    require_package("triton")
    from lossd_server.backends import reference
    from lossd_server.backends.cuda.compiler import MAX_SHARED_BYTES, compile_kernel, prepare_launch
    from lossd_server.backends.cuda.fused import FusedBackend

    class CompilingBackend(FusedBackend):
        def launch(self, variant, operands, program_count):
            compiled = compile_kernel(variant, operands, request.param)
            ptx = compiled.asm["ptx"]
            declared = re.findall(r"\.param \.(\w+)", re.search(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL)[1])
            for ptx_type, argument in zip(declared, prepare_launch(operands)[0], strict=True):
                assert re.fullmatch({int: "[ub]64", float: "[fb]64"}[type(argument)], ptx_type)
            assert f".reqntid {32 * variant.tiling.warp_count}" in ptx
            assert compiled.metadata.shared <= MAX_SHARED_BYTES[request.param]
            client.compiled[variant.kernel.__name__] = compiled

        def get_address(self, array):
            return 256

        def enqueue_encode(self, *arguments):
            super().enqueue_encode(*arguments)
            return reference.encode_labels(*arguments)

        def enqueue_pass(self, scores, loss_pass):
            super().enqueue_pass(scores, loss_pass)
            return reference.run_pass(scores, loss_pass).reshape(1)

    client = LocalClient(CompilingBackend())
    client.compiled = {}
    yield client
    assert client.compiled


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.slow
def test_each_formula_compiles_for_each_tiling(compiling_client, shape):
    for loss in CATEGORICAL:
        compiling_client.evaluate(
            *make_random_batch(loss, shape, np.float32), loss=loss, gradient=True, predictions=True
        )
    scores, labels = make_random_batch("softmaxlog", shape, np.float32)
    compiling_client.evaluate(scores, labels, label_smoothing=0.1)
    compiling_client.evaluate(scores, np.abs(scores))


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.slow
def test_predictions_and_metrics_compile_for_each_tiling(compiling_client, shape):
    scores, labels = make_random_batch("log", shape, np.float32)
    compiling_client.predict(scores, top_k=2, entropy=True, probabilities=True)
    compiling_client.evaluate(scores, labels, metrics=["f1", "ece", "brier"])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.slow
def test_each_loss_compiles_for_each_dtype(compiling_client, dtype):
    for name, loss in LOSSES.items():
        scores, labels = make_random_batch(name, SHAPES["long unaligned rows"], dtype)
        compiling_client.evaluate(scores, labels, loss=name, gradient=True)
        if loss.soft_formula:
            compiling_client.evaluate(scores, np.full_like(scores, 0.5), loss=name, gradient=True)


@pytest.mark.parametrize("shape", ["short rows", "long unaligned rows", "segmented rows", "planes"])
@pytest.mark.slow
def test_softmax_options_and_a_teacher_compile(compiling_client, shape):
    scores, labels = make_random_batch("softmaxlog", SHAPES[shape], np.float32)
    options = {"gradient": True, "entropy": True, "temperature": 2}
    compiling_client.evaluate(scores, labels, softcap=30, z_loss=1e-4, **options)
    teacher = lossd.Teacher(np.ones((*labels.shape, 1)), (np.ones((scores.shape[1], 1)), None), softcap=30)
    for loss in ("kl", "reversekl"):
        compiling_client.evaluate(scores, teacher, loss=loss, **options)


@pytest.mark.parametrize("dtype", [np.float64, BFLOAT16], ids=str)
@pytest.mark.slow
def test_softcap_and_attribute_weights_compile(compiling_client, dtype):
    compiling_client.evaluate(*make_random_batch("focal", (3, 10), dtype), loss="focal", softcap=30)
    scores, labels = make_random_batch("logistic", (3, 10), dtype)
    compiling_client.evaluate(scores, labels, loss="logistic", pos_weight=np.arange(10))
    compiling_client.evaluate(scores, labels, loss="binaryfocal", alpha=0.25)


@pytest.mark.slow
def test_labels_of_each_dtype_compile(compiling_client):
    for dtype in DTYPES:
        compiling_client.evaluate(np.zeros((3, 10), np.float32), np.ones(3, dtype))


@pytest.mark.parametrize(
    ("shape", "kernel"),
    [
        ("unaligned rows", "evaluate_short_rows"),
        ("long unaligned rows", "evaluate_long_rows"),
        ("planes", "evaluate_long_rows"),
    ],
)
def test_scores_move_in_16_byte_vectors(compiling_client, shape, kernel):
    compiling_client.evaluate(*make_random_batch("softmaxlog", SHAPES[shape], BFLOAT16), gradient=True)
    ptx = compiling_client.compiled[kernel].asm["ptx"]
    assert re.search(r"ld\.global\S*\.v4\.b32|cp\.async\S* .*, 0x10", ptx)
    assert re.search(r"st\.global\S*\.v4\.b32", ptx)


def test_helper_kernels_compile(compiling_client):
    backend = compiling_client._transport.engine.backend
    backend.scale_gradient(np.zeros((3, 4096), BFLOAT16), np.ones(3, np.float32))
    assert re.search(r"st\.global\S*\.v4\.b32", compiling_client.compiled["scale_gradient"].asm["ptx"])
    compiling_client.evaluate(*make_random_batch("logistic", (3000, 1), np.float32), loss="logistic")
    assert "sum_rows" in compiling_client.compiled


def test_no_kernel_waits_for_another_program(compiling_client):
    """CUDA promises no order of programs, so a kernel that polls memory could hang."""
    for shape in ("long rows", "segmented rows"):
        compiling_client.evaluate(*make_random_batch("softmaxlog", SHAPES[shape], np.float32), gradient=True)
    assert {"evaluate_long_rows", "reduce_segments", "finish_segments"} <= set(compiling_client.compiled)
    for compiled in compiling_client.compiled.values():
        assert not re.search(r"\batom\.|\.acquire|\.volatile", compiled.asm["ptx"])


def test_triton_keys_its_cache_on_the_bound_constants(compiling_client):
    hashes = set()
    for class_count in (16, 32):
        compiling_client.evaluate(*make_random_batch("svm", (3, class_count), np.float32), loss="svm")
        hashes.add(compiling_client.compiled["evaluate_short_rows"].hash)
    assert len(hashes) == 2
