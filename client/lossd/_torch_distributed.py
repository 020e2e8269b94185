"""`RemoteLoss` for arguments that are DTensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from lossd._autodiff import find_row_arguments, get_scalar_option
from lossd._utils.array_libraries import wrap_in_tensor
from lossd._utils.arrays import as_array


def compute_distributed_loss(
    compute_loss: Callable[..., Tensor], module: Any, arguments: dict[str, Any]
) -> Tensor:
    """Calls `compute_loss` with the local parts of flat arguments, of which at least one is a DTensor.

    Returns:
        The loss of the whole batch as a DTensor if the scores are one, or else the loss of this rank's batch.
    """
    scores = arguments["scores"]
    if not isinstance(scores, DTensor):
        return compute_loss(module, {name: _gather_for_rank(value) for name, value in arguments.items()})

    mesh, reduction = scores.device_mesh, get_scalar_option(arguments, "reduction", "mean")
    # Each shard's denominator is in `module.result`, which a compiled graph cannot read.
    requires_denominators = reduction == "mean" and arguments.get("normalizer") is None
    can_split = not (requires_denominators and torch.compiler.is_compiling())
    row_names = find_row_arguments(arguments) if can_split else []
    is_split = [bool(row_names) and placement.is_shard(0) for placement in scores.placements]
    replicated = [Replicate()] * mesh.ndim
    row_shards = [Shard(0) if is_split_axis else Replicate() for is_split_axis in is_split]
    partial_sums = [Partial() if is_split_axis else Replicate() for is_split_axis in is_split]

    local_arguments = dict(arguments)
    for name, value in arguments.items():
        if name in row_names:
            rows = value if isinstance(value, Tensor) else wrap_in_tensor(as_array(name, value))
            local_arguments[name] = _redistribute(rows, mesh, row_shards).to_local()
        elif isinstance(value, DTensor) or (isinstance(value, Tensor) and value.requires_grad):
            replica = _redistribute(value, mesh, replicated)
            local_arguments[name] = replica.to_local(grad_placements=partial_sums)
    loss = compute_loss(module, local_arguments)

    if reduction == "none":
        shape = (len(scores), *loss.shape[1:]) if any(is_split) else loss.shape
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(loss.contiguous(), mesh, row_shards, shape=torch.Size(shape), stride=stride)
    if requires_denominators and any(is_split):
        weight = torch.tensor(module.result.weight, dtype=torch.float64, device=loss.device)
        total_weight = DTensor.from_local(weight, mesh, partial_sums).full_tensor()
        loss = loss * torch.where(total_weight > 0, weight / total_weight, 0).to(loss.dtype)
    return DTensor.from_local(loss, mesh, partial_sums).redistribute(mesh, replicated)


def _gather_for_rank(value: Any) -> Any:
    """Returns a DTensor in full. As under FSDP, its gradient is the mean over the ranks' own batches."""
    if not isinstance(value, DTensor):
        return value
    return value.full_tensor(grad_placements=[Partial("avg")] * value.device_mesh.ndim)


def _redistribute(tensor: Tensor, mesh: DeviceMesh, placements: list[Any]) -> DTensor:
    """A tensor that is not a DTensor is taken to be equal on all ranks."""
    if isinstance(tensor, DTensor) and tensor.device_mesh != mesh:
        tensor = tensor.full_tensor()
    if not isinstance(tensor, DTensor):
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
    return tensor.redistribute(mesh, placements)
