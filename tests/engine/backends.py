"""Backends on NumPy that make the engine take the paths that it takes on a GPU."""

import numpy as np

from lossd_server.backends import reference
from lossd_server.backends.base import HALF_FLOATS
from lossd_server.backends.reference import ReferenceBackend


class AsynchronousBackend(ReferenceBackend):
    """Returns unread totals, and counts the reads, each of which would wait for a GPU."""

    is_asynchronous = True
    read_count = 0

    def encode_labels(self, *arguments):
        self.read_count += 1
        return super().encode_labels(*arguments)

    def enqueue_encode(self, labels, encoding, weights):
        return reference.encode_labels(labels, encoding, weights)

    def enqueue_passes(self, scores, passes, context):
        return [reference.run_pass(scores, loss_pass).reshape(1) for loss_pass in passes]

    def read_arrays(self, arrays):
        self.read_count += 1
        return list(arrays)


class TensorCoreBackend(AsynchronousBackend):
    """Multiplies 16-bit operands into float32, with padded rows, and records each product."""

    tensor_core_dtypes = HALF_FLOATS
    row_alignment = 64

    def __init__(self):
        super().__init__()
        self.products = []

    def empty(self, shape, dtype):
        return np.full(shape, np.nan if dtype.kind in "fV" else 0, dtype)

    def matmul(self, left, right, out, **options):
        assert left.dtype == right.dtype
        self.products.append((left, right, out))
        return super().matmul(left, right, out, **options)
