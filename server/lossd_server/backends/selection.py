"""Opens the backend for a device name."""

import logging
import re

from lossd import Error, InvalidInput
from lossd_server.backends.base import Backend

log = logging.getLogger(__name__)


class DeviceError(Error):
    """The requested device cannot be used."""


def open_backend(device: str) -> Backend:
    """The backend for `auto`, `cpu`, `cuda` or `cuda:N`. `auto` falls back to the CPU and logs why."""
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", device):
        raise InvalidInput(f"device is {device!r}. Allowed: auto, cpu, cuda or cuda:N", "device")
    reason = "it was requested"
    if device != "cpu":
        try:
            from lossd_server.backends.cuda.backend import CudaBackend

            backend = CudaBackend(int(device.partition(":")[2] or 0))
        except Exception as error:  # CuPy, its driver and its compiler share no narrower base class.
            reason = f"no GPU is usable: {type(error).__name__}: {error}"
            if device != "auto":
                raise DeviceError(
                    f"cannot use {device}: {reason}. A GPU needs NVIDIA's driver and lossd's extra "
                    "cuda12 or cuda13, as in: pip install '.[cuda13]'"
                ) from error
        else:
            log.info("computing on %s, because it passed its self-test", backend.device)
            return backend
    log.info("computing on cpu, because %s", reason)
    from lossd_server.backends.cpu.backend import CpuBackend

    return CpuBackend()
