"""`RemoteLoss` against the losses of `torch.nn.functional`."""

import copy
import pickle
import socket
import weakref
from contextlib import nullcontext

import pytest

import lossd
from tests.optional import require_package

torch = require_package("torch")
F, nn = torch.nn.functional, torch.nn
RemoteLoss = require_package("lossd.torch").RemoteLoss
assert_close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def make_batch(*shape, dtype=torch.float32):
    """Returns scores that require grad, and labels of which the first is ignored."""
    labels = torch.randint(shape[1], (shape[0], *shape[2:]))
    labels.view(-1)[0] = -100
    return torch.randn(shape).to(dtype).requires_grad_(), labels


def compute_loss_and_gradients(loss, *inputs):
    """Returns the loss, and its gradients for an upstream gradient that differs by position."""
    upstream = torch.linspace(-1.5, 2, loss.numel(), dtype=loss.dtype).reshape(loss.shape)
    return loss, *torch.autograd.grad(loss, inputs, upstream)


def make_model():
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 5))


def get_gradients(module):
    return [parameter.grad for parameter in module.parameters()]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(7, 5), (5, 5), (3, 5, 4, 6), (300, 1000)])
def test_equals_cross_entropy_in_one_round_trip(worker_client, recorded_results, shape, reduction):
    scores, labels = make_batch(*shape)
    weights = torch.rand(shape[1])
    options = {"reduction": reduction, "label_smoothing": 0.1}
    actual = compute_loss_and_gradients(
        RemoteLoss(worker_client, class_weights=weights, **options)(scores, labels), scores
    )
    assert_close(
        actual, compute_loss_and_gradients(F.cross_entropy(scores, labels, weights, **options), scores)
    )
    assert len(recorded_results) == 1


@pytest.mark.parametrize("axis", [0, 2, -1, -2])
def test_unreduced_loss_on_any_class_axis(worker_client, axis):
    scores, labels = make_batch(4, 4, 4)
    actual = RemoteLoss(worker_client, reduction="none", class_axis=axis)(scores.movedim(1, axis), labels)
    expected = F.cross_entropy(scores, labels, reduction="none")
    assert_close(compute_loss_and_gradients(actual, scores), compute_loss_and_gradients(expected, scores))


