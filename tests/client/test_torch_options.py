"""The option attributes of `RemoteLoss`, and PyTorch's `weight` and `pos_weight`."""

import pytest

import lossd
from tests.optional import require_package

torch = require_package("torch")
F, nn = torch.nn.functional, torch.nn
RemoteLoss = require_package("lossd.torch").RemoteLoss
assert_close = torch.testing.assert_close
compute_bce = F.binary_cross_entropy_with_logits

REDUCTIONS = ["mean", "sum", "none"]


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def assert_equal_losses(actual, expected, *inputs):
    """Compares two losses and their gradients, for an upstream gradient that differs by position."""
    upstream = torch.linspace(-1.5, 2, expected.numel(), dtype=expected.dtype).reshape(expected.shape)
    assert_close(actual, expected)
    assert_close(*[torch.autograd.grad(loss, inputs, upstream) for loss in (actual, expected)])


def test_defaults_equal_those_of_pytorch(local):
    criterion = RemoteLoss(local)
    for module, names in [
        (nn.CrossEntropyLoss(), ["weight", "reduction", "ignore_index", "label_smoothing"]),
        (nn.BCEWithLogitsLoss(), ["pos_weight"]),
        (nn.MultiMarginLoss(), ["margin"]),
    ]:
        assert [getattr(criterion, name) for name in names] == [getattr(module, name) for name in names]


def test_every_option_can_be_set_and_read(local):
    unsupported = {"gradient", "head_gradient", "dzdy", "convention", "result_device"}
    for name in {*lossd.Options.__annotations__, "weight", "pos_weight"} - unsupported:
        criterion, value = RemoteLoss(local), object()
        setattr(criterion, name, value)
        assert getattr(criterion, name) is value, name
    for name in [*unsupported, "size_average", "reduce"]:
        with pytest.raises(lossd.InvalidInput) as error:
            setattr(RemoteLoss(local), name, True)
        assert error.value.argument == name


def test_assigned_options_are_applied_as_in_pytorch(worker_client):
    scores, labels = torch.randn(9, 5, requires_grad=True), torch.arange(9) % 5
    criterion, reference = RemoteLoss(worker_client), nn.CrossEntropyLoss()
    assignments = [("weight", torch.rand(5)), ("ignore_index", 2), ("label_smoothing", 0.2)]
    for name, value in [*assignments, ("reduction", "none"), ("weight", None)]:
        setattr(criterion, name, value)
        setattr(reference, name, value)
        assert_equal_losses(criterion(scores, labels), reference(scores, labels), scores)


def test_weight_and_class_weights_replace_each_other(local):
    scores, labels, (first, second) = torch.randn(9, 5), torch.arange(9) % 5, torch.rand(2, 5)
    criterion = RemoteLoss(local, class_weights=first)
    assert criterion.weight is first
    assert_close(criterion(scores, labels, weight=second), F.cross_entropy(scores, labels, second))
    criterion.weight = second
    assert criterion.class_weights is second
    criterion.weight[0] = 7
    assert_close(criterion(scores, labels), F.cross_entropy(scores, labels, second))
    criterion.class_weights = None
    assert_close(criterion(scores, labels), F.cross_entropy(scores, labels))


def test_head_can_be_replaced_by_any_kind_of_head(local):
    features, labels, layer = torch.randn(9, 4), torch.arange(9) % 5, nn.Linear(4, 5)
    criterion = RemoteLoss(local, head=nn.Linear(4, 5))
    for head in (lossd.Linear(layer.weight, layer.bias), layer, (layer.weight, layer.bias)):
        criterion.head = head
        assert_close(criterion(features, labels), F.cross_entropy(layer(features), labels))
        assert len(list(criterion.parameters())) == (2 if head is layer else 0)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("soft_labels", [False, True])
@pytest.mark.parametrize(
    ("shape", "weight_shape", "pos_weight_shape"),
    [
        ((4, 4), None, (4,)),
        ((2, 3, 3), None, (3,)),
        ((4, 4), (4,), None),
        ((6,), (6,), ()),
        ((2, 3, 4, 5), (2, 1, 1, 1), (3, 1, 1)),
    ],
)
def test_binary_weights_equal_pytorch(
    worker_client, recorded_results, shape, weight_shape, pos_weight_shape, soft_labels, dtype, reduction
):
    scores, labels = torch.randn(shape, dtype=dtype, requires_grad=True), torch.rand(shape, dtype=dtype)
    labels = labels if soft_labels else labels.round()
    weight, pos_weight = (
        None if shape is None else 5 * torch.rand(shape, dtype=dtype)
        for shape in (weight_shape, pos_weight_shape)
    )
    criterion = RemoteLoss(worker_client, "logistic", reduction=reduction)
    criterion.weight, criterion.pos_weight = weight, pos_weight
    expected = compute_bce(scores, labels, weight, pos_weight=pos_weight, reduction=reduction)
    assert_equal_losses(criterion(scores, labels), expected, scores)
    assert len(recorded_results) == 1


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("attribute_count", [1, 3])
def test_pos_weight_with_head(local, attribute_count, reduction):
    features, head = torch.randn(7, 5, requires_grad=True), nn.Linear(5, attribute_count)
    labels, pos_weight = torch.rand(7, attribute_count), 5 * torch.rand(attribute_count)
    criterion = RemoteLoss(local, "logistic", head=head, pos_weight=pos_weight, reduction=reduction)
    expected = compute_bce(head(features), labels, pos_weight=pos_weight, reduction=reduction)
    assert_equal_losses(
        criterion(features, labels.squeeze(1)), expected.squeeze(-1), features, *head.parameters()
    )


