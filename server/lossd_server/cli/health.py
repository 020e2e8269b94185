"""`lossd health`."""

from dataclasses import replace

import typer

from lossd_server.cli.connection import Connection, add_connection_options

DEFAULT_TIMEOUT_SECONDS = 4.0


@add_connection_options
def run_health(connection: Connection) -> None:
    """Print SERVING and exit with 0 if the server accepts calls. No token is required."""
    from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

    from lossd import DeadlineExceeded, Unavailable
    from lossd._protocol.credentials import parse_endpoint
    from lossd._protocol.rpcs import Rpc
    from lossd._requests import check_timeout
    from lossd._transport.background import run_inline
    from lossd._transport.deadline import Deadline
    from lossd._transport.replicas import ReplicaSet
    from lossd._transport.tls_diagnosis import find_tls_mismatch, was_closed_by_server

    timeout = DEFAULT_TIMEOUT_SECONDS if connection.timeout is None else check_timeout(connection.timeout)
    endpoint = parse_endpoint(
        connection.server, None, connection.get_credentials()["tls"], allow_cleartext_token=True
    )
    check_rpc = Rpc("Check", HealthCheckRequest, HealthCheckResponse)
    replicas, deadline = ReplicaSet(replace(endpoint, token=None)), Deadline(timeout)
    try:
        channel = run_inline(replicas.select_channel(deadline))
        status = run_inline(channel.call_unary(check_rpc, deadline, service="grpc.health.v1.Health")).status
    except (Unavailable, DeadlineExceeded) as error:
        mismatch = was_closed_by_server(endpoint, error) and find_tls_mismatch(
            endpoint, endpoint.addresses[0]
        )
        raise Unavailable(f"the server at {endpoint} is unavailable: {mismatch or error}") from None
    finally:
        replicas.close()
    print(HealthCheckResponse.ServingStatus.Name(status))
    raise typer.Exit(status != HealthCheckResponse.SERVING)
