"""Copies a call's GPU arrays into a region of GPU memory that the server maps, and its results out of it."""

from collections.abc import Mapping
from copy import copy
from math import prod
from typing import TYPE_CHECKING, Any

from lossd._errors import Error
from lossd._protocol.message import TensorMessage
from lossd._protocol.shared_memory import DEVICE_ALIGNMENT, compute_gradient_bytes, set_device_tensor
from lossd._protocol.tensors import get_tensor_fields, parse_tensor_spec
from lossd._utils.buffer_pool import round_up
from lossd._utils.device_arrays import DeviceArray, copy_to_host

if TYPE_CHECKING:
    from lossd._utils.cuda_driver import DeviceRegion


class DeviceTransfer:
    """The GPU side of one request whose scores are a `DeviceArray`. It needs cuda-bindings.

    Attributes:
        context: That of the scores' GPU.
        host_arrays: The request's arrays that do not travel in the region.
        region_bytes: The size that the request and its results need.
    """

    def __init__(self, request: TensorMessage, outputs: Mapping[str, DeviceArray]) -> None:
        from lossd._utils import cuda_driver

        self._driver, self._header, self._outputs = cuda_driver, request.header, outputs
        scores: Any = request.arrays["scores"]
        self._scores: DeviceArray = scores
        self._arrays: dict[str, DeviceArray] = {}
        self.host_arrays: dict[str, Any] = {}
        for name, array in request.arrays.items():
            if isinstance(array, DeviceArray) and array.device_index == scores.device_index and array.size:
                self._arrays[name] = array
            else:
                self.host_arrays[name] = copy_to_host(name, array)
        self.context = cuda_driver.get_primary_context(scores.device_index)
        self.region_bytes = self._compute_region_bytes(request)

    def write_request(self, region: "DeviceRegion") -> Any:
        """Copies the arrays into `region`, waits for the copies, and returns a header that refers to them."""
        header, offset, streams, dense_values = copy(self._header), 0, set(), []
        for name, array in self._arrays.items():
            value, axis_order = array.library.make_dense(array.value)
            dense_values.append(value)  # A temporary must outlive its copy.
            source, stream = array.library.get_address(value), array.stream or 0
            with self.context:
                self._driver.copy_on_device(region.address + offset, source, array.nbytes, stream)
            set_device_tensor(getattr(header, name), array.dtype, array.shape, axis_order, offset)
            streams.add(stream)
            offset += round_up(array.nbytes, DEVICE_ALIGNMENT)
        with self.context:
            for stream in streams:
                self._driver.synchronize_stream(stream)
        return header

    def read_response(self, response: TensorMessage, region: "DeviceRegion") -> None:
        """Copies the results in `region` to `response.arrays`, as arrays of the scores' library."""
        library, stream = self._scores.library, self._scores.stream or 0
        for name in filter(response.header.HasField, get_tensor_fields(response.header.DESCRIPTOR)):
            spec = parse_tensor_spec(name, getattr(response.header, name))
            if (offset := spec.device_region_offset) is None:
                continue
            spec.check_range("device_region_offset", offset, region.size)
            if self._outputs:
                if name not in self._outputs:
                    continue
                value = self._outputs[name].value
                if self._outputs[name].nbytes != spec.nbytes:
                    raise Error(f"the server returned {name} of shape {spec.shape} and dtype {spec.dtype}")
            else:
                value = library.create_empty(spec.shape, spec.dtype, spec.axis_order, self._scores.value)
            destination = library.get_address(value)
            with self.context:
                self._driver.copy_on_device(destination, region.address + offset, spec.nbytes, stream)
            response.arrays[name] = value
        # The next call on this region may use another stream.
        with self.context:
            self._driver.synchronize_stream(stream)

    def _compute_region_bytes(self, request: TensorMessage) -> int:
        """Results may overwrite every input but the scores. One that does not fit goes via the host."""
        header, arrays = request
        request_bytes = sum(round_up(array.nbytes, DEVICE_ALIGNMENT) for array in self._arrays.values())
        gradient_bytes = compute_gradient_bytes(request)
        result_sizes = [gradient_bytes + (request_bytes if gradient_bytes else self._scores.nbytes)]
        float_bytes = 4 if self._scores.dtype.itemsize <= 4 and self._scores.dtype.kind in "fV" else 8
        position_count = arrays["labels"].size if "labels" in arrays else 0
        if header.reduction == "none":
            result_sizes.append(position_count * float_bytes)
        if header.entropy:
            result_sizes.append(position_count * float_bytes)
        if header.predictions:
            result_sizes.append(position_count * 8)
        if header.HasField("predict"):
            result_sizes.append(
                self._scores.nbytes
            )  # An estimate: only the server knows a cached head's shape.
        if header.head_gradient:
            parameters = [arrays[name] for name in ("head_weight", "head_bias") if name in arrays]
            result_sizes += [prod(parameter.shape) * float_bytes for parameter in parameters]
        return max(request_bytes, sum(round_up(size, DEVICE_ALIGNMENT) for size in result_sizes))
