"""With this directory on PYTHONPATH, the CUDA backend runs unchanged on host memory.

`cupy` and `cuda.bindings.driver` are emulated, and kernels run in Triton's interpreter. That tests
lossd's own logic: ownership, DLPack, strides and descriptor passing. It shows nothing about a real device.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"


def interpret_kernels():
    from lossd_server.backends.cuda.backend import CudaBackend
    from tests.backends.cuda.interpreter import InterpretedBackend

    CudaBackend.launch = InterpretedBackend.launch


interpret_kernels()
