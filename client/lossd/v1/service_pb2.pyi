from lossd.v1 import evaluate_pb2 as _evaluate_pb2
from lossd.v1 import linear_pb2 as _linear_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class EvaluateSessionRequest(_message.Message):
    __slots__ = ("header", "chunk")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    header: _evaluate_pb2.EvaluateRequest
    chunk: bytes
    def __init__(self, header: _Optional[_Union[_evaluate_pb2.EvaluateRequest, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class EvaluateSessionResponse(_message.Message):
    __slots__ = ("header", "chunk", "admitted", "failure")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    ADMITTED_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    header: _evaluate_pb2.EvaluateResponse
    chunk: bytes
    admitted: Admitted
    failure: Failure
    def __init__(self, header: _Optional[_Union[_evaluate_pb2.EvaluateResponse, _Mapping]] = ..., chunk: _Optional[bytes] = ..., admitted: _Optional[_Union[Admitted, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class Admitted(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Failure(_message.Message):
    __slots__ = ("code", "details", "argument", "index")
    CODE_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    ARGUMENT_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    code: str
    details: str
    argument: str
    index: ElementIndex
    def __init__(self, code: _Optional[str] = ..., details: _Optional[str] = ..., argument: _Optional[str] = ..., index: _Optional[_Union[ElementIndex, _Mapping]] = ...) -> None: ...

class ElementIndex(_message.Message):
    __slots__ = ("coordinates",)
    COORDINATES_FIELD_NUMBER: _ClassVar[int]
    coordinates: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, coordinates: _Optional[_Iterable[int]] = ...) -> None: ...

class GetTicketRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetTicketResponse(_message.Message):
    __slots__ = ("socket", "ticket", "proof", "largest_region", "device_uuid", "max_device_region_bytes")
    SOCKET_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    LARGEST_REGION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_UUID_FIELD_NUMBER: _ClassVar[int]
    MAX_DEVICE_REGION_BYTES_FIELD_NUMBER: _ClassVar[int]
    socket: bytes
    ticket: bytes
    proof: bytes
    largest_region: int
    device_uuid: bytes
    max_device_region_bytes: int
    def __init__(self, socket: _Optional[bytes] = ..., ticket: _Optional[bytes] = ..., proof: _Optional[bytes] = ..., largest_region: _Optional[int] = ..., device_uuid: _Optional[bytes] = ..., max_device_region_bytes: _Optional[int] = ...) -> None: ...

class GetInfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetInfoResponse(_message.Message):
    __slots__ = ("version", "devices", "losses", "limits", "notes")
    class LimitsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    LOSSES_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    version: str
    devices: _containers.RepeatedScalarFieldContainer[str]
    losses: _containers.RepeatedScalarFieldContainer[str]
    limits: _containers.ScalarMap[str, int]
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, version: _Optional[str] = ..., devices: _Optional[_Iterable[str]] = ..., losses: _Optional[_Iterable[str]] = ..., limits: _Optional[_Mapping[str, int]] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...
