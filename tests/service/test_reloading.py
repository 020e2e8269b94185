"""Rotation of tokens and certificates in a running server."""

import signal
from datetime import UTC, datetime

import pytest
import trustme

import lossd
from tests.servers import run_server, wait_until
from tests.service.callers import (
    ENDLESS_FIT_OPTIONS,
    assert_evaluate_succeeds,
    make_batch,
    make_sized_batch,
    reserve_server_memory,
    split_into_chunks,
    write_tls_options,
)

EXPIRY_METRIC = "lossd_certificate_expiry_timestamp_seconds"


def wait_for_log(server, text, count=1):
    wait_until(lambda: sum(text in entry["message"] for entry in server.read_log()) >= count)


def test_sighup_drops_no_call(local):
    with run_server() as server, reserve_server_memory(server, 4) as upload:
        server.process.send_signal(signal.SIGHUP)
        assert_evaluate_succeeds(lossd.Client(server.address))
        header, _ = upload.send(*split_into_chunks(*make_sized_batch(4))).read_response()
        assert header.loss == local.evaluate(*make_sized_batch(4)).loss


def test_token_file_is_reloaded_and_invalid_file_is_ignored(tmp_path, connect):
    (path := tmp_path / "tokens").write_text("kept old-name\nrevoked")
    with run_server("--token-file", path) as server:
        kept, revoked, added = (
            connect(server.address, token=token) for token in ("kept", "revoked", "added")
        )
        assert_evaluate_succeeds(kept)
        assert_evaluate_succeeds(revoked)
        with pytest.raises(lossd.Unauthenticated, match="revoked"):
            revoked.fit(
                *make_batch(4000, 8),
                progress=lambda _: "added" in path.read_text() or path.write_text("kept new-name\nadded"),
                **ENDLESS_FIT_OPTIONS,
            )
        with pytest.raises(lossd.Unauthenticated):
            revoked.evaluate(*make_batch())
        assert_evaluate_succeeds(kept)
        assert_evaluate_succeeds(added)
        wait_until(lambda: server.get_metric("lossd_calls_total", token="new-name") == 1)

        server.process.send_signal(signal.SIGHUP)
        wait_for_log(server, "reloaded the tokens", 2)
        path.write_text("# no token")
        wait_for_log(server, "reload failed")
        assert server.get_metric("lossd_reload_failed") == 1
        assert_evaluate_succeeds(connect(server.address, token="added"))


def test_certificates_are_reloaded_and_open_connections_continue(tmp_path):
    def write_files(authority, expiry):
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        options = write_tls_options(tmp_path, authority.issue_cert("127.0.0.1", not_after=expiry))
        return *options, "--tls-client-ca", tmp_path / "ca.pem"

    def connect(server_authority, client_authority):
        pem = client_authority.issue_cert("worker").private_key_and_cert_chain_pem.bytes()
        tls = lossd.TLS(server_authority.cert_pem.bytes(), pem, pem)
        return lossd.Client(server.address, tls=tls, shared_memory=False)

    old, new = trustme.CA(), trustme.CA()
    old_expiry, new_expiry = datetime(2101, 1, 1, tzinfo=UTC), datetime(2102, 1, 1, tzinfo=UTC)
    with run_server(*write_files(old, old_expiry)) as server:
        assert_evaluate_succeeds(connected := connect(old, old))
        assert server.get_metric(EXPIRY_METRIC, certificate="server") == old_expiry.timestamp()
        assert server.get_metric(EXPIRY_METRIC, certificate="client_ca") > old_expiry.timestamp()
        write_files(new, new_expiry)
        wait_for_log(server, "reloaded the certificates")
        assert server.get_metric(EXPIRY_METRIC, certificate="server") == new_expiry.timestamp()
        assert_evaluate_succeeds(connected)
        assert_evaluate_succeeds(connect(new, new))
        with pytest.raises(lossd.Unavailable):
            connect(new, old).info(timeout=0.5)

        write_files(old, datetime(2002, 1, 1, tzinfo=UTC))
        wait_until(lambda: any("expired on 2002" in entry.get("details", "") for entry in server.read_log()))
        assert_evaluate_succeeds(connect(new, new))
