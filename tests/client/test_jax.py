"""`remote_loss` against the same losses written in JAX."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lossd
from tests.optional import require_package

jax = require_package("jax")
jnp = jax.numpy
remote_loss = require_package("lossd.jax").remote_loss


@pytest.fixture(params=["eager", "jit", "jit, pure_callback"])
def wrap_function(request, monkeypatch):
    """Wraps a function for each execution mode. Accelerators use `pure_callback`."""
    if "pure_callback" in request.param:
        monkeypatch.setattr("lossd.jax._is_cpu_backend", lambda: False)
        monkeypatch.setattr("lossd.jax.are_device_buffers_usable", lambda: False)
    return jax.jit if "jit" in request.param else lambda function: function


def make_batch(*shape, dtype=np.float32):
    """Returns scores with the classes on the last axis, and labels."""
    rng = np.random.default_rng(0)
    return jnp.asarray(rng.normal(size=shape), dtype), jnp.asarray(rng.integers(shape[-1], size=shape[:-1]))


@jax.jit
def cross_entropy(scores, labels):
    return -(jax.nn.log_softmax(scores.astype(float)) * jax.nn.one_hot(labels, scores.shape[-1])).sum(-1)


def mean_cross_entropy(scores, labels):
    return cross_entropy(scores, labels).mean()


def weighted_value_and_grad(function):
    """Returns `value_and_grad` of a weighted sum, so that the upstream gradient differs by position."""

    def compute_total(scores, labels):
        losses = function(scores, labels)
        return (losses * np.linspace(-1.5, 2, losses.size).reshape(losses.shape)).sum()

    return jax.value_and_grad(compute_total)


def assert_close(actual, expected, tolerance=1e-5):
    for actual_leaf, expected_leaf in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (actual_leaf.shape, actual_leaf.dtype) == (expected_leaf.shape, expected_leaf.dtype)
        np.testing.assert_allclose(
            *[np.asarray(leaf, float) for leaf in (actual_leaf, expected_leaf)], tolerance, tolerance
        )


@pytest.mark.parametrize("shape", [(7, 5), (1100, 1000)])
def test_value_and_gradient_in_one_round_trip(worker_client, recorded_results, wrap_function, shape):
    batch = make_batch(*shape)
    actual = wrap_function(jax.value_and_grad(remote_loss(worker_client)))(*batch)
    assert_close(actual, jax.value_and_grad(mean_cross_entropy)(*batch))
    assert len(recorded_results) == 1


def test_gradient_is_not_fetched_for_value_only(worker_client, recorded_results, wrap_function):
    batch = make_batch(7, 5)
    assert_close(wrap_function(remote_loss(worker_client))(*batch), mean_cross_entropy(*batch))
    assert [result.dzdx for result in recorded_results] == [None]


def test_grad_of_jit(worker_client, recorded_results):
    batch = make_batch(7, 5)
    assert_close(jax.grad(jax.jit(remote_loss(worker_client)))(*batch), jax.grad(mean_cross_entropy)(*batch))
    assert len(recorded_results) == 1


@pytest.mark.parametrize("axis", [None, 0, -1])
def test_unreduced_loss_on_any_class_axis(worker_client, wrap_function, axis):
    function, batch = remote_loss(worker_client, reduction="none", class_axis=axis), make_batch(3, 4, 5)

    def compute_remote_loss(scores, labels):
        return function(jnp.moveaxis(scores, -1, 1 if axis is None else axis), labels)

    assert_close(
        wrap_function(weighted_value_and_grad(compute_remote_loss))(*batch),
        weighted_value_and_grad(cross_entropy)(*batch),
    )


def test_unreduced_multi_label_loss(worker_client, wrap_function):
    scores = make_batch(7, 5)[0]
    actual = wrap_function(weighted_value_and_grad(remote_loss(worker_client, "LOGISTIC", reduction="none")))
    expected = weighted_value_and_grad(
        lambda scores, labels: jax.nn.softplus(jnp.where(labels, -scores, scores))
    )
    assert_close(actual(scores, scores[::-1] > 0), expected(scores, scores[::-1] > 0))


@pytest.mark.parametrize("shape", [(3, 5), (3, 7, 5)])
def test_vmap_inside_and_outside_grad(worker_client, wrap_function, shape):
    function, batch = remote_loss(worker_client), make_batch(*shape)
    assert_close(
        wrap_function(weighted_value_and_grad(jax.vmap(function)))(*batch),
        weighted_value_and_grad(jax.vmap(mean_cross_entropy))(*batch),
    )
    assert_close(
        wrap_function(jax.vmap(jax.grad(function)))(*batch), jax.vmap(jax.grad(mean_cross_entropy))(*batch)
    )


def test_supports_scan_and_checkpoint(worker_client):
    def build_scan(function):
        step = jax.checkpoint(lambda carry, batch: (carry + function(*batch), None))
        return jax.jit(jax.value_and_grad(lambda *batch: jax.lax.scan(step, 0.0, batch)[0]))

    assert_close(
        build_scan(remote_loss(worker_client))(*make_batch(3, 7, 5)),
        build_scan(mean_cross_entropy)(*make_batch(3, 7, 5)),
    )


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_scores_return_float32_loss(worker_client, wrap_function, dtype):
    batch = make_batch(7, 5, dtype=dtype)
    assert_close(
        wrap_function(weighted_value_and_grad(remote_loss(worker_client)))(*batch),
        weighted_value_and_grad(mean_cross_entropy)(*batch),
        2e-3,
    )


def test_float16_gradient_is_rounded_after_loss_scaling(worker_client, wrap_function):
    function, batch = remote_loss(worker_client, normalizer=7 * 2.0**30), make_batch(7, 5, dtype=jnp.float16)
    actual = wrap_function(jax.grad(lambda *batch: function(*batch) * 2.0**30))(*batch)
    assert_close(actual, jax.grad(mean_cross_entropy)(*batch), 2e-4)


def test_float64_keeps_full_precision(worker_client, wrap_function):
    jax.config.update("jax_enable_x64", True)
    try:
        batch = make_batch(7, 5, dtype=np.float64)
        assert_close(
            wrap_function(weighted_value_and_grad(remote_loss(worker_client)))(*batch),
            weighted_value_and_grad(mean_cross_entropy)(*batch),
            1e-12,
        )
    finally:
        jax.config.update("jax_enable_x64", False)


def test_options_can_be_traced(worker_client, wrap_function):
    function, (scores, labels), weights = remote_loss(worker_client), make_batch(7, 5), jnp.arange(7.0)

    def compute_remote_loss(scores, weights):
        return function(scores, labels, instance_weights=weights, normalizer=2 * weights.sum())

    expected = jax.value_and_grad(lambda scores: cross_entropy(scores, labels) @ weights / 42)(scores)
    assert_close(wrap_function(jax.value_and_grad(compute_remote_loss))(scores, weights), expected)


def test_jit_copies_array_options_at_trace_time(worker_client):
    batch, weights = make_batch(7, 5), np.ones(5)
    function = jax.jit(remote_loss(worker_client, class_weights=weights))
    function(*batch)
    weights[:3] = 0
    assert_close(function(*batch), mean_cross_entropy(*batch))


def test_ignored_position_has_zero_gradient_for_nonfinite_upstream(worker_client, wrap_function):
    def compute_vjp(scores, upstream):
        function = remote_loss(worker_client, reduction="none")
        return jax.vjp(lambda scores: function(scores, [-100, 1]), scores)[1](upstream)[0]

    gradient = wrap_function(compute_vjp)(make_batch(2, 5)[0], jnp.array([np.nan, np.inf]))
    assert (gradient[0] == 0).all()
    assert jnp.isinf(gradient[1]).all()


def test_unit_cotangent_compiles_without_multiply_or_copy(worker_client):
    program = jax.jit(jax.grad(remote_loss(worker_client))).lower(*make_batch(7, 5)).compile().as_text()
    assert "custom-call(" in program
    assert not any(f" {operation}(" in program for operation in ("multiply", "select", "copy"))


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_cached_head_returns_feature_gradient(worker_client, wrap_function, reduction):
    batch, weight = make_batch(3, 4, 5), make_batch(9, 5)[0]
    reduce = jnp.sum if reduction == "sum" else jnp.asarray
    actual = wrap_function(
        weighted_value_and_grad(remote_loss(worker_client, head=lossd.Linear(weight), reduction=reduction))
    )
    expected = weighted_value_and_grad(
        lambda features, labels: reduce(cross_entropy(features @ weight.T, labels))
    )
    assert_close(actual(*batch), expected(*batch))


@pytest.mark.parametrize(("reduction", "round_trips"), [("sum", 1), ("none", 2)])
def test_tuple_head_receives_gradients(
    worker_client, recorded_results, wrap_function, reduction, round_trips
):
    features, labels = make_batch(3, 4, 5)
    inputs = features, (make_batch(9, 5)[0], jnp.linspace(0, 1, 9))
    function = remote_loss(worker_client, reduction=reduction)

    def compute_reference_loss(inputs, labels):
        features, (weight, bias) = inputs
        losses = cross_entropy(features @ weight.T + bias, labels)
        return losses.sum() if reduction == "sum" else losses

    actual = wrap_function(
        weighted_value_and_grad(lambda inputs, labels: function(inputs[0], labels, head=inputs[1]))
    )
    assert_close(actual(inputs, labels), weighted_value_and_grad(compute_reference_loss)(inputs, labels))
    assert len(recorded_results) == round_trips


def test_gradient_is_not_fetched_for_constant_features(worker_client, recorded_results, wrap_function):
    (features, labels), weight = make_batch(7, 5), make_batch(9, 5)[0]
    actual = wrap_function(
        jax.grad(lambda weight: remote_loss(worker_client, l2=0.5)(features, labels, head=(weight, None)))
    )
    expected = jax.grad(
        lambda weight: mean_cross_entropy(features @ weight.T, labels) + (weight**2).sum() / 2
    )
    assert_close(actual(weight), expected(weight))
    assert [result.dzdx for result in recorded_results] == [None]


def test_unreduced_multi_label_loss_with_head(worker_client, wrap_function):
    features, weight, labels = make_batch(7, 5)[0], make_batch(3, 5)[0], make_batch(7, 3)[0] > 0
    actual = wrap_function(
        weighted_value_and_grad(
            remote_loss(worker_client, "logistic", head=lossd.Linear(weight), reduction="none")
        )
    )
    expected = weighted_value_and_grad(
        lambda features, labels: jax.nn.softplus(features @ weight.T * (1 - 2 * labels))
    )
    assert_close(actual(features, labels), expected(features, labels))


def test_unreduced_single_attribute_has_shape_of_labels(worker_client, wrap_function):
    features, weight = make_batch(7, 5)[0], make_batch(1, 5)[0]
    labels = features[:, 0] > 0
    function = remote_loss(worker_client, "logistic", head=lossd.Linear(weight), reduction="none")
    expected = weighted_value_and_grad(
        lambda features, labels: jax.nn.softplus(features @ weight[0] * (1 - 2 * labels))
    )
    actual = wrap_function(weighted_value_and_grad(function))
    assert_close(actual(features, labels), expected(features, labels))


def test_second_derivatives_are_rejected(worker_client, wrap_function):
    compute_gradient = jax.grad(remote_loss(worker_client))
    with pytest.raises(TypeError, match="cannot be differentiated twice"):
        wrap_function(jax.grad(lambda *batch: (compute_gradient(*batch) ** 2).sum()))(*make_batch(7, 5))


def test_differentiated_labels_are_rejected(worker_client, wrap_function):
    function = remote_loss(worker_client)
    with pytest.raises(lossd.InvalidInput, match=r"stop_gradient\(labels\)"):
        wrap_function(jax.grad(lambda scores: function(scores, jax.nn.softmax(scores))))(make_batch(7, 5)[0])


def test_labels_are_validated_before_truncation_to_32_bits(worker_client):
    with pytest.raises(lossd.InvalidInput, match="4294967297"):
        jax.grad(remote_loss(worker_client))(make_batch(1, 5)[0], np.array([2**32 + 1]))


def test_error_under_jit_keeps_its_message(worker_client):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"labels\[1\] is 5"):
        jax.jit(remote_loss(worker_client))(make_batch(2, 5)[0], jnp.array([0, 5])).block_until_ready()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": ["classerror"]}, r"use client\.evaluate"),
        ({"dzdy": 2}, "Differentiate the loss"),
        ({"head": "layer", "loss": "logistic", "reduction": "none"}, "head is of type str"),
        ({"head": ("weight", None)}, "head cannot be read"),
        ({"class_axis": np.ones(2), "reduction": "none"}, "class_axis is array"),
        ({"head": (np.ones((3, 5)),)}, r"a tuple \(weight, bias\)"),
    ],
)
def test_invalid_options_are_rejected(worker_client, options, message):
    with pytest.raises(lossd.InvalidInput, match=message):
        remote_loss(worker_client, **options)(*make_batch(7, 5))


@pytest.mark.slow
def test_mesh_cases_pass_on_four_devices():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("jax_mesh_cases.py")]
    subprocess.run(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"}, check=True)
