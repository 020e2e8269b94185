"""Passes the GPU arrays of an in-process call to the engine, and its results back, without a copy."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lossd._metrics.statistics import STATISTICS_FIELDS
from lossd._protocol.message import TensorMessage, copy_message_to_host
from lossd._utils.device_arrays import ArrayLibrary, DeviceArray, report_disabled_path
from lossd_server.backends.base import Backend, get_address
from lossd_server.backends.context import CallContext


class DeviceArguments:
    """The DLPack interface of one backend."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._is_library_usable: dict[type[ArrayLibrary], bool] = {}

    def prepare_call(
        self,
        request: TensorMessage,
        context: CallContext,
        results_stay_on_device: bool,
        outputs: Mapping[str, DeviceArray],
    ) -> TensorMessage:
        """Returns the request to execute, and sets up `context` for it.

        Args:
            request: Holds at least one `DeviceArray`.
            context: Receives the caller's stream, and the destination of the results.
            results_stay_on_device: Leaves the results on the device, in the library of the scores.
            outputs: Arrays that receive the results of their names.
        """
        arrays = [array for array in request.arrays.values() if isinstance(array, DeviceArray)]
        if self._backend.uses_host_memory or not all(map(self._is_dlpack_usable, arrays)):
            return copy_message_to_host(request)
        context.caller_array = caller_array = arrays[0]
        if outputs:
            self._set_output_destinations(context, outputs)
        elif results_stay_on_device and request.arrays.get("scores") is caller_array:

            def export_results(response: TensorMessage) -> None:
                for name in response.arrays.keys() - STATISTICS_FIELDS:
                    response.arrays[name] = self._backend.export_array(response.arrays[name], caller_array)

            context.export_results = export_results
        return request

    def scale_gradient(self, gradient: DeviceArray, scales: DeviceArray) -> bool:
        """Runs `Backend.scale_gradient` on the caller's stream. Returns False if it cannot."""
        backend = self._backend
        if backend.device != f"cuda:{gradient.device_index}" or not self._is_dlpack_usable(gradient):
            return False
        with backend.open_session(gradient):
            backend.scale_gradient(
                backend.import_array("dzdx", gradient), backend.import_array("dzdy", scales)
            )
        return True

    def _set_output_destinations(self, context: CallContext, outputs: Mapping[str, DeviceArray]) -> None:
        backend = self._backend
        with backend.open_session(context.caller_array):
            destinations = {name: backend.import_array(name, output) for name, output in outputs.items()}
            if "dzdx" in destinations:
                context.dzdx_buffer = destinations["dzdx"].reshape(-1).view(np.uint8)

        def copy_results(response: TensorMessage) -> None:
            for name, destination in destinations.items():
                array = backend.to_device(response.arrays[name])
                if get_address(array) != get_address(destination):
                    backend.copy(array, destination)
                response.arrays[name] = outputs[name].value

        context.export_results = copy_results

    def _is_dlpack_usable(self, array: DeviceArray) -> bool:
        """Whether DLPack works with the library of `array`. Its first use compares that with a host copy."""
        library_type = type(array.library)
        if library_type not in self._is_library_usable:
            if self._backend.device != f"cuda:{array.device_index}":
                return True  # `import_array` rejects it by name.
            try:
                self._compare_with_host_copy(array)
            except Exception as error:  # Two libraries and a wrong result share no narrower base class.
                report_disabled_path(f"DLPack for arrays of type {type(array.value).__name__}", error)
                self._is_library_usable[library_type] = False
            else:
                self._is_library_usable[library_type] = True
        return self._is_library_usable[library_type]

    def _compare_with_host_copy(self, array: DeviceArray) -> None:
        backend, library = self._backend, array.library
        if type(library).from_host is ArrayLibrary.from_host:
            # It cannot create arrays, so only the import is checked.
            with backend.open_session(array):
                assert get_address(backend.import_array("scores", array)) == library.get_address(array.value)
            return
        expected = np.arange(6, dtype=np.float32).reshape(2, 3)
        probe: Any = library.wrap_array(library.from_host(expected, array.value))
        with backend.open_session(probe):
            doubled = backend.export_array(2 * backend.import_array("scores", probe), probe)
        actual: Any = library.wrap_array(doubled)
        np.testing.assert_array_equal(library.to_host("dzdx", actual), 2 * expected)
