"""The server's view of a client's region of GPU memory, for the length of one call."""

from typing import Any

from lossd._metrics.statistics import STATISTICS_FIELDS
from lossd._protocol.codec import ParsedHeader
from lossd._protocol.message import TensorMessage
from lossd._protocol.shared_memory import DEVICE_ALIGNMENT, set_device_tensor
from lossd._protocol.tensors import TensorSpec
from lossd._utils.arrays import get_axis_order, view_with_axis_order
from lossd._utils.buffer_pool import round_up
from lossd_server.backends.base import Array, Backend, get_address, get_gradient_dtype


def find_gradient_offset(tensors: list[tuple[TensorSpec, int]], alignment: int) -> int:
    """Where `dzdx` goes in a region that holds these tensors at these offsets.

    That is over the scores or, if the gradient's dtype differs, after the request.
    """
    end = 0
    for tensor, offset in tensors:
        if tensor.name == "scores" and get_gradient_dtype(tensor.dtype) == tensor.dtype:
            return offset
        end = max(end, offset + tensor.nbytes)
    return round_up(end, alignment)


class DeviceRegionCall:
    """Gives the engine views of the request's tensors, and copies its results into the region."""

    def __init__(self, region: Array | None, parsed: ParsedHeader, backend: Backend) -> None:
        self._backend = backend
        tensors = [(tensor, tensor.device_region_offset or 0) for tensor in parsed.device_tensors]
        for tensor, offset in tensors:
            tensor.check_range("device_region_offset", offset, None if region is None else len(region))
        assert region is not None
        self.arrays = {
            tensor.name: tensor.view_buffer(region[offset : offset + tensor.nbytes])
            for tensor, offset in tensors
        }
        self._region = region
        self._gradient_offset = find_gradient_offset(tensors, DEVICE_ALIGNMENT)
        self.gradient_buffer = region[self._gradient_offset :]

    def export_results(self, response: TensorMessage) -> None:
        """Moves each array that fits from `response.arrays` into the region. The others go to the host.

        It must run in the call's session, after all kernels that read the request are enqueued.
        """
        backend, region, offset = self._backend, self._region, self._gradient_offset
        # `dzdx` comes first, because it may be in place already.
        for name in sorted(response.arrays.keys() - STATISTICS_FIELDS, key=lambda name: name != "dzdx"):
            array = response.arrays.pop(name)
            if not array.size or offset + array.nbytes > len(region):
                response.arrays[name] = backend.to_host(array)
                continue
            axis_order = get_axis_order(array)
            destination: Any = region[offset : offset + array.nbytes].view(array.dtype)
            if get_address(destination) != get_address(array):
                backend.copy(
                    backend.to_device(array), view_with_axis_order(destination, array.shape, axis_order)
                )
            set_device_tensor(getattr(response.header, name), array.dtype, array.shape, axis_order, offset)
            offset = round_up(offset + array.nbytes, DEVICE_ALIGNMENT)
