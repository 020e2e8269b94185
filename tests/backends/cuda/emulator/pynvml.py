"""NVML without a device."""


class NVMLError(Exception):
    pass


def nvmlInit():
    raise NVMLError


def nvmlDeviceGetUtilizationRates(handle):
    raise NVMLError
