"""The options, results and errors of `fit`."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import lossd
from lossd._fit import build_fit_call
from lossd._progress import open_progress_reporter
from lossd.v1 import linear_pb2
from lossd_server.backends.cpu import matmul
from lossd_server.engine.training import history
from tests.conformance.cases import FLOATS, assert_close
from tests.engine.problems import TRAINABLE, UNTRAINABLE, make_head_problem, make_linear_dataset

X, Y = make_linear_dataset(300)
ENDLESS_FIT_OPTIONS = {"epochs": 10**6, "batch_size": 4}


def test_last_epoch_reports_the_final_head(client):
    fit = client.fit(X[:200], Y[:200], validation=(X[200:], Y[200:]), epochs=7, l1=1e-3, l2=1e-2)
    options = {"head": fit.head, "metrics": ["classerror"]}
    training = client.evaluate(X[:200], Y[:200], l1=1e-3, l2=1e-2, **options)
    held_out = client.evaluate(X[200:], Y[200:], **options)
    expected = [number for each in (training, held_out) for number in (each.loss, each.metrics["classerror"])]
    assert len(fit.history) == 7
    assert fit.history[-1] == pytest.approx(expected)
    assert fit.history[0].loss > fit.history[-1].loss


@pytest.mark.parametrize("momentum", [0, 0.5, None])
@pytest.mark.parametrize("loss", TRAINABLE)
def test_full_batch_fit_equals_gradient_descent(client, loss, momentum):
    features, labels, *head = make_head_problem(loss)
    options = {"loss": loss, "l2": 0.1}
    steps = {"learning_rate": 0.05, "momentum": momentum, "batch_size": 99, "epochs": 3}
    fit = client.fit(features, labels, init=lossd.Linear(*head), **steps, **options)
    velocities = [0, 0]
    for _ in range(3):
        result = client.evaluate(features, labels, head=tuple(head), head_gradient=True, **options)
        for index, gradient in enumerate((result.dzdw, result.dzdb)):
            velocities[index] = (0.9 if momentum is None else momentum) * velocities[index] + gradient
            head[index] = head[index] - 0.05 * velocities[index]
    assert_close(fit.head.weight, head[0])
    assert_close(fit.head.bias, head[1])
    assert fit.history[-1].validation_loss is None


def test_validation_applies_pos_weight(client):
    fit = client.fit(X, Y > 1, loss="logistic", pos_weight=5, validation=(X, Y > 1))
    expected = client.evaluate(X, Y > 1, head=fit.head, loss="logistic", pos_weight=5).loss
    assert fit.history[-1][::2] == pytest.approx((expected, expected))


def test_a_learning_rate_reaches_the_same_sparse_optimum(local_client):
    features, labels = make_linear_dataset(500, 30, 3, used=3)
    chosen = local_client.fit(features, labels, l1=0.05)
    constant = local_client.fit(features, labels, l1=0.05, learning_rate=0.01, epochs=60)
    assert constant.history[-1].loss == pytest.approx(chosen.history[-1].loss, rel=1e-2)
    assert (constant.head.weight == 0).sum() >= 0.9 * (chosen.head.weight == 0).sum() > 60


def test_fit_is_deterministic_under_concurrency(client):
    features, labels = make_linear_dataset(2000, 300, 40)

    def fit_head(seed):
        return client.fit(np.float32(features), labels, epochs=1, batch_size=1000, seed=seed).head

    expected = fit_head(5)
    with ThreadPoolExecutor(3) as threads:
        assert [each == expected for each in threads.map(fit_head, [5, 6, 5])] == [True, False, True]


def test_head_is_independent_of_thread_count(local_client, monkeypatch):
    features, labels = make_linear_dataset(600, 20, 100)
    expected = local_client.fit(features, labels, epochs=3, batch_size=200, l1=1e-4).head
    monkeypatch.setattr(matmul.thread_pool, "get_thread_count", lambda: 3)
    monkeypatch.setattr(matmul, "MIN_MULTIPLICATIONS_PER_THREAD", 1)
    actual = local_client.fit(features, labels, epochs=3, batch_size=200, l1=1e-4).head
    np.testing.assert_allclose(actual.weight, expected.weight, atol=1e-9)


@pytest.mark.parametrize("dtype", [*FLOATS, np.dtype("int8"), np.dtype("bool")], ids=str)
def test_features_set_the_compute_dtype_and_are_not_modified(client, dtype):
    features = np.asfortranarray((X > 0).astype(dtype))
    fit, exact = (client.fit(each, Y, epochs=20, l2=0.01) for each in (features, np.float64(X > 0)))
    assert fit.head.weight.dtype == (np.float32 if dtype in FLOATS[1:] else np.float64)
    assert fit.history[-1].loss == pytest.approx(exact.history[-1].loss, rel=1e-4)
    np.testing.assert_array_equal(features.astype(bool), X > 0)


def test_ignored_rows_are_never_read(client):
    features, labels = np.r_[np.full((2, 12), np.nan), X], np.r_[255, 0, Y]
    fit = client.fit(features, labels, ignore_index=255, instance_weights=np.r_[1, 0, np.ones(300)], epochs=3)
    assert_close(fit.head.weight, client.fit(X, Y, epochs=3).head.weight)


def test_a_constant_column_gets_no_weight(local_client):
    assert (
        not local_client.fit(np.float32(np.c_[X, 0 * Y + 0.1, 0 * Y]), Y, epochs=20).head.weight[:, 12:].any()
    )
    only_bias = local_client.fit(np.ones((300, 2)), Y).head.bias
    np.testing.assert_allclose(np.exp(only_bias) / np.exp(only_bias).sum(), np.bincount(Y) / 300, atol=1e-3)


def test_fit_starts_from_init(local_client):
    features = X * np.logspace(-2, 2, 12) + 50
    done = local_client.fit(features, Y, epochs=50)
    again = local_client.fit(features, Y, epochs=2, batch_size=300, init=done.head)
    assert again.history[0].loss == pytest.approx(done.history[-1].loss)


@pytest.mark.parametrize(
    ("features", "labels", "options", "classes"),
    [
        (X, Y, {"classes": 9}, 9),
        (X, Y[:, None].astype(np.float32), {}, 4),
        (X, Y, {"validation": (X[:1], [5])}, 6),
        (X, Y, {"init": (np.zeros((5, 12)), None)}, 5),
        (X, Y > 1, {"loss": "logistic"}, 1),
        (X[:1], [0], {}, 2),
        (np.tile(X, (4, 1)), np.arange(1200), {}, 1200),
    ],
)
def test_class_count_is_inferred(client, features, labels, options, classes):
    assert client.fit(features, labels, epochs=1, **options).head.weight.shape == (classes, 12)


def replace_element(array, index, value):
    array = np.float64(array).copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *[({"loss": name}, "cannot train a linear model") for name in UNTRAINABLE],
        ({"features": X.reshape(300, 3, 4)}, r"features has shape \(300, 3, 4\).*Flatten"),
        ({"features": X[:0], "labels": Y[:0]}, r"features has shape \(0, 12\)"),
        ({"features": replace_element(X, (7, 2), np.inf)}, r"features\[7, 2\] is inf"),
        ({"labels": None}, "labels is missing"),
        ({"labels": Y[1:]}, r"labels has shape \(299,\)"),
        ({"labels": replace_element(Y, 3, np.nan)}, r"labels\[3\] is nan"),
        ({"labels": replace_element(Y, 3, -1)}, r"labels\[3\] is -1"),
        ({"labels": replace_element(Y, 3, 10**7)}, "go up to 10000000"),
        ({"labels": 0 * Y - 100}, "no position that counts"),
        ({"classes": 2}, "from 0 to 1"),
        ({"classes": 5, "init": (np.zeros((4, 12)), None)}, "5 by classes, 4 by init"),
        ({"init": (np.zeros((4, 11)), None)}, r"init's weight has shape \(4, 11\)"),
        ({"init": (np.full((4, 12), np.nan), None)}, r"init_weight\[0, 0\] is nan"),
        ({"validation": X}, r"Allowed: \(features, labels\)"),
        ({"validation": (X[:, 1:], Y)}, r"validation_features has shape \(300, 11\)"),
        ({"validation": (replace_element(X, (1, 1), np.nan), Y)}, r"in validation, features\[1, 1\] is nan"),
        ({"epochs": 0}, "epochs is 0"),
        ({"epochs": 1.5}, "epochs is 1.5"),
        ({"batch_size": -1}, "batch_size is -1"),
        ({"learning_rate": 0}, "learning_rate is 0"),
        ({"momentum": 1}, "momentum is 1"),
        ({"seed": -1}, "seed is -1.*from 0 up"),
        ({"l2": -1}, "l2 is -1"),
        ({"l2": 1e308, "epochs": 1}, r"l2 is 1e\+308. Allowed with SGD"),
        ({"loss": "reversekl", "labels": np.eye(4)[0 * Y]}, r"labels\[0, 1\] is 0.0. Allowed: numbers above"),
        ({"loss": "reversekl"}, "reversekl"),
        ({"margin": 2}, "has no effect"),
        ({"progress": "yes"}, "progress is 'yes'"),
        ({"epoch": 3}, "Did you mean 'epochs'"),
    ],
)
def test_invalid_arguments_are_rejected(client, arguments, message):
    with pytest.raises(lossd.InvalidInput, match=message):
        client.fit(**{"features": X, "labels": Y, **arguments})


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "squaredsvm", "learning_rate": 10},
        {"l2": 1, "learning_rate": 5},
        {"learning_rate": 1e6, **ENDLESS_FIT_OPTIONS},
        {"learning_rate": 500, "epochs": 2},
        {"learning_rate": 1e308, "epochs": 1, "batch_size": 300},
    ],
)
def test_divergence_raises_and_names_learning_rate(client, options):
    with pytest.raises(lossd.InvalidInput, match=r"diverged.*learning_rate"):
        client.fit(X, Y, **options)


def test_progress_gets_each_epoch_once_and_in_order(client, monkeypatch):
    monkeypatch.setattr(history, "REPORT_INTERVAL_SECONDS", 0.002)
    reported = []
    assert client.fit(X, Y, validation=(X, Y), epochs=40, progress=reported.append).history == reported


def test_progress_survives_a_repeated_call_and_a_lost_report():
    reported = []
    with open_progress_reporter(reported.append) as reporter:
        for losses in ([1, 2], [1], [2, 3], [5]):
            finished = [linear_pb2.Epoch(loss=each) for each in losses]
            reporter.report_message(linear_pb2.FitProgress(epochs_done=losses[-1], finished=finished))
    assert [epoch.loss for epoch in reported] == [1, 2, 3]


def test_progress_is_reported_within_an_epoch(local_client, monkeypatch):
    monkeypatch.setattr(history, "REPORT_INTERVAL_SECONDS", 0)
    with open_progress_reporter(False) as reporter:
        call, fractions = build_fit_call(X, Y, {"epochs": 1, "batch_size": 10}, reporter), []
    call.on_progress = lambda progress: fractions.append(progress.fraction_done)
    local_client._send_call(call)
    assert fractions == sorted(fractions)
    assert len(set(fractions)) > 30


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_bar_is_shown_only_on_a_terminal(terminal):
    program = "import lossd_server as s; s.LocalClient('cpu').fit([[0.], [1.]], [0, 1], epochs=3)"
    read_descriptor, write_descriptor = os.openpty() if terminal else os.pipe()
    environment = os.environ | {"TERM": "xterm", "PYTHONPATH": os.pathsep.join(sys.path)}
    output = b""
    with subprocess.Popen(
        [sys.executable, "-c", program], stderr=write_descriptor, env=environment
    ) as process:
        os.close(write_descriptor)
        with suppress(OSError):  # A terminal has no end of file.
            while text := os.read(read_descriptor, 4096):
                output += text
    os.close(read_descriptor)
    assert process.returncode == 0
    assert b"100%" in output if terminal else not output


def test_a_timeout_bounds_the_whole_fit(client):
    with pytest.raises(lossd.DeadlineExceeded):
        client.fit(X, Y, timeout=0.2, **ENDLESS_FIT_OPTIONS)


def test_long_fits_do_not_block_other_calls_and_can_be_cancelled(start_server, request):
    from tests.servers import wait_until

    # Requested here, so that `start_server` can skip the test before a server starts.
    server = request.getfixturevalue("server")

    async def main():
        async with lossd.AsyncClient(server.address) as client:
            started = [threading.Event() for _ in range(4)]
            fits = [
                asyncio.create_task(
                    client.fit(X, Y, progress=lambda _, each=each: each.set(), **ENDLESS_FIT_OPTIONS)
                )
                for each in started
            ]
            for each in started:
                assert await asyncio.to_thread(each.wait, 60)
            features, labels, *head = make_head_problem()
            assert (await client.gradient_check(features, labels, head=tuple(head), timeout=60)).ok
            assert len((await client.fit(X, Y, epochs=2, timeout=60)).history) == 2
            assert all(each.cancel() for each in fits)
            await asyncio.wait(fits)
            await asyncio.to_thread(wait_until, lambda: server.get_metric("lossd_memory_in_use_bytes") == 0)

    asyncio.run(main())
