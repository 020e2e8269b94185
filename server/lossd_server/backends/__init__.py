"""Kernels and matrix products for each device."""

from lossd_server.backends.selection import DeviceError, open_backend

__all__ = ["DeviceError", "open_backend"]
