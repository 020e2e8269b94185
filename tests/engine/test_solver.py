"""Without a schedule, `fit` reaches the minimum that an independent solver finds, or says that it did not."""

import warnings

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

import lossd
from lossd._fit import build_fit_call
from lossd._progress import open_progress_reporter
from lossd_server import LocalClient
from lossd_server.engine.training import history, minimizer, objective, preconditioners
from tests.engine.backends import TensorCoreBackend
from tests.engine.problems import make_linear_dataset
from tests.engine.reference_solver import Problem, minimize_hinge, minimize_smooth

X, Y = make_linear_dataset(300)
HINGE_LOSSES = "svm", "mshinge", "hinge"
DISTORTIONS = {
    "none": lambda x, rng: x,
    "scales": lambda x, rng: x * 10 ** rng.uniform(-3, 3, x.shape[1]) + 100,
    "correlation": lambda x, rng: x * np.logspace(0, -3, x.shape[1]) @ rng.normal(size=(x.shape[1],) * 2),
    "sentinels": lambda x, rng: np.where(rng.random(x.shape) < 0.005, -9999, x),
    "heavy tails": lambda x, rng: np.exp(2 * x),
    "sparsity": lambda x, rng: 1.0 * (x > 1.2),
    "duplicates": lambda x, rng: np.c_[x, x[:, :1]][np.r_[0, : len(x) - 1]],
}


def make_random_problem(seed, losses, shapes, penalties):
    """Draws the shape, the conditioning, the separability, the weights and the penalties."""
    rng = np.random.default_rng(seed)
    loss, (l1, l2) = losses[seed % len(losses)], rng.choice(penalties)
    features, class_count = rng.normal(size=rng.choice(shapes)), int(rng.choice([2, 3, 5]))
    class_count = 2 if loss in ("logistic", "hinge") else class_count
    scores = features @ rng.normal(size=(features.shape[1], class_count)) * rng.choice([0.3, 2, 1000])
    labels = (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
    features = DISTORTIONS[rng.choice(list(DISTORTIONS))](features, rng)
    weights = np.exp(rng.choice([0, 2]) * rng.normal(size=len(labels)))
    return Problem(
        features, labels, 1 if loss in ("logistic", "hinge") else class_count, weights, loss, l1, l2
    )


def assert_reaches_minimum(client, problem, dtype=np.float64):
    features, labels, class_count, weights, loss, l1, l2 = problem
    options = {"classes": class_count, "instance_weights": weights, "loss": loss, "l1": l1, "l2": l2}
    fit = client.fit(features.astype(dtype), labels, **options)
    weight, bias = np.float64(fit.head.weight), np.float64(fit.head.bias)
    value = problem.compute_objective(weight, bias)
    if loss in HINGE_LOSSES:
        minimum = minimize_hinge(problem)
        assert value <= minimum + max(1e-2 * minimum, 1e-4)
    else:
        minimum = min(minimize_smooth(problem, factor * weight, factor * bias) for factor in (0, 1))
        assert value <= minimum + max(1e-3 * minimum, 1e-6)
    losses = [epoch.loss for epoch in fit.history]
    assert fit.converged
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] == pytest.approx(value, rel=1e-4, abs=1e-7)


@pytest.mark.parametrize("seed", range(45))
def test_smooth_loss_reaches_the_minimum(local_client, seed):
    shapes = [(12, 1), (15, 60), (60, 30), (200, 3), (400, 20)]
    penalties = [(0, 0), (0, 1e-7), (0, 1e-4), (0, 1e-2), (1e-3, 0), (1e-2, 1e-4)]
    problem = make_random_problem(seed, ("softmaxlog", "logistic", "squaredsvm"), shapes, penalties)
    assert_reaches_minimum(local_client, problem)


@pytest.mark.parametrize("seed", range(21))
def test_hinge_loss_reaches_the_optimum_of_its_linear_program(local_client, seed):
    shapes, penalties = [(15, 30), (60, 10), (200, 3)], [(0, 0), (1e-4, 0), (1e-2, 0)]
    assert_reaches_minimum(local_client, make_random_problem(seed, HINGE_LOSSES, shapes, penalties))


