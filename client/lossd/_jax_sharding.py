"""`remote_loss` under `shard_map`, and for arrays that are sharded over explicit mesh axes."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from lossd._autodiff import find_row_arguments, get_scalar_option


def find_varying_axes(arrays: Mapping[str, Any]) -> frozenset[str]:
    """Returns the axes of an enclosing `shard_map` along which any of `arrays` differs between devices."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return frozenset()
    return frozenset().union(*(jax.typeof(array).mat.varying for array in arrays.values()))


def mark_varying(arrays: dict[str, Any], axes: frozenset[str]) -> dict[str, Any]:
    """Returns `arrays` with the type of values that differ between the devices along `axes`."""
    if not axes:
        return arrays
    return {
        name: jax.lax.pcast(array, tuple(sorted(axes - jax.typeof(array).mat.varying)), to="varying")
        for name, array in arrays.items()
    }


def find_explicit_mesh(arguments: Mapping[str, Any]) -> AbstractMesh | None:
    """Returns the mesh of the first array that is on one with explicit axes, or None."""
    for value in arguments.values():
        if isinstance(value, jax.Array) and (mesh := jax.typeof(value).sharding.mesh).explicit_axes:
            return mesh
    return None


def compute_on_mesh(
    compute_outputs: Callable[..., dict[str, jax.Array]], mesh: AbstractMesh, arguments: dict[str, Any]
) -> dict[str, jax.Array]:
    """Returns the outputs for the whole batch. Each device sends its own rows, with all other axes gathered.

    Args:
        compute_outputs: Makes one device's call, from flat arguments.
        mesh: The mesh of the arrays.
        arguments: The flat arguments.
    """
    row_names = find_row_arguments(arguments)
    row_axes = jax.typeof(arguments["scores"]).sharding.spec[0] if row_names else None
    row_spec = PartitionSpec(row_axes)
    specs = {name: PartitionSpec() for name, value in arguments.items() if isinstance(value, jax.Array)}
    specs |= dict.fromkeys(row_names if row_axes else (), row_spec)
    reduction = get_scalar_option(arguments, "reduction", "mean")
    with_denominator = reduction == "mean" and arguments.get("normalizer") is None
    output_specs = {"loss": row_spec if reduction == "none" else PartitionSpec()}
    if arguments.get("entropy"):
        output_specs["entropy"] = row_spec

    def compute_shard(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
        outputs = compute_outputs(arguments | arrays, with_denominator=with_denominator)
        if with_denominator:
            denominator = jax.lax.stop_gradient(outputs.pop("denominator"))
            total = jax.lax.psum(denominator, row_axes)
            outputs["loss"] *= jnp.where(total > 0, denominator / total, 0)
        if reduction != "none":
            outputs["loss"] = jax.lax.psum(outputs["loss"], row_axes)
        return outputs

    # In eager mode, jit infers the mesh's devices from the arrays.
    @jax.jit
    def compute_batch(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
        arrays = jax.sharding.reshard(arrays, {name: NamedSharding(mesh, specs[name]) for name in arrays})
        if not row_axes:
            return compute_outputs(arguments | arrays)
        axis_names = frozenset(mesh.axis_names) - frozenset(mesh.manual_axes)
        return jax.shard_map(
            compute_shard, mesh=mesh, in_specs=(specs,), out_specs=output_specs, axis_names=axis_names
        )(arrays)

    return compute_batch({name: jnp.asarray(arguments[name]) for name in specs})
