"""The backends that the conformance suite can run on."""

from lossd_server.backends import open_backend
from lossd_server.backends.reference import ReferenceBackend


def create_backend(target):
    """Creates the backend for a test target: "array", "interpreter", "cupy" or a device name."""
    if target == "array":
        return ReferenceBackend()
    if target == "interpreter":
        from tests.backends.cuda.interpreter import InterpretedBackend

        return InterpretedBackend()
    if target == "cupy":
        from lossd_server.backends.cuda.self_test import CASES

        unfused_backend = open_backend("cuda")
        unfused_backend.disabled_kernels = set(CASES)
        return unfused_backend
    return open_backend(target)