def test_accepts_unbatched_scores(worker_client):
    scores, label = torch.randn(5, requires_grad=True), torch.tensor(2)
    actual = RemoteLoss(worker_client, reduction="none")(scores, label)
    assert_close(
        compute_loss_and_gradients(actual, scores),
        compute_loss_and_gradients(F.cross_entropy(scores, label), scores),
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_multi_label_loss_equals_binary_cross_entropy(worker_client, reduction):
    scores, labels = torch.randn(6, 4, requires_grad=True), torch.rand(6, 4).round()
    actual = RemoteLoss(worker_client, "Logistic", reduction=reduction)(scores, labels)
    expected = F.binary_cross_entropy_with_logits(scores, labels, reduction=reduction)
    assert_close(compute_loss_and_gradients(actual, scores), compute_loss_and_gradients(expected, scores))


def test_float64_passes_gradcheck(worker_client):
    scores, labels = make_batch(3, 4, dtype=torch.float64)
    criterion = RemoteLoss(worker_client, reduction="none")
    assert criterion(scores, labels).dtype == torch.float64
    assert torch.autograd.gradcheck(lambda logits: criterion(logits, labels), scores)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_scores_return_float32_loss(worker_client, dtype, reduction):
    scores, labels = make_batch(9, 33, dtype=dtype)
    actual = compute_loss_and_gradients(
        RemoteLoss(worker_client, reduction=reduction)(scores, labels), scores
    )
    assert_close(
        actual,
        compute_loss_and_gradients(F.cross_entropy(scores.float(), labels, reduction=reduction), scores),
    )


def test_float16_gradient_is_rounded_after_loss_scaling(worker_client):
    scores, labels = make_batch(8, 10, dtype=torch.float16)
    (RemoteLoss(worker_client)(scores, labels, normalizer=2.0**30) * 2.0**30).backward()
    (expected,) = torch.autograd.grad(F.cross_entropy(scores.float(), labels, reduction="sum"), scores)
    assert_close(scores.grad, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_trains_under_autocast_with_a_grad_scaler(worker_client, dtype):
    inputs, labels, initial_model = torch.randn(32, 6), torch.randint(5, (32,)), make_model()

    def train_model(criterion):
        # The initial loss scale overflows float16, so the scaler must skip steps and reduce it.
        model, scaler = copy.deepcopy(initial_model), torch.amp.GradScaler("cpu", init_scale=2.0**22)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for _ in range(10):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype):
                loss = criterion(model(inputs), labels)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale(), list(model.parameters())

    scale, weights = train_model(RemoteLoss(worker_client))
    assert_close((scale, weights), train_model(nn.CrossEntropyLoss()), atol=3e-3, rtol=0)
    assert (scale < 2.0**22) == (dtype == torch.float16)
    assert (weights[-1] - initial_model[-1].bias).abs().max() > 0.03


@pytest.mark.parametrize(
    "view",
    [
        lambda scores: scores.contiguous(memory_format=torch.channels_last),
        lambda scores: scores.transpose(0, 1).contiguous().transpose(0, 1),
        lambda scores: scores.repeat_interleave(2, 3)[..., ::2],
        lambda scores: scores[:1].expand_as(scores),
    ],
    ids=["channels_last", "transposed", "strided", "expanded"],
)
@pytest.mark.parametrize("shape", [(2, 5, 3, 4), (4, 21, 64, 48)])
def test_accepts_noncontiguous_scores(worker_client, view, shape):
    scores, labels = make_batch(*shape)
    actual = RemoteLoss(worker_client, reduction="none")(view(scores), labels)
    expected = F.cross_entropy(view(scores), labels, reduction="none")
    assert_close(compute_loss_and_gradients(actual, scores), compute_loss_and_gradients(expected, scores))


@pytest.mark.parametrize("factor", [1, 0.25])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_backward_does_not_copy_gradient(worker_client, recorded_results, layout, factor):
    scores, labels = make_batch(4, 21, 64, 48)
    scores = scores.detach().contiguous(memory_format=layout).requires_grad_()
    (RemoteLoss(worker_client)(scores, labels) * factor).backward()
    assert scores.grad.data_ptr() == recorded_results[0].dzdx.ctypes.data
    assert scores.grad.stride() == scores.stride()


def test_later_calls_do_not_overwrite_earlier_gradient(worker_client):
    batches = [make_batch(300, 1000) for _ in range(3)]
    criterion = RemoteLoss(worker_client, reduction="sum")
    for loss in [criterion(*batch) for batch in batches]:
        loss.backward()
    criterion(*make_batch(300, 1000))
    for scores, labels in batches:
        assert_close(
            scores.grad, torch.autograd.grad(F.cross_entropy(scores, labels, reduction="sum"), scores)[0]
        )


def test_accumulation_with_a_normalizer_equals_one_large_batch(worker_client):
    inputs, labels, model = torch.randn(12, 6), torch.randint(5, (12,)), make_model()
    labels[:7] = -100
    criterion = RemoteLoss(worker_client)
    for micro_inputs, micro_labels in zip(inputs.chunk(3), labels.chunk(3), strict=True):
        criterion(model(micro_inputs), micro_labels, normalizer=(labels >= 0).sum()).backward()
    expected = torch.autograd.grad(F.cross_entropy(model(inputs), labels), list(model.parameters()))
    assert_close(get_gradients(model), expected)


@pytest.mark.parametrize("factor", [1, 3])
@pytest.mark.parametrize("shape", [(6, 5), (70, 1000)])
@pytest.mark.parametrize("pack", [None, torch.Tensor.detach, lambda tensor: tensor])
def test_retained_graph_returns_same_gradient(worker_client, pack, shape, factor):
    scores, labels = make_batch(*shape)
    (expected,) = torch.autograd.grad(F.cross_entropy(scores, labels) * factor, scores)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor) if pack else nullcontext():
        loss = RemoteLoss(worker_client)(scores, labels) * factor
    for retain in (True, True, False):
        loss.backward(retain_graph=retain)
        assert_close(scores.grad, expected)
        scores.grad.zero_()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_graph_does_not_hold_the_scores(local):
    inputs, labels = make_batch(6, 5)
    scores = inputs + 1
    loss, scores_reference = RemoteLoss(local)(scores, labels), weakref.ref(scores)
    del scores
    assert loss.requires_grad
    assert scores_reference() is None


@pytest.mark.parametrize("shape", [(6, 5), (70, 1000)])
def test_loss_can_be_modified_in_place(worker_client, shape):
    scores, labels = make_batch(*shape)
    loss = RemoteLoss(worker_client)(scores, labels)
    loss /= 4
    assert_close(
        compute_loss_and_gradients(loss, scores),
        compute_loss_and_gradients(F.cross_entropy(scores, labels) / 4, scores),
    )