@pytest.mark.parametrize("shape", [(30, 4), (10, 14)])
@pytest.mark.parametrize("loss", HINGE_LOSSES)
def test_hinge_loss_reaches_the_optimum_of_its_quadratic_program(local_client, loss, shape):
    class_count = 1 if loss == "hinge" else 3
    features, labels = make_linear_dataset(*shape, max(class_count, 2))
    problem = Problem(features, labels, class_count, np.ones(len(labels)), loss, 0, 1e-2)
    assert_reaches_minimum(local_client, problem)


@pytest.mark.parametrize("max_columns", [0, 100], ids=["diagonal", "covariance"])
@pytest.mark.parametrize(
    ("loss", "l1"), [("softmaxlog", 0), ("softmaxlog", 1e-2), ("squaredsvm", 0), ("svm", 1e-2)]
)
def test_solver_converges_where_the_hessian_is_too_large(local_client, monkeypatch, max_columns, loss, l1):
    monkeypatch.setattr(preconditioners, "MAX_HESSIAN_PARAMETERS", 0)
    monkeypatch.setattr(preconditioners, "MAX_COVARIANCE_COLUMNS", max_columns)
    features = X * np.logspace(-1, 2, 12) + 5
    assert_reaches_minimum(local_client, Problem(features, Y, 4, np.ones(300), loss, l1, 0))


@pytest.mark.parametrize("shape", [(100, 8), (20, 50)], ids=["tall", "wide"])
@pytest.mark.parametrize(
    ("loss", "l1", "l2"),
    [("softmaxlog", 0, 1e-3), ("softmaxlog", 0, 0), ("logistic", 1e-2, 0), ("svm", 1e-2, 0)],
)
def test_solver_converges_on_every_target(client, shape, loss, l1, l2):
    features, labels = make_linear_dataset(*shape, 2 if loss == "logistic" else 3)
    problem = Problem(features, labels, 1 if loss == "logistic" else 3, np.ones(len(labels)), loss, l1, l2)
    assert_reaches_minimum(client, problem)


def test_solver_converges_on_an_asynchronous_backend():
    problem = Problem(np.float64(np.float16(X)), Y, 4, np.ones(300), "softmaxlog", 0, 1e-3)
    assert_reaches_minimum(LocalClient(TensorCoreBackend()), problem, np.float16)


def make_low_rank_dataset(row_count, feature_count):
    rng = np.random.default_rng(0)
    latents = rng.normal(size=(row_count, 10))
    features = latents @ rng.normal(size=(10, feature_count)) + rng.normal(size=(row_count, feature_count))
    return features, (latents[:, 0] > 0).astype(int)


def make_rare_class_dataset():
    features, labels = np.random.default_rng(0).normal(size=(200_000, 5)), np.zeros(200_000, int)
    labels[7::20_000] = 1
    return features + labels[:, None], labels


def make_sentinel_dataset():
    features, labels = make_linear_dataset(3000, 20)
    return np.where(np.random.default_rng(1).random(features.shape) < 1e-3, -9999, features), labels


