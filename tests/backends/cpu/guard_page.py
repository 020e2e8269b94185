"""Turns an out-of-bounds access into a segmentation fault."""

import ctypes
import mmap

import numpy as np

from lossd_server.backends.partitioning import round_up

PROT_NONE = 0


def copy_before_guard_page(array):
    """Returns a copy of `array` whose last byte is followed by an inaccessible page."""
    size = round_up(array.nbytes, mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard_address = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard_address, mmap.PAGESIZE, PROT_NONE) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