def test_ignored_position_has_zero_gradient_for_nonfinite_upstream(worker_client):
    scores, labels = make_batch(3, 5)
    RemoteLoss(worker_client, reduction="none")(scores, labels).backward(
        torch.tensor([torch.nan, torch.inf, 1])
    )
    assert (scores.grad[0] == 0).all()
    assert scores.grad[1].isinf().all()
    assert scores.grad[2].isfinite().all()


def test_empty_batch_has_zero_loss(worker_client):
    scores = torch.zeros(0, 5, requires_grad=True)
    loss = RemoteLoss(worker_client)(scores, torch.zeros(0, dtype=torch.int64))
    loss.backward()
    assert (loss.item(), scores.grad.shape) == (0, (0, 5))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradient_is_not_fetched_unless_required(worker_client, recorded_results, mode):
    scores, labels = make_batch(6, 5)
    criterion = RemoteLoss(worker_client)
    with mode():
        loss = criterion(scores, labels)
    assert not loss.requires_grad
    assert_close([loss, criterion(scores.detach(), labels)], [F.cross_entropy(scores, labels)] * 2)
    assert [result.dzdx for result in recorded_results] == [None, None]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("shape", [(6, 5), (70, 1000)])
def test_supports_activation_checkpointing(worker_client, shape, reentrant):
    checkpoint = require_package("torch.utils.checkpoint").checkpoint
    scores, labels = make_batch(*shape)
    (checkpoint(RemoteLoss(worker_client), scores, labels, use_reentrant=reentrant) * 2).backward()
    assert_close(scores.grad, torch.autograd.grad(F.cross_entropy(scores, labels) * 2, scores)[0])


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("head", [False, True])
def test_double_backward_is_rejected(worker_client, head, reduction):
    scores, labels = make_batch(6, 5)
    criterion = RemoteLoss(worker_client, head=nn.Linear(5, 5) if head else None, reduction=reduction)
    # The square has a second derivative, which must not be returned as that of the sum.
    loss = criterion(scores, labels).sum() + scores.square().sum()
    (gradient,) = torch.autograd.grad(loss, scores, create_graph=True)
    with pytest.raises(RuntimeError, match="cannot be differentiated twice"):
        torch.autograd.grad(gradient.square().sum(), scores)


def test_forward_mode_is_rejected(worker_client):
    scores, labels = make_batch(6, 5)
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        RemoteLoss(worker_client)(forward_ad.make_dual(scores.detach(), torch.ones(6, 5)), labels)


def test_result_has_metrics_and_no_gradient(worker_client):
    scores, labels = make_batch(20, 5)
    criterion = RemoteLoss(worker_client, metrics=["classerror"])
    criterion(scores, labels, predictions=True)
    is_misclassified = scores.argmax(1) != labels
    assert criterion.result.metrics["classerror"] == pytest.approx(is_misclassified[1:].float().mean().item())
    assert criterion.result.predictions.tolist() == scores.argmax(1).tolist()
    assert criterion.result.dzdx is None


def test_override_applies_to_one_call(worker_client):
    scores, labels = make_batch(6, 5)
    criterion = RemoteLoss(worker_client, reduction="sum")
    assert_close(criterion(scores, labels, reduction="mean"), F.cross_entropy(scores, labels))
    assert_close(criterion(scores, labels), F.cross_entropy(scores, labels, reduction="sum"))


@pytest.mark.parametrize("copy_module", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_copied_module_returns_same_loss(server, copy_module):
    scores, labels = make_batch(6, 5)
    with lossd.Client(server.address) as client:
        criterion = RemoteLoss(client, "svm", margin=2)
        loss = criterion(scores, labels)
        assert_close(copy_module(criterion)(scores, labels), loss)
    assert repr(criterion) == "RemoteLoss(loss='svm', margin=2)"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size_average": False}, "Use reduction"),
        ({"convention": "matlab"}, "Use client.evaluate"),
        ({"gradient": True}, "Differentiate the loss"),
        ({"ignore": 3}, "Did you mean 'ignore_index'"),
    ],
)
def test_invalid_options_are_rejected(worker_client, options, message):
    with pytest.raises(lossd.InvalidInput, match=message):
        RemoteLoss(worker_client, **options)
    with pytest.raises(lossd.InvalidInput, match=message):
        RemoteLoss(worker_client)(*make_batch(6, 5), **options)