DIFFICULT_DATASETS = {
    "wide": lambda: make_low_rank_dataset(60, 500),
    "wide with one huge column": lambda: (
        make_low_rank_dataset(60, 500)[0] * np.r_[1e7, np.ones(499)],
        Y[:60],
    ),
    "ten positives": make_rare_class_dataset,
    "sentinels": make_sentinel_dataset,
    "warm start": lambda: make_linear_dataset(20_000, 10, 3),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", DIFFICULT_DATASETS)
def test_difficult_dataset_reaches_the_minimum_under_balanced_weights(local_client, name, dtype):
    features, labels = DIFFICULT_DATASETS[name]()
    weights = 1 / np.bincount(labels)[labels]
    problem = Problem(
        np.float64(features.astype(dtype)), labels, labels.max() + 1, weights, "softmaxlog", 0, 1e-4
    )
    assert_reaches_minimum(local_client, problem, dtype)


def test_a_correctly_classified_outlier_does_not_hide_the_other_rows(local_client):
    features, labels = make_linear_dataset(1000, 30)
    expected = local_client.fit(features[1:], labels[1:]).history[-1].loss * 0.999
    features[0] *= 1e7
    assert local_client.fit(features, labels).history[-1].loss == pytest.approx(expected, rel=1e-3)


def test_float64_features_that_are_collinear_in_float32_are_resolved(local_client):
    features, labels = make_linear_dataset(6000, 20)
    expected = local_client.fit(features, labels).history[-1].loss
    mixing = np.logspace(-6, 0, 20)[:, None] * np.linalg.qr(features[:20])[0]
    assert local_client.fit(features @ mixing, labels).history[-1].loss == pytest.approx(expected, rel=1e-3)


def test_wide_fit_has_the_coefficients_of_scikit_learn(local_client):
    features, labels = make_low_rank_dataset(60, 500)
    with threadpool_limits(1):
        expected = LogisticRegression(tol=1e-10, max_iter=1000).fit(features, labels).coef_
    weight = local_client.fit(features, labels, loss="logistic", l2=1 / 120).head.weight
    assert np.linalg.norm(weight - expected) < 0.02 * np.linalg.norm(expected)


def test_passes_over_the_data_do_not_grow_with_the_rows(local_client, monkeypatch):
    evaluate, row_counts = objective.Objective.evaluate, []
    monkeypatch.setattr(
        objective.Objective,
        "evaluate",
        lambda self, point: row_counts.append(len(self.features)) or evaluate(self, point),
    )
    for row_count in (20_000, 200_000):
        row_counts.clear()
        assert local_client.fit(*make_linear_dataset(row_count, 10, 4), l2=1e-4).converged
        assert sum(row_counts) < 7 * row_count


@pytest.mark.parametrize("penalty", [{"l2": 1e308}, {"l1": 1e308}, {"l1": 1e308, "l2": 1e308}])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("row_count", [300, 8])
def test_an_overwhelming_penalty_gives_zero_weights(local_client, row_count, dtype, penalty):
    fit = local_client.fit(X[:row_count].astype(dtype), Y[:row_count], **penalty)
    assert float(abs(fit.head.weight).max()) < 1e-100
    assert fit.history[-1].loss <= np.log(4)


@pytest.mark.parametrize("schedule", [{"epochs": 1}, {"epochs": 300}, {"batch_size": 10}])
def test_sgd_without_a_learning_rate_returns_its_best_head(local_client, schedule):
    features, labels = make_low_rank_dataset(60, 500)
    fit = local_client.fit(features, labels, l2=1e-4, **schedule)
    value = local_client.evaluate(features, labels, head=fit.head, l2=1e-4).loss
    assert value <= min(np.log(2), *(epoch.loss for epoch in fit.history)) * (1 + 1e-9)
    assert not fit.converged


@pytest.mark.parametrize("shape", [(300, 12), (20, 50)], ids=["tall", "wide"])
def test_solver_starts_from_init_unless_zeros_are_better(local_client, shape):
    features, labels = make_linear_dataset(*shape)
    first = local_client.fit(features + 50, labels, l2=1e-3)
    second = local_client.fit(features + 50, labels, l2=1e-3, init=first.head)
    assert second.history[0].loss == pytest.approx(first.history[-1].loss)
    third = local_client.fit(features + 50, labels, l2=1e-3, init=(first.head.weight * 1e300, None))
    assert third.history[-1].loss == pytest.approx(first.history[-1].loss, rel=1e-3)


def test_an_unfinished_fit_warns_at_the_caller(local_client, monkeypatch):
    monkeypatch.setattr(minimizer, "MAX_ITERATIONS", 1)
    with pytest.warns(lossd.ConvergenceWarning, match="did not converge in 2 epochs") as caught:
        assert not local_client.fit(X, Y, l2=1e-4).converged
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        assert not local_client.fit(X, Y, epochs=1).converged


@pytest.mark.parametrize("row_count", [200, 10], ids=["tall", "wide"])
@pytest.mark.parametrize("options", [{"l2": 1e-2}, {"loss": "svm", "l1": 1e-2}, {}])
def test_solver_reports_each_epoch_and_the_final_head(client, monkeypatch, row_count, options):
    monkeypatch.setattr(history, "REPORT_INTERVAL_SECONDS", 0)
    training, held_out, reported = (X[:row_count], Y[:row_count]), (X[200:], Y[200:]), []
    fit = client.fit(*training, validation=held_out, progress=reported.append, **options)
    expected = []
    for dataset, settings in ((training, options), (held_out, {"loss": options.get("loss")})):
        result = client.evaluate(*dataset, head=fit.head, metrics=["classerror"], **settings)
        expected += [result.loss, result.metrics["classerror"]]
    assert fit.history[-1] == pytest.approx(expected)
    assert reported == fit.history


def test_solver_progress_rises_and_can_cancel_the_fit(local_client, monkeypatch):
    monkeypatch.setattr(history, "REPORT_INTERVAL_SECONDS", 0)
    with open_progress_reporter(False) as reporter:
        call, fractions = build_fit_call(X, Y, {}, reporter), []
    call.on_progress = lambda progress: fractions.append(progress.fraction_done)
    local_client._send_call(call)
    assert fractions == sorted(fractions)
    assert 0.3 < fractions[-1] < 1
    with pytest.raises(ZeroDivisionError):
        local_client.fit(X, Y, progress=lambda _: 1 / 0)
    with pytest.raises(lossd.DeadlineExceeded):
        local_client.fit(X, Y, timeout=1e-4)


def test_solver_never_reads_ignored_rows(client):
    features, labels = np.r_[np.full((2, 12), np.nan), X], np.r_[255, 0, Y]
    fit = client.fit(features, labels, ignore_index=255, instance_weights=np.r_[1, 0, np.ones(300)])
    np.testing.assert_allclose(fit.head.weight, client.fit(X, Y).head.weight, atol=1e-9)


@pytest.mark.parametrize("loss", ["softmaxlog", "squaredsvm", "svm"])
@pytest.mark.parametrize(
    ("features", "labels", "options"),
    [
        (X[:1], Y[:1], {"classes": 4}),
        (0 * X[:5], Y[:5], {"l2": 1}),
        (X, 0 * Y, {}),
        (X, Y, {"classes": 50, "l2": 1e-4}),
        (X * 1e300, Y, {}),
        (X[:9] * 1e300, Y[:9], {}),
        (X * 1e-300, Y, {"l2": 1e-4}),
        (X, Y, {"instance_weights": 1e-200 * np.arange(300)}),
    ],
)
def test_degenerate_data_converges_to_a_finite_head(local_client, features, labels, options, loss):
    fit = local_client.fit(features, labels, loss=loss, **options)
    assert fit.converged
    assert local_client.evaluate(features, labels, head=fit.head, loss=loss).loss <= 3


def test_a_frame_names_the_features_and_aligns_the_validation_columns(local_client):
    import pandas as pd

    frame = pd.DataFrame(X[:, :3], columns=["a", "b", "c"])
    fit = local_client.fit(frame, Y, validation=(frame[["c", "a", "b"]], Y))
    assert fit.head.feature_names == ["a", "b", "c"]
    assert fit.history[-1].validation_loss == pytest.approx(fit.history[-1].loss)
    again = local_client.fit(frame[["c", "a", "b"]], Y, init=fit.head)
    assert (again.head.feature_names, again.history[0].loss) == (
        ["a", "b", "c"],
        pytest.approx(fit.history[-1].loss),
    )
    assert local_client.fit(pd.DataFrame(X), Y).head.feature_names is None
