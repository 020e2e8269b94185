"""The cache of heads."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lossd
from lossd import _requests
from lossd._errors import MissingHead
from lossd_server.backends.context import CallContext
from lossd_server.engine.linear.cache import DEFAULT_MAX_IDLE_BYTES
from tests.engine.problems import make_head_problem

FEATURES, LABELS, WEIGHT, BIAS = make_head_problem(class_count=200, feature_count=100)
HEADS = [lossd.Linear(WEIGHT * (1 + index), BIAS) for index in range(3)]


@pytest.fixture
def two_head_limit(engine):
    engine.heads.set_limit(int(2.5 * WEIGHT.nbytes))
    yield
    engine.heads.set_limit(DEFAULT_MAX_IDLE_BYTES)


def execute_call(engine, call):
    request = engine.parse_request(call.method, call.request.header.SerializeToString())
    return request.execute(call.request.arrays, CallContext())


def list_cached_heads(engine):
    """The indices of the cached heads. Each lookup counts as a use."""

    def is_cached(head):
        try:
            return bool(engine.heads.get_head(head.digest))
        except MissingHead:
            return False

    return [index for index, head in enumerate(HEADS) if is_cached(head)]


def test_least_recently_used_head_is_evicted_first(local_client, engine):
    for index in (0, 1, 2, 0):
        local_client.evaluate(FEATURES, LABELS, head=HEADS[index])
    engine.heads.set_limit(int(2.5 * WEIGHT.nbytes))
    engine.heads.set_limit(DEFAULT_MAX_IDLE_BYTES)
    assert list_cached_heads(engine) == [0, 2]


def test_head_in_use_is_not_evicted(local_client, engine):
    local_client.evaluate(FEATURES, LABELS, head=HEADS[0])
    with engine.heads.pin_head(HEADS[0].digest):
        engine.heads.clear()
        assert list_cached_heads(engine) == [0]
    engine.heads.clear()
    assert (list_cached_heads(engine), engine.heads.total_bytes) == ([], 0)


def test_inline_head_is_not_cached(local_client, engine):
    local_client.evaluate(FEATURES, LABELS, head=(WEIGHT, BIAS))
    assert engine.heads.total_bytes == 0


def test_results_are_correct_under_concurrent_eviction(local_client, two_head_limit):
    def compute_loss(index):
        return local_client.evaluate(FEATURES, LABELS, head=HEADS[index % 3]).loss

    expected = [local_client.evaluate(FEATURES, LABELS, head=(each.weight, each.bias)).loss for each in HEADS]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(compute_loss, range(60))) == 20 * expected


def test_server_hashes_and_copies_the_head(local_client, engine):
    weight = WEIGHT.copy()
    call = _requests.build_evaluate_call(FEATURES, LABELS, {"head": (weight, BIAS)})
    call.request.header.keep_head = True
    first = execute_call(engine, call).header
    assert first.head_digest == HEADS[0].digest
    weight[:] = 0
    assert local_client.evaluate(FEATURES, LABELS, head=HEADS[0]).loss == first.loss

    call.request.header.head_digest = HEADS[1].digest
    with pytest.raises(lossd.InvalidInput, match="head_digest and head_weight are both given"):
        execute_call(engine, call)


def test_teacher_shares_the_cache_with_heads(local_client, engine):
    teacher = lossd.Teacher(FEATURES, HEADS[1])
    expected = local_client.evaluate(FEATURES, teacher, head=HEADS[0], loss="kl").loss
    assert list_cached_heads(engine) == [0, 1]
    call = _requests.build_evaluate_call(FEATURES, teacher, {"head": HEADS[0], "loss": "kl"})
    assert call.request.arrays.keys() == {"scores", "labels"}
    assert execute_call(engine, call).header.loss == expected
    call.request = call.on_missing_head()
    assert execute_call(engine, call).header.teacher_digest == HEADS[1].digest


def test_a_snapshot_is_hashed_once(local_client, monkeypatch):
    head = lossd.Linear(WEIGHT)
    first = local_client.evaluate(FEATURES, LABELS, head=head).loss
    monkeypatch.delattr(hashlib, "sha256")
    assert local_client.evaluate(FEATURES, LABELS, head=head).loss == first


def test_head_is_uploaded_again_only_after_eviction_or_restart(start_server):
    rng = np.random.default_rng(0)
    heads = [lossd.Linear(rng.standard_normal((2000, 1000), np.float32)) for _ in range(12)]
    features, size = rng.standard_normal((2, 1000), np.float32), heads[0].weight.nbytes

    def count_uploads(server, head):
        before = server.get_metric("lossd_received_bytes_total")
        loss = client.evaluate(features, [0, 1], head=head).loss
        assert loss == pytest.approx(client.evaluate(features @ head.weight.T, [0, 1]).loss, rel=1e-4)
        return int(server.get_metric("lossd_received_bytes_total") - before) // size

    with start_server("--memory-limit", "64MiB") as server:
        client = lossd.Client(server.address, shared_memory=False)
        assert [count_uploads(server, head) for head in heads] == [1] * len(heads)
        assert [count_uploads(server, heads[index]) for index in (-1, 0, 0)] == [0, 1, 0]
    with start_server("--listen", server.address) as restarted, client:
        assert [count_uploads(restarted, heads[0]) for _ in range(2)] == [1, 0]
