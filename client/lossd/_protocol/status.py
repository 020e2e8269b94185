"""Converts between exceptions and `Failure` messages, which hold a gRPC status code."""

from lossd._errors import (
    DeadlineExceeded,
    Error,
    InvalidInput,
    MissingHead,
    Overloaded,
    Unauthenticated,
    Unavailable,
)
from lossd.v1.service_pb2 import ElementIndex, Failure

FAILURE_METADATA_KEY = "lossd-failure-bin"
"""The trailing metadata entry that holds a `Failure` with `argument` and `index`."""
MAX_DETAILS_BYTES = 2000
"""After percent-encoding, the details must fit gRPC's metadata limit of 8 KiB."""

_CODE_BY_ERROR_TYPE: dict[type, str] = {
    InvalidInput: "INVALID_ARGUMENT",
    Unavailable: "UNAVAILABLE",
    Overloaded: "RESOURCE_EXHAUSTED",
    DeadlineExceeded: "DEADLINE_EXCEEDED",
    Unauthenticated: "UNAUTHENTICATED",
    MissingHead: "NOT_FOUND",
}
_ERROR_TYPE_BY_CODE = {code: error_type for error_type, code in _CODE_BY_ERROR_TYPE.items()}
# A server cancels its unfinished calls when it shuts down.
_ERROR_TYPE_BY_CODE["CANCELLED"] = Unavailable


def encode_error(error: Error) -> Failure:
    """Converts an exception to the message that the server sends."""
    codes = (_CODE_BY_ERROR_TYPE[base] for base in type(error).__mro__ if base in _CODE_BY_ERROR_TYPE)
    details = str(error).encode(errors="replace")[:MAX_DETAILS_BYTES].decode(errors="ignore")
    failure = Failure(code=next(codes, "INTERNAL"), details=details)
    if isinstance(error, InvalidInput):
        failure.argument = error.argument or ""
        if error.index is not None:
            failure.index.CopyFrom(ElementIndex(coordinates=error.index))
    return failure


def decode_error(failure: Failure) -> Error:
    """Converts a message from the server to the exception that the client raises."""
    error_type = _ERROR_TYPE_BY_CODE.get(failure.code)
    if error_type is None:
        return Error(f"the server returned status {failure.code}: {failure.details}")
    error = error_type(failure.details or failure.code)
    if isinstance(error, InvalidInput):
        error.argument = failure.argument or None
        error.index = tuple(failure.index.coordinates) if failure.HasField("index") else None
    return error