def test_invalid_input_is_rejected(worker_client):
    scores, labels = make_batch(6, 5)
    criterion = RemoteLoss(worker_client)
    with pytest.raises(lossd.InvalidInput, match=r"scores is a list\. Allowed: a torch.Tensor"):
        criterion(scores.tolist(), labels)
    with pytest.raises(lossd.InvalidInput, match=r"labels\[0\] is 5"):
        criterion(scores, torch.full((6,), 5))
    with pytest.raises(lossd.InvalidInput, match=r"labels requires grad.*labels\.detach\(\)"):
        criterion(scores, scores.softmax(1))
    with pytest.raises(lossd.InvalidInput, match="head is a Sequential, whose forward"):
        criterion(scores, labels, head=make_model())


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("bias", [True, False])
def test_nn_linear_head_receives_gradients(worker_client, recorded_results, bias, reduction):
    features, labels = torch.randn(3, 4, 6, requires_grad=True), torch.randint(5, (3, 4))
    head = nn.Linear(6, 5, bias=bias)
    actual = RemoteLoss(worker_client, head=head, reduction=reduction)(features, labels)
    expected = F.cross_entropy(head(features).movedim(-1, 1), labels, reduction=reduction)
    inputs = features, *head.parameters()
    assert_close(compute_loss_and_gradients(actual, *inputs), compute_loss_and_gradients(expected, *inputs))
    assert len(recorded_results) == (2 if reduction == "none" else 1)


def test_backward_call_does_not_replace_result(local):
    criterion = RemoteLoss(local, head=nn.Linear(5, 5), reduction="none")
    losses = criterion(*make_batch(6, 5))
    criterion(*make_batch(3, 5))
    losses.sum().backward()
    assert criterion.result.count == 2


def test_head_training_equals_local_training(worker_client, recorded_results):
    features, labels, local_head = torch.randn(20, 6), torch.randint(5, (20,)), nn.Linear(6, 5)
    criterion = RemoteLoss(worker_client, head=copy.deepcopy(local_head), l2=0.01)
    optimizer = torch.optim.SGD([*criterion.parameters(), *local_head.parameters()], lr=0.5)
    for _ in range(5):
        optimizer.zero_grad()
        criterion(features, labels).backward()
        (F.cross_entropy(local_head(features), labels) + 0.01 * local_head.weight.square().sum()).backward()
        optimizer.step()
    assert_close(criterion.head.state_dict(), local_head.state_dict())
    assert recorded_results[-1].dzdx is None


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("freeze", [lambda head: lossd.Linear(head.weight, head.bias), lambda head: head])
def test_frozen_head_fetches_only_feature_gradient(worker_client, recorded_results, freeze, reduction):
    features, labels = make_batch(7, 5)
    head = nn.Linear(5, 9).requires_grad_(False)
    actual = RemoteLoss(worker_client, head=freeze(head), reduction=reduction)(features, labels)
    expected = F.cross_entropy(head(features), labels, reduction=reduction)
    assert_close(compute_loss_and_gradients(actual, features), compute_loss_and_gradients(expected, features))
    assert [result.dzdw for result in recorded_results] == [None]


def test_unreduced_multi_label_loss_with_head(worker_client):
    features, labels, head = torch.randn(7, 5, requires_grad=True), torch.rand(7, 3).round(), nn.Linear(5, 3)
    expected = F.binary_cross_entropy_with_logits(head(features), labels.clone(), reduction="none")
    criterion = RemoteLoss(
        worker_client, "logistic", head=lossd.Linear(head.weight, head.bias), reduction="none"
    )
    actual = criterion(features, labels)
    labels.zero_()
    assert_close(compute_loss_and_gradients(actual, features), compute_loss_and_gradients(expected, features))


def test_tied_embedding_head_with_bfloat16_features(worker_client):
    embedding, tokens, labels = nn.Embedding(11, 4), torch.randint(11, (9,)), torch.randint(11, (9,))
    weight = embedding.weight
    actual = RemoteLoss(worker_client)(embedding(tokens).bfloat16(), labels, head=(weight, None))
    expected = F.cross_entropy(embedding(tokens).bfloat16().float() @ weight.T, labels)
    assert_close(
        compute_loss_and_gradients(actual, weight),
        compute_loss_and_gradients(expected, weight),
        atol=2e-3,
        rtol=0,
    )


