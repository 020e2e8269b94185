"""The RPC name and the message types of each method."""

from typing import Any, NamedTuple

from lossd._protocol.method import Method
from lossd.v1 import evaluate_pb2, linear_pb2, service_pb2

SERVICE = service_pb2.DESCRIPTOR.services_by_name["LossService"].full_name
KEEPALIVE_MS = 20_000
"""The client's ping interval, which the server must permit."""
TRANSFER_OPTIONS = {"grpc.http2.max_frame_size": 2 << 20}
"""Of both ends. A chunk then takes one HTTP/2 frame instead of 64."""


class Rpc(NamedTuple):
    name: str
    request: Any
    response: Any
    progress: Any = None


RPCS = {
    Method.EVALUATE: Rpc("EvaluateSession", evaluate_pb2.EvaluateRequest, evaluate_pb2.EvaluateResponse),
    Method.FIT: Rpc("FitStream", linear_pb2.FitRequest, linear_pb2.FitResponse, linear_pb2.FitProgress),
    Method.CHECK_GRADIENT: Rpc(
        "CheckGradientStream", evaluate_pb2.EvaluateRequest, linear_pb2.CheckGradientResponse
    ),
    Method.INFO: Rpc("GetInfo", service_pb2.GetInfoRequest, service_pb2.GetInfoResponse),
}
GET_TICKET = Rpc("GetTicket", service_pb2.GetTicketRequest, service_pb2.GetTicketResponse)
