"""The shared-memory protocol: memfd regions, the layout of arrays in them, and socket framing."""

import asyncio
import ctypes
import os
import socket
import struct
import sys
from collections.abc import Mapping
from functools import cache
from math import inf
from typing import Any

import numpy as np

from lossd._protocol.message import TensorMessage
from lossd._protocol.tensors import WIRE_DTYPES
from lossd._utils.arrays import BFLOAT16, get_axis_order, view_with_axis_order
from lossd._utils.buffer_pool import round_up

if sys.platform != "win32":
    from fcntl import fcntl

LENGTH_PREFIX = struct.Struct("<I")
"""Precedes each message on the socket."""
SECRET_BYTES = 32
"""The length of a ticket and of a proof."""
ACCEPTED = b"\x01"
DEVICE_REGION_SIZE = struct.Struct("<Q")
"""Follows the byte that carries the descriptors, if the second descriptor is a region of GPU memory."""
DEVICE_ALIGNMENT = 256
MAX_SPIN_SECONDS = 250e-6
"""Each end polls the socket for this long before it sleeps, if its previous wait was shorter.

Waking a process and refilling its caches takes as long as a small call.
"""

# From <linux/fcntl.h> and <linux/memfd.h>. Interpreters that were built against an old glibc lack these
# constants and `os.memfd_create`, even where the running kernel and libc support them.
F_SEAL_SHRINK, F_SEAL_GROW, F_SEAL_FUTURE_WRITE = 0x2, 0x4, 0x10
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 0x1, 0x2


@cache
def load_libc() -> Any:
    return ctypes.CDLL(None, use_errno=True)


def build_libc_error(function_name: str) -> OSError:
    """Builds the exception for the `errno` of a failed `load_libc()` function."""
    errno = ctypes.get_errno()
    return OSError(errno, f"{function_name}: {os.strerror(errno)}")


def create_memfd() -> int:
    """Returns the descriptor of an empty anonymous file that allows sealing."""
    descriptor: int = load_libc().memfd_create(b"lossd", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise build_libc_error("memfd_create")
    return descriptor


def add_seals(descriptor: int, seals: int) -> None:
    fcntl(descriptor, _F_ADD_SEALS, seals)


def get_seals(descriptor: int) -> int:
    return fcntl(descriptor, _F_GET_SEALS)


def find_unsupported_reason() -> str | None:
    """Returns why this process cannot use shared memory, or None if it can."""
    if sys.platform != "linux":
        return f"it requires Linux, and the platform is {sys.platform}"
    try:
        with os.fdopen(create_memfd(), "rb") as file:
            add_seals(file.fileno(), F_SEAL_SHRINK | F_SEAL_FUTURE_WRITE)
    except (AttributeError, OSError) as error:
        return f"a sealed memfd, which requires Linux 5.1 and glibc 2.27, cannot be created: {error}"
    return None


def pop_message(received: bytearray) -> bytes | None:
    """Removes and returns the first message of the bytes from a socket, or None if it is incomplete."""
    if len(received) >= LENGTH_PREFIX.size:
        end = LENGTH_PREFIX.size + LENGTH_PREFIX.unpack_from(received)[0]
        if len(received) >= end:
            message = bytes(received[LENGTH_PREFIX.size : end])
            del received[:end]
            return message
    return None


async def wait_until_readable(connection: socket.socket) -> None:
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(connection)


def assign_offsets(
    arrays: Mapping[str, np.ndarray], start: int = 0, capacity: float = inf
) -> tuple[dict[str, int], int]:
    """Returns aligned offsets for the arrays that fit between `start` and `capacity`, and their end."""
    offsets, end = {}, start
    for name, array in arrays.items():
        offset = end and round_up(end)
        if offset + array.nbytes <= capacity:
            offsets[name] = offset
            end = offset + array.nbytes
    return offsets, end


def compute_gradient_bytes(request: TensorMessage) -> int:
    """Returns the size of a gradient that cannot overwrite the scores because its dtype differs, else 0."""
    scores = request.arrays.get("scores")
    if scores is None or not (request.header.gradient or "dzdy" in request.arrays):
        return 0
    if scores.dtype == np.float16:
        return 4 * scores.size
    return 0 if scores.dtype.kind == "f" or scores.dtype == BFLOAT16 else 8 * scores.size


def set_device_tensor(
    tensor: Any, dtype: np.dtype, shape: tuple[int, ...], axis_order: tuple[int, ...], offset: int
) -> None:
    """Makes the `Tensor` message describe an array at `offset` in the region of GPU memory."""
    tensor.dtype, tensor.device_region_offset = WIRE_DTYPES[dtype], offset
    tensor.shape[:] = shape
    tensor.axis_order[:] = () if axis_order == tuple(sorted(axis_order)) else axis_order


def write_array(region: np.ndarray, offset: int, array: np.ndarray) -> None:
    """Copies `array` into `region`, in the axis order that `MessageEncoder` writes in the header."""
    destination = np.ndarray(array.shape, array.dtype, region, offset)
    if not array.flags.c_contiguous:
        destination = view_with_axis_order(destination, array.shape, get_axis_order(array))
    destination[...] = array
