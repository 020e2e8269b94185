"""The operations of a server."""

from enum import StrEnum


class Method(StrEnum):
    """An operation, independent of the RPC that carries it. The values are metric labels."""

    EVALUATE = "Evaluate"
    FIT = "Fit"
    CHECK_GRADIENT = "CheckGradient"
    INFO = "GetInfo"
