"""A client whose engine runs in the calling process."""

import time
from typing import Any, Self

from lossd import Client
from lossd._errors import InvalidInput, MissingHead
from lossd._protocol.message import TensorMessage
from lossd._protocol.method import Method
from lossd._requests import PreparedCall
from lossd._utils.device_arrays import DeviceArray
from lossd_server.backends import open_backend
from lossd_server.backends.base import Backend
from lossd_server.backends.context import CallContext
from lossd_server.device_arguments import DeviceArguments
from lossd_server.engine.engine import Engine


class LocalTransport:
    """Executes calls on its own engine. A pickled or deep copy creates a new engine, with empty caches."""

    last_transport: str | None = "local"

    def __init__(self, device: str | Backend) -> None:
        if isinstance(device, str):
            # "auto" is kept, because a copy may be unpickled on a host with other devices.
            self._device, backend = device, open_backend(device)
        elif isinstance(device, Backend):
            self._device, backend = device.device, device
        else:
            raise InvalidInput(f"device must be a string such as 'cpu', got {device!r:.80}", "device")
        self.engine = Engine(backend)
        self._device_arguments = DeviceArguments(backend)

    def send_request(self, call: PreparedCall[Any]) -> TensorMessage:
        """Executes `call`. Repeats it with the head's arrays if the head is not cached."""
        if call.method is Method.INFO:
            return TensorMessage(self.engine.get_info(), {})
        context = CallContext()
        call.add_cancel_callback(context.cancel)
        if call.timeout is not None:
            context.deadline = time.monotonic() + call.timeout
        if call.on_progress is not None:
            context.report = call.on_progress
        try:
            return self._execute_request(call, call.request, context)
        except MissingHead:
            if call.on_missing_head is None:
                raise
        return self._execute_request(call, call.on_missing_head(), context)

    def _execute_request(
        self, call: PreparedCall[Any], message: TensorMessage, context: CallContext
    ) -> TensorMessage:
        request = self.engine.parse_request(call.method, message.header.SerializeToString())
        if call.has_device_arrays:
            message = self._device_arguments.prepare_call(
                message, context, call.results_stay_on_device, call.output_arrays or {}
            )
        return request.execute(message.arrays, context)

    def scale_gradient(self, gradient: DeviceArray, scales: DeviceArray) -> bool:
        return self._device_arguments.scale_gradient(gradient, scales)

    def copy_without_secrets(self) -> Self:
        return self

    def close(self) -> None:
        """Frees the cached heads and the idle buffers."""
        self.engine.heads.clear()
        self.engine.backend.buffers.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._device,)


class LocalClient(Client):
    """A `lossd.Client` that computes in this process, without a server.

    Args:
        device: "auto", "cpu", "cuda" or "cuda:N".

    Raises:
        InvalidInput: `device` is none of these.
        lossd.Error: The requested GPU cannot be used.

    Example:
        >>> lossd_server.LocalClient("cpu").evaluate([[3.0, 0.0]], [1], loss="svm").loss
        4.0
    """

    __module__ = "lossd_server"

    def __init__(self, device: str | Backend = "auto") -> None:
        self._transport = LocalTransport(device)