@pytest.mark.parametrize("use_instance_weights", [False, True])
@pytest.mark.parametrize("metrics", [None, ["binaryerror"]])
def test_pos_weight_results_add_up_and_leave_metrics_unchanged(local, metrics, use_instance_weights):
    scores, labels, pos_weight = torch.randn(10, 3), torch.rand(10, 3).round(), torch.tensor([0, 0.5, 9])
    instance_weights = torch.rand(10) if use_instance_weights else torch.ones(10)
    position_weights = instance_weights[:, None] * (torch.rand(10, 3) > 0.2)
    losses = compute_bce(scores, labels, position_weights, pos_weight=pos_weight, reduction="sum")
    labels[position_weights == 0] = -100
    options = {"metrics": metrics, "threshold": metrics and 0.5}
    criterion, results = RemoteLoss(local, "logistic", pos_weight=pos_weight, **options), []
    for rows in (slice(3), slice(3, 3), slice(3, None)):
        weights = instance_weights[rows] if use_instance_weights else None
        criterion(scores[rows], labels[rows], instance_weights=weights)
        results.append(criterion.result)
    unweighted = local.evaluate(scores, labels, loss="logistic", instance_weights=instance_weights, **options)
    assert sum(results).loss == pytest.approx((losses / position_weights.sum()).item(), rel=1e-5)
    assert sum(results).metrics == pytest.approx(unweighted.metrics)
    assert sum(results).count == unweighted.count
    for other_pos_weight in (None, pos_weight + 1):
        criterion(scores, labels, pos_weight=other_pos_weight)
        with pytest.raises(lossd.InvalidInput, match=r"cannot add.*pos_weight"):
            results[0] + criterion.result


def test_pos_weight_with_normalizer_and_list_arguments(local):
    scores, labels = torch.randn(2, 2, requires_grad=True), [[1, 0], [1, 1]]
    actual = RemoteLoss(local, "logistic", pos_weight=[2, 3])(scores, labels, normalizer=10)
    total = compute_bce(
        scores, torch.tensor(labels).float(), pos_weight=torch.tensor([2, 3]), reduction="sum"
    )
    assert_equal_losses(actual, total / 10, scores)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(("loss", "power"), [("svm", 1), ("squaredsvm", 2)])
def test_margin_weight_equals_pytorch(local, loss, power, reduction):
    scores, labels, weight = torch.randn(9, 4, requires_grad=True), torch.arange(9) % 4, torch.rand(4)
    expected = 4 * F.multi_margin_loss(scores, labels, power, weight=weight, reduction=reduction)
    criterion = RemoteLoss(local, loss, weight=weight, reduction=reduction)
    assert_equal_losses(criterion(scores, labels), expected, scores)
    if reduction != "none":
        assert sum([criterion.result]).loss == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("options", "argument"),
    [
        ({"pos_weight": 2, "loss": "hinge"}, "pos_weight"),
        ({"pos_weight": 2, "loss": "softmaxlog"}, "pos_weight"),
        ({"pos_weight": [1, -1, 1]}, "pos_weight"),
        ({"pos_weight": [1, 1]}, "pos_weight"),
        ({"pos_weight": torch.ones(3, requires_grad=True)}, "pos_weight"),
        ({"weight": 2, "head": (torch.eye(3), None), "l2": 0.1}, "l2"),
        ({"pos_weight": 2, "labels": torch.full((4, 3), 1.5)}, "labels"),
        ({"weight": [1, torch.nan, 1]}, "weight"),
        ({"weight": "balanced"}, "weight"),
        ({"weight": [1, 1, 1], "class_weights": [1, 1, 1], "loss": "softmaxlog"}, "weight"),
        ({"normalizer": torch.ones(2)}, "normalizer"),
        ({"class_axis": torch.ones(2), "reduction": "none", "loss": "softmaxlog"}, "class_axis"),
        ({"reduction": torch.ones(2).numpy()}, "reduction"),
        ({"head": ("weight", None)}, "head"),
        ({"head": (None, None)}, "head"),
    ],
)
def test_invalid_option_is_rejected(local, options, argument):
    with pytest.raises(lossd.InvalidInput) as error:
        RemoteLoss(local, "logistic")(torch.zeros(4, 3), **{"labels": torch.ones(4, 3)} | options)
    assert error.value.argument == argument


@pytest.mark.parametrize(("name", "option"), [("weights", "weight"), ("label_smooth", "label_smoothing")])
def test_assignment_to_misspelt_option_is_rejected(local, name, option):
    with pytest.raises(lossd.InvalidInput, match=f"Did you mean '{option}'"):
        setattr(RemoteLoss(local), name, 0.5)


def test_other_attributes_can_be_assigned(local):
    class WeightedLoss(RemoteLoss):
        pass

    criterion, subclass_criterion = RemoteLoss(local), WeightedLoss(local)
    criterion.qconfig = criterion._weights = criterion.result = subclass_criterion.weights = 1
    assert criterion.eval().options == subclass_criterion.options == {"loss": "softmaxlog"}
