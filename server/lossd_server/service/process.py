"""Process-wide settings for a long-running server."""

import ctypes
import gc
import platform
import sys

import psutil

from lossd._protocol.codec import MAX_MESSAGE_BYTES

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def configure_process(stream_window_bytes: int) -> None:
    """Sets the GIL switch interval, the malloc thresholds and the file descriptor limit."""
    # The event loop acquires the GIL many times per call. A compiling thread would hold it 5 ms each time.
    sys.setswitchinterval(2e-4)
    if platform.libc_ver()[0] == "glibc":
        # Allocate messages from the heap to avoid page faults, and return larger blocks to the system.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, MAX_MESSAGE_BYTES // 2)
        mallopt(_M_TRIM_THRESHOLD, 2 * max(MAX_MESSAGE_BYTES, stream_window_bytes))
        mallopt(_M_ARENA_MAX, 2)
    if sys.platform == "linux":
        _, hard_limit = psutil.Process().rlimit(psutil.RLIMIT_NOFILE)
        psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (hard_limit, hard_limit))


def freeze_gc() -> None:
    """Excludes the objects created at startup from garbage collection, which would pause every call."""
    gc.freeze()
