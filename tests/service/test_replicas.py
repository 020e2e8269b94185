"""Replicas that freeze, and names that stop resolving."""

import socket

import psutil
import pytest

import lossd
from tests.servers import run_server, suspend_server, wait_until
from tests.service.callers import (
    assert_correct_result,
    assert_evaluate_succeeds,
    make_batch,
    make_sized_batch,
    reserve_server_memory,
)


@pytest.fixture(scope="module")
def replicas():
    """Two servers with the same port, at 127.0.0.1 and 127.0.0.2."""
    with run_server() as first, run_server("--listen", first.address.replace(".1:", ".2:")) as second:
        yield first, second


@pytest.fixture
def dns_records(monkeypatch):
    """The addresses of `replicas.test`. No name reaches the system's resolver."""
    records, resolve = [], socket.getaddrinfo

    def get_address_info(host, *arguments, **options):
        hosts = records if host == "replicas.test" else [host]
        if not hosts:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        options["flags"] = socket.AI_NUMERICHOST
        return [record for ip in hosts for record in resolve(ip, *arguments[:3], **options)]

    monkeypatch.setattr(socket, "getaddrinfo", get_address_info)
    return records


def wait_for_call_on(server, client):
    call_count = server.get_metric("lossd_calls_total")
    wait_until(
        lambda: client.evaluate(*make_batch()) and server.get_metric("lossd_calls_total") > call_count, 20
    )


@pytest.mark.parametrize("mebibytes", [0.01, 48])
def test_calls_avoid_frozen_replica_until_it_resumes(replicas, mebibytes):
    batch = make_sized_batch(mebibytes)
    # Keepalive pings would need 40 s.
    with lossd.Client([server.address for server in replicas], timeout=15) as client:
        for server in replicas:
            wait_for_call_on(server, client)
        with suspend_server(replicas[0]):
            futures = [client.submit(*batch) for _ in range(2)]
            results = [client.evaluate(*batch) for _ in range(2)] + [future.result() for future in futures]
            assert_evaluate_succeeds(lossd.Client(client.address, timeout=15))
        assert len({result.loss for result in results}) == 1
        wait_for_call_on(replicas[0], client)


def test_call_that_waits_on_healthy_replica_is_not_moved(replicas, limited_server):
    with lossd.Client([limited_server.address, replicas[0].address]) as client:
        wait_for_call_on(limited_server, client)
        error_count = limited_server.get_metric("lossd_errors_total")
        with reserve_server_memory(limited_server, 40):
            futures = [client.submit(*make_sized_batch(30)) for _ in range(2)]
            wait_until(lambda: limited_server.get_metric("lossd_calls_waiting") == 1)
            with pytest.raises(TimeoutError):
                [future.result(3) for future in futures]
            assert limited_server.get_metric("lossd_errors_total") == error_count
        assert_correct_result(futures[0].result(), *make_sized_batch(30))


def test_head_is_cached_on_every_replica(replicas):
    head = lossd.Linear(make_batch(10, 10, seed=7)[0])
    with lossd.Client([server.address for server in replicas]) as client:
        for _ in range(20):
            client.evaluate(*make_batch(), head=head)
    assert all(server.get_metric("lossd_errors_total", code="NOT_FOUND") <= 1 for server in replicas)


def test_client_recovers_from_failed_resolution(replicas, dns_records):
    address = replicas[0].address.replace("127.0.0.1", "replicas.test")
    with lossd.Client(address, shared_memory=False) as client:
        with pytest.raises(lossd.Unavailable, match=r"replicas\.test cannot be resolved"):
            client.evaluate(*make_batch(), timeout=0.5)
        dns_records.append("127.0.0.1")
        wait_for_call_on(replicas[0], client)


def test_known_replicas_are_kept_while_name_does_not_resolve(replicas, dns_records, monkeypatch):
    monkeypatch.setattr("lossd._transport.replicas.MAX_RESOLVE_SECONDS", 1.0)
    dns_records.append("127.0.0.1")
    with lossd.Client(
        replicas[0].address.replace("127.0.0.1", "replicas.test"), shared_memory=False
    ) as client:
        assert_evaluate_succeeds(client)
        dns_records.clear()
        replica_set = client._transport._connection.replicas
        wait_until(lambda: client.evaluate(*make_batch()) and replica_set._resolve_error)
        assert_evaluate_succeeds(client)
        dns_records.append("127.0.0.2")
        wait_for_call_on(replicas[1], client)
        # The connection to the removed address is closed.
        wait_until(
            lambda: (
                not any(
                    item.raddr and "{}:{}".format(*item.raddr).removeprefix("::ffff:") == replicas[0].address
                    for item in psutil.Process().net_connections()
                )
            )
        )
