"""`remote_loss` on several devices. JAX fixes its device count at start-up, so test_jax.py runs this file."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import lossd
from lossd.jax import remote_loss
from tests.client.test_jax import assert_close, cross_entropy, make_batch, mean_cross_entropy


@pytest.fixture(params=["eager", "jit"])
def wrap_function(request):
    return jax.jit if request.param == "jit" else lambda function: function


def make_mesh(axis_type=AxisType.Explicit):
    return jax.make_mesh((2, 2), ("data", "model"), axis_types=(axis_type,) * 2)


def put_on_mesh(array, *spec, mesh=None):
    return jax.device_put(array, NamedSharding(mesh or make_mesh(), P(*spec)))


def make_head_inputs():
    """Returns features, a weight, and labels that are mostly ignored in the first shard."""
    features, labels = make_batch(8, 6)
    return features, make_batch(10, 6)[0], labels.at[:3].set(-100)


def compute_reference_loss(features, weight, labels, reduction):
    losses = cross_entropy(features @ weight.T, labels)
    return {"mean": losses.sum() / (labels >= 0).sum(), "sum": losses.sum(), "none": losses}[reduction]


def differentiate_head_loss(function):
    """Differentiates a sum of squares, so that the upstream gradient differs by position."""
    return jax.value_and_grad(lambda *inputs: (function(*inputs) ** 2).sum(), (0, 1))


def test_pmap_makes_one_call_for_each_device(worker_client):
    batch = make_batch(4, 7, 5)
    actual = jax.pmap(jax.value_and_grad(remote_loss(worker_client)))(*batch)
    assert_close(actual, jax.vmap(jax.value_and_grad(mean_cross_entropy))(*batch))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_grad_of_shard_map(worker_client, wrap_function, axis_type, check_vma):
    mesh, batch, function = make_mesh(axis_type), make_batch(8, 5), remote_loss(worker_client)

    @partial(jax.shard_map, mesh=mesh, in_specs=P("data"), out_specs=P(), check_vma=check_vma)
    def compute_loss(scores, labels):
        return jax.lax.pmean(function(scores, labels), "data")

    with jax.set_mesh(mesh):
        actual = wrap_function(jax.value_and_grad(compute_loss))(
            *(put_on_mesh(array, "data", mesh=mesh) for array in batch)
        )
    assert_close(actual, jax.value_and_grad(mean_cross_entropy)(*batch))


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("backend_is_cpu", [True, False])
def test_grad_inside_shard_map_sums_gradient_of_replicated_head(
    worker_client, monkeypatch, backend_is_cpu, reduction
):
    monkeypatch.setattr("lossd.jax._is_cpu_backend", lambda: backend_is_cpu)
    monkeypatch.setattr("lossd.jax.are_device_buffers_usable", lambda: False)
    inputs, function = make_head_inputs(), remote_loss(worker_client, reduction=reduction)
    specs = P("data"), P(), P("data")

    @jax.jit
    @partial(jax.shard_map, mesh=make_mesh(), in_specs=specs, out_specs=specs[:2])
    @partial(jax.grad, argnums=(0, 1))
    def compute_gradients(features, weight, labels):
        return function(features, labels, head=(weight, None)).sum()

    actual = compute_gradients(
        *(put_on_mesh(array, *spec) for array, spec in zip(inputs, specs, strict=True))
    )
    assert_close(actual, jax.grad(compute_reference_loss, (0, 1))(*inputs, "sum"))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    "spec", [("data",), ("data", "model"), (("data", "model"),), (None, "model")], ids=str
)
def test_explicit_axes_give_loss_of_whole_batch(worker_client, spec, reduction):
    inputs, function = make_head_inputs(), remote_loss(worker_client, reduction=reduction)
    sharded = put_on_mesh(inputs[0], *spec), put_on_mesh(inputs[1], "model"), put_on_mesh(inputs[2], spec[0])
    step = differentiate_head_loss(
        lambda features, weight, labels: function(features, labels, head=(weight, None))
    )
    with jax.set_mesh(make_mesh()):
        loss, gradients = jax.jit(step)(*sharded)
    expected = differentiate_head_loss(partial(compute_reference_loss, reduction=reduction))(*inputs)
    assert_close((loss, gradients), expected, 1e-4)
    assert [jax.typeof(gradient) for gradient in gradients] == [jax.typeof(array) for array in sharded[:2]]


def test_each_device_sends_only_its_rows(worker_client, recorded_results, wrap_function):
    scores, labels = make_batch(8, 5)
    weights = np.arange(8, dtype=np.float32)
    function = remote_loss(worker_client, instance_weights=weights)
    step = wrap_function(jax.value_and_grad(lambda scores: function(scores, np.asarray(labels))))
    with jax.set_mesh(make_mesh()):
        actual = step(put_on_mesh(scores, ("data", "model")))
    expected = jax.value_and_grad(lambda scores: cross_entropy(scores, labels) @ weights / weights.sum())
    assert_close(actual, expected(scores))
    assert [result.count for result in recorded_results] == [2] * 4


def test_penalty_is_added_once(worker_client):
    features, weight, labels = make_head_inputs()
    function = jax.jit(remote_loss(worker_client, l2=0.5))
    actual = function(put_on_mesh(features, "data"), put_on_mesh(labels, "data"), head=(weight, None))
    assert_close(actual, compute_reference_loss(features, weight, labels, "mean") + (weight**2).sum() / 2)


def test_mean_without_counted_positions_is_zero(worker_client):
    scores, labels = put_on_mesh(make_batch(8, 5)[0], "data"), put_on_mesh(jnp.full(8, -100), "data")
    loss, gradient = jax.jit(jax.value_and_grad(remote_loss(worker_client)))(scores, labels)
    assert (loss, np.count_nonzero(gradient)) == (0, 0)


def test_shard_map_over_some_axes(worker_client):
    batch, function = make_batch(8, 6), remote_loss(worker_client)

    @partial(jax.shard_map, in_specs=P("data"), out_specs=P(), axis_names={"data"})
    def compute_loss(scores, labels):
        return jax.lax.pmean(function(scores, labels), "data")

    sharded = put_on_mesh(batch[0], "data", "model"), put_on_mesh(batch[1], "data")
    with jax.set_mesh(make_mesh()):
        actual = jax.jit(jax.value_and_grad(compute_loss))(*sharded)
    assert_close(actual, jax.value_and_grad(mean_cross_entropy)(*batch))


def test_teacher_and_entropy_are_split_by_rows(worker_client):
    (scores, _), (features, _), head = make_batch(8, 5), make_batch(8, 3), lossd.Linear(make_batch(5, 3)[0])
    function = remote_loss(worker_client, "kl", entropy=True)
    step = jax.value_and_grad(lambda scores: function(scores, lossd.Teacher(features, head)), has_aux=True)
    with jax.set_mesh(make_mesh()):
        actual = jax.jit(step)(put_on_mesh(scores, "data"))
    assert_close(actual, step(scores))
