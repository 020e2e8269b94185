"""Arrays of PyTorch, CuPy and JAX stay on the GPU, in process and through a server on the same GPU."""

import numpy as np
import pytest

import lossd
from lossd._utils.array_libraries import CupyLibrary
from lossd._utils.device_arrays import disabled_path_notes
from lossd_server import LocalClient
from tests.conformance.cases import assert_close, make_random_batch
from tests.engine import problems
from tests.optional import require_package

torch = require_package("torch")
functional = torch.nn.functional


@pytest.fixture
def cupy(gpu_backend):
    return gpu_backend.xp


@pytest.mark.parametrize("loss", ["softmaxlog", "log", "logistic"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_cupy_results_stay_on_the_device(gpu_client, count_transferred_bytes, cupy, local, loss, dtype):
    scores, labels = make_random_batch(loss, (5, 7, 3), dtype)
    weights = np.random.default_rng(0).random(labels.shape)
    options = {"loss": loss, "gradient": True, "reduction": "none", "predictions": loss != "logistic"}
    expected = local.evaluate(scores, labels, instance_weights=weights, **options)
    device_scores = cupy.array(scores)
    options |= {"instance_weights": cupy.array(weights), "result_device": "input"}
    gpu_client.evaluate(device_scores, cupy.array(labels), **options)
    transferred_bytes = count_transferred_bytes()
    actual = gpu_client.evaluate(device_scores, cupy.array(labels), **options)
    assert count_transferred_bytes() == transferred_bytes
    assert_close(actual.loss.get(), expected.loss, np.float32)
    assert_close(actual.dzdx.get(), expected.dzdx, np.float32)
    np.testing.assert_array_equal(
        None if actual.predictions is None else actual.predictions.get(), expected.predictions
    )
    np.testing.assert_array_equal(device_scores.get(), scores)


@pytest.mark.parametrize("kind", ["sparse", "teacher"])
def test_block_labels_and_entropy_stay_on_the_device(gpu_client, count_transferred_bytes, cupy, local, kind):
    features, indices, weight, bias = problems.make_head_problem()

    def evaluate(client, convert, **options):
        labels = lossd.Teacher(convert(features), (convert(weight), convert(bias)), softcap=3)
        if kind == "sparse":
            labels = lossd.SparseLabels(convert(indices[:, None]), convert(abs(features[:, :1])))
        return client.evaluate(
            convert(features @ weight.T), labels, loss="kl", gradient=True, entropy=True, **options
        )

    evaluate(gpu_client, cupy.array, result_device="input")
    transferred_bytes = count_transferred_bytes()
    actual, expected = evaluate(gpu_client, cupy.array, result_device="input"), evaluate(local, np.array)
    assert count_transferred_bytes() == transferred_bytes
    assert_close(actual.dzdx.get(), expected.dzdx)
    assert_close(actual.entropy.get(), expected.entropy)


@pytest.mark.parametrize(
    "select_view",
    [lambda x: x.transpose(2, 1, 0), lambda x: x[:, 1:6], lambda x: x[::2, :, 0], lambda x: x[:0]],
    ids=["transposed", "sliced", "strided", "empty"],
)
def test_views_and_host_labels_give_host_results_by_default(gpu_client, cupy, local, select_view):
    scores, _ = make_random_batch("softmaxlog", (5, 7, 3), np.float32)
    view = select_view(scores)
    labels = np.ones((len(view), *view.shape[2:]), int)
    actual = gpu_client.evaluate(select_view(cupy.array(scores)), labels, gradient=True)
    assert type(actual.dzdx) is np.ndarray
    assert_close(actual.dzdx, local.evaluate(view, labels, gradient=True).dzdx, np.float32)


def test_invalid_device_label_is_rejected_with_its_index(gpu_client, cupy):
    with pytest.raises(lossd.InvalidInput) as raised:
        gpu_client.evaluate(cupy.array(np.zeros((3, 4))), cupy.array([0, 4, 1]), gradient=True)
    assert (raised.value.argument, raised.value.index) == ("labels", (1,))


def test_submit_copies_device_arrays(gpu_client, cupy, local):
    scores, labels = make_random_batch("softmaxlog", (5, 7))
    device_scores = cupy.array(scores)
    future = gpu_client.submit(device_scores, labels, gradient=True, result_device="input")
    device_scores.fill(0)
    assert_close(future.result().dzdx.get(), local.evaluate(scores, labels, gradient=True).dzdx)


def test_cpu_engine_returns_results_to_the_device(cupy, local):
    scores, labels = make_random_batch("softmaxlog", (5, 7))
    actual = local.evaluate(cupy.array(scores), cupy.array(labels), gradient=True, result_device="input")
    np.testing.assert_array_equal(actual.dzdx.get(), local.evaluate(scores, labels, gradient=True).dzdx)


def test_array_on_another_gpu_is_rejected_by_name(gpu_backend, emulated_gpu, cupy):
    scores = cupy.array(np.zeros((3, 4)))
    with cupy.cuda.Device(1):
        labels = cupy.array([0, 1, 1])
    with pytest.raises(lossd.InvalidInput, match=r"labels is on cuda:1.*LocalClient\('cuda:1'\)"):
        LocalClient(gpu_backend).evaluate(scores, labels)


def test_failing_dlpack_is_disabled_and_reported(gpu_backend, cupy, monkeypatch, caplog):
    monkeypatch.setattr(CupyLibrary, "from_dlpack", lambda self, array: array + 1)
    client = LocalClient(gpu_backend)
    try:
        result = client.evaluate(cupy.array([[0.0, 0.0]]), [1], gradient=True, result_device="input")
        assert result.dzdx.tolist() == [[0.5, -0.5]]
        assert "DLPack for arrays of type ndarray is disabled" in client.info().notes[-1]
        assert "DLPack" in caplog.text
    finally:
        disabled_path_notes.clear()


def test_fit_does_not_copy_its_features_to_the_host(gpu_backend, cupy, local, monkeypatch):
    monkeypatch.setattr("lossd_server.engine.training.whitening.MAX_SAMPLE_ROWS", 50)
    features, labels = problems.make_linear_dataset(row_count=400, feature_count=60)
    options = {"epochs": 2, "batch_size": 200, "l2": 0.01, "progress": False}
    before = gpu_backend.transfers.transferred_bytes.total()
    actual = LocalClient(gpu_backend).fit(cupy.array(features), cupy.array(labels), **options)
    assert gpu_backend.transfers.transferred_bytes.total() - before < features.nbytes / 2
    np.testing.assert_allclose(
        actual.head.weight, local.fit(features, labels, **options).head.weight, atol=1e-6
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(6, 70), (2, 5, 3)], ids=str)
def test_remote_loss_matches_pytorch(gpu_client, torch_device, shape, dtype, reduction):
    torch.manual_seed(0)
    scores = torch.randn(shape, device=torch_device, dtype=dtype, requires_grad=True)
    labels = torch.randint(shape[1], (shape[0], *shape[2:]), device=torch_device)
    labels.view(-1)[1], weight = -100, torch.rand(shape[1], device=torch_device)
    actual = lossd.torch.RemoteLoss(gpu_client, weight=weight, reduction=reduction)(scores, labels)
    expected = functional.cross_entropy(scores.float(), labels, weight, reduction=reduction)
    assert gpu_client.last_transport in ("local", "device_memory")
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
    upstream = 64 * torch.rand_like(expected)
    torch.testing.assert_close(*[torch.autograd.grad(loss, scores, upstream) for loss in (actual, expected)])


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_trainable_head_never_visits_the_host(
    gpu_client, count_transferred_bytes, torch_device, dtype, reduction
):
    torch.manual_seed(0)
    features = torch.randn(12, 16, device=torch_device, dtype=dtype, requires_grad=True)
    head, labels = (
        torch.nn.Linear(16, 70, device=torch_device, dtype=dtype),
        torch.randint(70, (12,), device=torch_device),
    )
    labels[3], inputs = -100, (features, *head.parameters())
    actual = lossd.torch.RemoteLoss(gpu_client, head=head, reduction=reduction)(features, labels)
    scores = functional.linear(*(tensor.float() for tensor in inputs))
    expected = functional.cross_entropy(scores, labels, reduction=reduction)
    tolerance = {"rtol": 1e-4, "atol": 1e-5} if dtype == torch.float32 else {"rtol": 2e-2, "atol": 2e-2}
    torch.testing.assert_close(
        *[torch.autograd.grad(loss.sum(), inputs) for loss in (actual, expected)], **tolerance
    )
    assert count_transferred_bytes() == 0


def test_forward_and_backward_synchronize_once(gpu_backend, emulated_gpu, torch_device, cupy, monkeypatch):
    scores, labels = torch.randn(6, 70, requires_grad=True), torch.randint(70, (6,))
    criterion = lossd.torch.RemoteLoss(LocalClient(gpu_backend), weight=torch.rand(70))
    criterion(scores, labels).backward()
    for name in ("item", "__bool__"):
        monkeypatch.setattr(torch.Tensor, name, None, raising=False)
    before = cupy.cuda.Stream.synchronization_count
    (2 * criterion(scores, labels)).backward()
    assert cupy.cuda.Stream.synchronization_count - before == 1


def test_call_is_ordered_on_the_callers_stream(gpu_client, real_gpu):
    labels, criterion = torch.zeros(64, dtype=torch.long, device="cuda"), lossd.torch.RemoteLoss(gpu_client)
    scores = torch.zeros(64, 1000, device="cuda")
    criterion(scores, labels)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        scores[:, 0] = 100
        assert criterion(scores, labels).item() < 1e-6


def test_workspace_comes_from_pytorchs_allocator(gpu_backend, real_gpu):
    features = torch.randn(2048, 64, device="cuda", requires_grad=True)
    criterion = lossd.torch.RemoteLoss(
        LocalClient(gpu_backend), head=torch.nn.Linear(64, 30000, device="cuda")
    )
    pool_bytes = gpu_backend.get_device_statistics().pool_bytes
    criterion(features, torch.zeros(2048, dtype=torch.long, device="cuda")).backward()
    assert gpu_backend.get_device_statistics().pool_bytes - pool_bytes < 8 << 20


def test_autocast_multiplies_in_its_dtype(gpu_client, torch_device):
    torch.manual_seed(0)
    features, labels = torch.randn(12, 16, device=torch_device), torch.randint(70, (12,), device=torch_device)
    head = torch.nn.Linear(16, 70, device=torch_device)
    with torch.autocast(torch_device, torch.bfloat16):
        actual = lossd.torch.RemoteLoss(gpu_client, head=head)(features, labels)
    scores = functional.linear(features.bfloat16().float(), head.weight.bfloat16().float(), head.bias)
    torch.testing.assert_close(actual, functional.cross_entropy(scores, labels), rtol=1e-5, atol=0)


def test_column_major_jax_array_is_read_in_its_own_order(gpu_client, jax_on_gpu, local):
    from jax.experimental.layout import Format, Layout

    scores, labels = make_random_batch("softmaxlog", (5, 7), np.float32)
    array = jax_on_gpu.numpy.asarray(scores)
    array = jax_on_gpu.device_put(array, Format(Layout((1, 0)), array.sharding))
    actual = gpu_client.evaluate(array, labels, gradient=True, predictions=True, result_device="input")
    assert_close(actual.dzdx, local.evaluate(scores, labels, gradient=True).dzdx, np.float32)
    assert actual.predictions.dtype == np.int32


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("has_head", [False, True])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_jax_loss_matches_the_cpu(gpu_client, jax_on_gpu, local, is_compiled, has_head, reduction):
    jax = jax_on_gpu
    features, labels, *head = (
        array.astype(f"{array.dtype.kind}4") for array in problems.make_head_problem(feature_count=7)
    )
    expected = local.evaluate(
        features,
        labels,
        head=tuple(head) if has_head else None,
        gradient=True,
        head_gradient=has_head,
        reduction=reduction,
    )
    compute_loss = lossd.jax.remote_loss(gpu_client, reduction=reduction)

    def compute_total(features, weight, labels):
        return compute_loss(features, labels, head=(weight, head[1]) if has_head else None).sum()

    differentiate = jax.value_and_grad(compute_total, (0, 1))
    arguments = map(jax.numpy.asarray, (features, head[0], labels))
    loss, (dzdx, dzdw) = (jax.jit(differentiate) if is_compiled else differentiate)(*arguments)
    assert_close(loss, np.sum(expected.loss), np.float32)
    assert_close(dzdx, expected.dzdx, np.float32)
    assert_close(dzdw, expected.dzdw if has_head else 0 * head[0], np.float32)
    assert gpu_client.last_transport in ("local", "device_memory")
    assert not disabled_path_notes
