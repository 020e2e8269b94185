"""`RemoteLoss` as a custom operator: compilation, export and function transforms."""

import numpy as np
import pytest

import lossd
from tests.client.test_torch import compute_loss_and_gradients, make_batch, make_model
from tests.optional import require_package

torch = require_package("torch")
F, nn, func = torch.nn.functional, torch.nn, torch.func
RemoteLoss = require_package("lossd.torch").RemoteLoss
assert_close = torch.testing.assert_close

BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def reset_torch():
    torch.manual_seed(0)
    torch.compiler.reset()


def compile_graph(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiles_to_one_graph_with_one_call_in_each_step(worker_client, recorded_results, backend):
    model, criterion = make_model(), RemoteLoss(worker_client, label_smoothing=0.1, metrics=["classerror"])
    step = compile_graph(lambda inputs, labels: 2 * criterion(model(inputs), labels), backend)
    for step_index in range(3):
        inputs, labels = torch.randn(8, 6), torch.randint(5, (8,))
        with torch.compiler.set_stance("fail_on_recompile" if step_index else "default"):
            actual = compute_loss_and_gradients(step(inputs, labels), *model.parameters())
        expected = 2 * F.cross_entropy(model(inputs), labels, label_smoothing=0.1)
        assert_close(actual, compute_loss_and_gradients(expected, *model.parameters()))
        assert criterion.result.metrics["classerror"] == (model(inputs).argmax(1) != labels).float().mean()
    assert len(recorded_results) == 3


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("head_kind", ["module", "embedding", "cached"])
def test_compiled_head_with_dynamic_batch_size(local, head_kind, reduction, backend):
    layer = nn.Linear(6, 5, bias=False)
    embedding = nn.Embedding(5, 6)
    embedding.weight = layer.weight
    head = {"module": layer, "embedding": embedding, "cached": lossd.Linear(layer.weight)}[head_kind]
    criterion = compile_graph(RemoteLoss(local, head=head, reduction=reduction), backend, dynamic=True)
    for row_count in (7, 9):
        features, labels = torch.randn(row_count, 6, requires_grad=True), torch.randint(5, (row_count,))
        inputs = [features] if head_kind == "cached" else [features, layer.weight]
        with torch.compiler.set_stance("default" if row_count == 7 else "fail_on_recompile"):
            actual = compute_loss_and_gradients(criterion(features, labels), *inputs)
        expected = F.cross_entropy(layer(features), labels, reduction=reduction)
        assert_close(actual, compute_loss_and_gradients(expected, *inputs))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("select_view", [lambda x: x.transpose(2, 3), lambda x: x.transpose(2, 3)[:, :4]])
def test_compiled_gradient_of_noncontiguous_scores(local, select_view, dtype, backend):
    (scores, labels), criterion = make_batch(2, 5, 3, 3, dtype=dtype), RemoteLoss(local, reduction="none")
    labels.clamp_(max=3)
    actual = compile_graph(lambda scores: criterion(select_view(scores), labels), backend)(scores)
    expected = F.cross_entropy(select_view(scores).to(actual.dtype), labels, reduction="none")
    assert_close(compute_loss_and_gradients(actual, scores), compute_loss_and_gradients(expected, scores))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("number_type", [int, float, torch.tensor])
def test_changing_normalizer_does_not_recompile(local, number_type, backend):
    batch, criterion = make_batch(6, 5), compile_graph(RemoteLoss(local), backend)
    for normalizer in range(2, 7):
        # PyTorch compiles a second time to make a number dynamic.
        with torch.compiler.set_stance("fail_on_recompile" if normalizer > 3 else "default"):
            actual = criterion(*batch, normalizer=number_type(normalizer))
        assert_close(actual, F.cross_entropy(*batch, reduction="sum") / normalizer)


def test_compiled_graph_follows_assigned_options(local, worker_client):
    batch, criterion = make_batch(6, 5), RemoteLoss(local)
    step, weights = compile_graph(lambda *batch: criterion(*batch)), torch.rand(5)
    assert_close(step(*batch), F.cross_entropy(*batch))
    for weight in (weights, weights.numpy(), weights.tolist()):
        criterion.weight = weight
        assert_close(step(*batch), F.cross_entropy(*batch, weights))
    criterion.weight, criterion.reduction, criterion.client = None, "none", worker_client
    assert_close(step(*batch), F.cross_entropy(*batch, reduction="none"))


def test_one_graph_calls_several_modules_and_heads(local):
    (features, labels), weights = make_batch(6, 5), torch.randn(3, 5, 5)
    first, second = RemoteLoss(local), RemoteLoss(local, reduction="sum")
    step = compile_graph(lambda head: first(features, labels) + second(features, labels, head=head))
    for weight in weights:
        expected = F.cross_entropy(features @ weight.T, labels, reduction="sum")
        assert_close(step(lossd.Linear(weight)), F.cross_entropy(features, labels) + expected)
        assert second.result.loss == pytest.approx(expected.item())


def test_result_and_constructors_work_in_compiled_function(local):
    @torch.compile(backend="aot_eager")
    def compute_step(scores, labels):
        criterion = RemoteLoss(local)
        return criterion(scores, labels, head=lossd.Linear(np.eye(5))), criterion.result.count

    for row_count in (6, 4):
        batch = make_batch(row_count, 5)
        assert_close(compute_step(*batch), (F.cross_entropy(*batch), row_count - 1))


def test_untraceable_option_breaks_the_graph(local):
    batch, criterion = make_batch(6, 5), RemoteLoss(local)
    step = torch.compile(lambda: criterion(*batch, weight=range(1, 6)), backend="aot_eager")
    for stance in ("default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert_close(step(), F.cross_entropy(*batch, torch.arange(1.0, 6)))


def test_error_in_compiled_graph_keeps_its_type(local):
    with pytest.raises(lossd.InvalidInput, match=r"labels\[0\] is 5"):
        compile_graph(RemoteLoss(local))(torch.zeros(1, 5), torch.tensor([5]))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_exported_operator_passes_opcheck(local, reduction):
    batch, criterion = make_batch(6, 5), RemoteLoss(local, reduction=reduction)
    program = torch.export.export(criterion, batch)
    (node,) = program.graph.find_nodes(op="call_function", target=torch.ops.lossd.evaluate.default)
    torch.library.opcheck(node.target, (node.args[0], False, False, None, *batch))
    assert_close(
        compute_loss_and_gradients(program.module()(*batch), batch[0]),
        compute_loss_and_gradients(F.cross_entropy(*batch, reduction=reduction), batch[0]),
    )


def test_meta_scores_make_no_call(worker_client, recorded_results):
    loss = RemoteLoss(worker_client, reduction="none")(torch.empty(6, 5, 3, device="meta"), np.zeros((6, 3)))
    assert (loss.shape, loss.is_meta, recorded_results) == ((6, 3), True, [])


def build_head_losses(client, reduction):
    """Returns the remote and the local loss, as functions of features, a weight and labels."""
    criterion = RemoteLoss(client, reduction=reduction)
    return (
        lambda features, weight, labels: criterion(features, labels, head=(weight, None)),
        lambda features, weight, labels: F.cross_entropy(features @ weight.T, labels, reduction=reduction),
    )


def sum_squares(function):
    return lambda *inputs: function(*inputs).square().sum()


def map_batches(function):
    return func.vmap(function, (0, None, 0))


TRANSFORMS = {
    "grad": lambda f: lambda x, w, y: func.grad_and_value(sum_squares(f), (0, 1))(x[0], w, y[0]),
    "vmap": map_batches,
    "vmap_of_grad": lambda f: map_batches(func.grad(sum_squares(f), (0, 1))),
    "vmap_of_feature_grad": lambda f: map_batches(func.grad(sum_squares(f))),
    "grad_of_vmap": lambda f: func.grad(sum_squares(map_batches(f)), (0, 1)),
    "vmap_of_labels": lambda f: (
        lambda x, w, y: func.vmap(func.grad(sum_squares(f)), (None, None, 0))(x[0], w, y)
    ),
    "jacrev": lambda f: lambda x, w, y: func.jacrev(f, (0, 1))(x[0], w, y[0]),
    "compiled_vmap_of_grad": lambda f: compile_graph(map_batches(func.grad(sum_squares(f), (0, 1)))),
}


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_function_transform_matches_cross_entropy(local, name, reduction):
    inputs = torch.randn(3, 4, 6), torch.randn(5, 6), torch.randint(5, (3, 4))
    actual, expected = (
        TRANSFORMS[name](function)(*inputs) for function in build_head_losses(local, reduction)
    )
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_per_sample_gradients_take_one_call_each(worker_client, recorded_results):
    batch = torch.randn(4, 5), torch.randint(5, (4,))
    actual = func.vmap(func.grad(RemoteLoss(worker_client)))(*batch)
    assert_close(actual, func.vmap(func.grad(F.cross_entropy))(*batch))
    assert len(recorded_results) == 4


def test_backward_through_vmap(local):
    """Under vmap, a tensor does not show that it requires grad."""
    scores, labels = torch.randn(3, 4, 5, requires_grad=True), torch.randint(5, (3, 4))
    assert_close(
        compute_loss_and_gradients(func.vmap(RemoteLoss(local))(scores, labels), scores),
        compute_loss_and_gradients(func.vmap(F.cross_entropy)(scores, labels), scores),
    )


def test_transforms_reject_second_derivatives_and_label_gradients(local):
    (scores, labels), criterion = make_batch(6, 5), RemoteLoss(local)
    with pytest.raises(RuntimeError, match="cannot be differentiated twice"):
        func.grad(sum_squares(func.grad(criterion)))(scores, labels)
    with pytest.raises(lossd.InvalidInput, match="labels requires grad"):
        func.grad(criterion, 1)(scores, scores.softmax(1))
    with torch.no_grad():
        assert criterion(scores, torch.eye(6, 5, requires_grad=True)).isfinite()


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("head_requires_grad", [False, True])
@pytest.mark.parametrize("feature_count", [6, 20_000])
def test_batched_upstream_gradients(local, feature_count, head_requires_grad, reduction):
    features = torch.randn(4, feature_count, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(5, feature_count, dtype=torch.float64).requires_grad_(head_requires_grad)
    labels, upstream = torch.randint(5, (4,)), torch.randn((3, 4) if reduction == "none" else 3).double()
    inputs = [features, weight] if head_requires_grad else [features]
    assert_close(
        *(
            torch.autograd.grad(function(features, weight, labels), inputs, upstream, is_grads_batched=True)
            for function in build_head_losses(local, reduction)
        )
    )
