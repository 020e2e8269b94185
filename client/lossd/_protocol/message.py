"""The representation of requests and responses outside the transports."""

from typing import Any, NamedTuple

from lossd._utils.device_arrays import copy_to_host


class TensorMessage(NamedTuple):
    """A protobuf message whose `Tensor` fields are stored separately, as arrays keyed by field name."""

    header: Any
    arrays: dict[str, Any]


def copy_message_to_host(message: TensorMessage) -> TensorMessage:
    """`message` with each `DeviceArray` replaced by a NumPy array."""
    return TensorMessage(
        message.header, {name: copy_to_host(name, array) for name, array in message.arrays.items()}
    )
