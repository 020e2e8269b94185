"""The softmax options, distillation and the focal losses, through `RemoteLoss` and `remote_loss`."""

import numpy as np
import pytest

import lossd
from tests.optional import require_package

RNG = np.random.default_rng(0)
ARRAYS = {
    "features": RNG.normal(size=(2, 4, 6)),
    "weight": RNG.normal(size=(5, 6)),
    "teacher_features": RNG.normal(size=(2, 4, 3)),
    "teacher_weight": RNG.normal(size=(5, 3)),
    "teacher_bias": RNG.normal(size=5),
    "probabilities": RNG.dirichlet(np.ones(2), (2, 4)),
    "targets": RNG.random((2, 4, 5)),
    "pos_weight": RNG.random(5),
    "upstream": RNG.normal(size=(2, 4, 5)),
}
ARRAYS = {name: array.astype(np.float32) for name, array in ARRAYS.items()}
ARRAYS |= {"labels": RNG.integers(5, size=(2, 4)), "indices": RNG.integers(5, size=(2, 4, 2))}
TEACHER_HEAD = lossd.Linear(ARRAYS["teacher_weight"])

CASES = {
    "softmax_options": lambda arrays: (arrays["labels"], {"softcap": 3.0, "temperature": 2, "z_loss": 0.1}),
    "focal": lambda arrays: (arrays["labels"], {"loss": "focal", "gamma": 1.5}),
    "binaryfocal": lambda arrays: (arrays["targets"], {"loss": "binaryfocal", "alpha": 0.25}),
    "pos_weight": lambda arrays: (
        arrays["targets"],
        {"loss": "logistic", "pos_weight": arrays["pos_weight"]},
    ),
    "sparse_labels": lambda arrays: (
        lossd.SparseLabels(arrays["indices"], arrays["probabilities"]),
        {"loss": "kl"},
    ),
    "cached_teacher": lambda arrays: (
        lossd.Teacher(arrays["teacher_features"], TEACHER_HEAD, 2.0),
        {"loss": "kl"},
    ),
    "inline_teacher": lambda arrays: (
        lossd.Teacher(arrays["teacher_features"], (arrays["teacher_weight"], arrays["teacher_bias"])),
        {"loss": "reversekl", "temperature": 0.5},
    ),
}
"""Maps a name to a function that selects the labels and the options from the arrays of any library."""


def call_loss(function, case, arrays, **options):
    labels, case_options = CASES[case](arrays)
    return function(arrays["features"], labels, head=(arrays["weight"], None), **case_options, **options)


def select_upstream(upstream, loss):
    return upstream[(slice(None),) * np.ndim(loss) + (0,) * (3 - np.ndim(loss))]


def assert_matches_client(client, case, reduction, loss, gradients):
    dzdy = select_upstream(ARRAYS["upstream"], loss)
    options = {"reduction": reduction, "gradient": True, "head_gradient": True, "dzdy": dzdy}
    expected = call_loss(client.evaluate, case, ARRAYS, **options)
    for actual, value in zip((loss, *gradients), (expected.loss, expected.dzdx, expected.dzdw), strict=True):
        np.testing.assert_allclose(actual, np.float32(value), rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("case", CASES)
def test_torch_loss_matches_client(worker_client, case, reduction, is_compiled):
    torch = require_package("torch")
    torch.compiler.reset()
    tensors = {name: torch.tensor(array) for name, array in ARRAYS.items()}
    inputs = [tensors[name].requires_grad_() for name in ("features", "weight")]
    criterion = lossd.torch.RemoteLoss(worker_client, reduction=reduction)

    def compute_loss(tensors):
        return call_loss(criterion, case, tensors)

    loss = torch.compile(compute_loss, backend="aot_eager", fullgraph=True, disable=not is_compiled)(tensors)
    gradients = torch.autograd.grad(loss, inputs, select_upstream(tensors["upstream"], loss))
    assert_matches_client(worker_client, case, reduction, loss.detach(), gradients)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("case", CASES)
def test_jax_loss_matches_client(worker_client, case, reduction, is_compiled):
    jax = require_package("jax")
    function = lossd.jax.remote_loss(worker_client, reduction=reduction)

    def compute_step(arrays):
        def compute_loss(features, weight):
            return call_loss(function, case, arrays | {"features": features, "weight": weight})

        loss, compute_vjp = jax.vjp(compute_loss, arrays["features"], arrays["weight"])
        return loss, compute_vjp(select_upstream(arrays["upstream"], loss))

    outputs = (jax.jit(compute_step) if is_compiled else compute_step)(ARRAYS)
    assert_matches_client(worker_client, case, reduction, *outputs)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_torch_result_has_entropy_tensor(worker_client, reduction):
    torch = require_package("torch")
    features, head = torch.tensor(ARRAYS["features"]), torch.nn.Linear(6, 5)
    criterion = lossd.torch.RemoteLoss(worker_client, head=head, entropy=True, reduction=reduction)
    criterion(features, ARRAYS["labels"]).sum().backward()
    expected = torch.distributions.Categorical(logits=head(features)).entropy()
    torch.testing.assert_close(criterion.result.entropy, expected)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_jax_loss_returns_entropy_as_auxiliary_value(worker_client, is_compiled):
    jax = require_package("jax")
    batch = ARRAYS["features"], ARRAYS["labels"]
    step = jax.grad(lossd.jax.remote_loss(worker_client, entropy=True, class_axis=-1), has_aux=True)
    gradient, entropy = (jax.jit(step) if is_compiled else step)(*batch)
    expected = worker_client.evaluate(*batch, class_axis=-1, gradient=True, entropy=True)
    np.testing.assert_array_equal(gradient, expected.dzdx, strict=True)
    np.testing.assert_array_equal(entropy, expected.entropy, strict=True)


def test_teacher_module_receives_no_gradient(local):
    torch = require_package("torch")
    scores, features = torch.randn(4, 5, requires_grad=True), torch.randn(4, 3)
    teacher, criterion = torch.nn.Linear(3, 5), lossd.torch.RemoteLoss(local, "kl")
    loss = criterion(scores, lossd.Teacher(features, teacher))
    loss.backward()
    probabilities = teacher(features).softmax(1)
    expected = torch.nn.functional.kl_div(scores.log_softmax(1), probabilities, reduction="batchmean")
    torch.testing.assert_close(loss, expected)
    assert teacher.weight.grad is None
    with pytest.raises(lossd.InvalidInput, match="labels requires grad"):
        criterion(scores, lossd.Teacher(features.requires_grad_(), teacher))