def test_ddp_averages_head_gradients(worker_client, tmp_path, monkeypatch):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.criterion = make_model(), RemoteLoss(worker_client, head=nn.Linear(5, 3))

        def forward(self, inputs, labels):
            return self.criterion(self.body(inputs), labels)

    def halve_gradients(state, bucket):
        """Simulates the average with a second rank whose gradients are 0."""
        future = torch.futures.Future()
        future.set_result(bucket.buffer() / 2)
        return future

    model, inputs, labels = Model(), torch.randn(8, 6), torch.randint(3, (8,))
    local_loss = F.cross_entropy(model.criterion.head(model.body(inputs)), labels)
    expected = torch.autograd.grad(local_loss / 2, list(model.parameters()))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        replica = nn.parallel.DistributedDataParallel(model)
        replica.register_comm_hook(None, halve_gradients)
        replica(inputs, labels).backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_close(get_gradients(model), expected)


def test_in_place_operation_on_loss_does_not_modify_result(local):
    criterion = RemoteLoss(local)
    assert criterion.reduction == "mean"
    criterion.reduction = "none"
    loss = criterion(torch.zeros(3, 2), [0, 1, 0])
    loss *= 2
    assert (loss.shape, criterion.reduction) == ((3,), "none")
    assert_close(torch.tensor(criterion.result.loss), torch.full([3], 2).log())


@pytest.mark.parametrize(
    ("register_method", "hook"),
    [
        ("register_forward_pre_hook", lambda module, inputs: 2 * inputs[0]),
        ("register_forward_hook", lambda module, inputs, logits: 2 * logits),
        ("register_forward_hook", lambda module, inputs, logits: logits.mul_(2)),
        ("register_forward_hook", lambda module, inputs, logits: logits[:3]),
        ("register_forward_hook", lambda module, inputs, logits: torch.tanh(logits)),
        ("register_full_backward_pre_hook", lambda module, gradients: None),
        ("register_full_backward_hook", lambda module, input_gradients, output_gradients: None),
    ],
)
def test_head_with_hook_on_its_tensors_is_rejected(local, register_method, hook):
    head = nn.Linear(5, 5).requires_grad_(False)
    criterion = RemoteLoss(local, head=head)
    features, labels = make_batch(6, 5)
    hook_handle = getattr(head, register_method)(hook)
    with pytest.raises(lossd.InvalidInput, match="forward or hooks"):
        criterion(features, labels)
    hook_handle.remove()
    assert_close(criterion(features, labels), F.cross_entropy(head(features), labels))


@pytest.mark.parametrize(
    "reparametrize",
    [
        lambda head: require_package("torch.nn.utils.prune").l1_unstructured(head, "weight", 0.5),
        lambda head: nn.utils.spectral_norm(head).eval(),
        nn.utils.parametrizations.weight_norm,
    ],
    ids=["pruning", "spectral_norm", "weight_norm"],
)
def test_head_that_recomputes_its_weight_receives_gradients(local, reparametrize):
    head, (features, labels) = reparametrize(nn.Linear(5, 5)), make_batch(6, 5)
    with torch.no_grad():
        for parameter in head.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    assert_close(
        compute_loss_and_gradients(RemoteLoss(local, head=head)(features, labels), *head.parameters()),
        compute_loss_and_gradients(F.cross_entropy(head(features), labels), *head.parameters()),
    )


def test_head_with_replaced_forward_is_rejected(local):
    class ScaledCall(nn.Linear):
        def __call__(self, features):
            return 2 * super().__call__(features)

    head = nn.Linear(5, 5)
    head.forward = lambda features: F.linear(features, head.weight) + head.bias
    for invalid_head in (head, ScaledCall(5, 5), nn.Identity(), nn.Conv1d(5, 5, 1), nn.Module()):
        with pytest.raises(lossd.InvalidInput, match="forward or hooks") as error:
            RemoteLoss(local, head=invalid_head)(*make_batch(6, 5))
        assert error.value.argument == "head"


@pytest.mark.parametrize("assign", [False, True])
def test_embedding_head_stays_tied_after_load_state_dict(local, assign):
    def build_model():
        embedding = nn.Embedding(11, 4)
        return nn.ModuleList([embedding, RemoteLoss(local, head=embedding)])

    model, (tokens, labels) = build_model(), torch.randint(11, (2, 9))
    model.load_state_dict(build_model().state_dict(), assign=assign)
    embedding, criterion = model
    (weight,) = model.parameters()
    assert_close(
        compute_loss_and_gradients(criterion(embedding(tokens), labels), weight),
        compute_loss_and_gradients(F.cross_entropy(embedding(tokens) @ weight.T, labels), weight),
    )
