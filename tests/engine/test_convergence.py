"""With default settings `fit` minimises L(W), as other solvers find it."""

import numpy as np
import pytest
from scipy.optimize import linprog, minimize
from scipy.special import log_softmax
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from tests.engine.problems import make_linear_dataset

X, Y = make_linear_dataset()
PIXELS, DIGITS = load_digits(return_X_y=True)
ROTATION = np.linalg.qr(np.random.default_rng(1).standard_normal((12, 12)))[0]


def minimize_with_lbfgs(features, labels, l1=0.0, l2=0.0):
    """The softmax minimum and its weights. Columns are standardised, and split by sign for l1."""
    features = features - features.mean(axis=0, dtype=np.float64)
    scale = 1 / np.sqrt(features.var(axis=0) + 10 * l2 + 1e-20)
    targets = np.eye(labels.max() + 1)[labels]
    shape = (targets.shape[1], len(scale))
    size = shape[0] * shape[1]

    def unpack_parameters(point):
        return *(each.reshape(shape) * scale for each in np.split(point[: 2 * size], 2)), point[2 * size :]

    def compute_objective(point):
        plus, minus, bias = unpack_parameters(point)
        weight = plus - minus
        log_probabilities = log_softmax(features @ weight.T + bias, axis=1)
        score_gradients = (np.exp(log_probabilities) - targets) / len(labels)
        smooth = score_gradients.T @ features + 2 * l2 * weight
        value = (
            -(log_probabilities * targets).sum() / len(labels)
            + l1 * (plus + minus).sum()
            + l2 * (weight**2).sum()
        )
        return value, np.r_[
            ((l1 + smooth) * scale).ravel(), ((l1 - smooth) * scale).ravel(), score_gradients.sum(0)
        ]

    bounds = [(0 if l1 else None, None)] * (2 * size) + [(None, None)] * shape[0]
    with threadpool_limits(1):
        solution = minimize(
            compute_objective, np.zeros(len(bounds)), jac=True, bounds=bounds, method="L-BFGS-B", tol=1e-11
        )
    assert solution.success
    return solution.fun, np.subtract(*unpack_parameters(solution.x)[:2])


def compute_objective(client, features, labels, batch_size=None, **options):
    """The objective of the fitted head, on the unscaled features."""
    fit = client.fit(features, labels, batch_size=batch_size, **options)
    assert fit.converged == (batch_size is None)
    return client.evaluate(np.float64(features), labels, head=fit.head, **options).loss


def make_sparse_word_dataset():
    rng = np.random.default_rng(2)
    present = rng.random((1500, 300)) < 0.3 / np.arange(1, 301) ** 0.8
    return present, (present @ rng.standard_normal((300, 3)) + rng.gumbel(size=(1500, 3))).argmax(axis=1)


PROBLEMS = {
    "raw pixels": (np.uint8(PIXELS[:600] * 15.9), DIGITS[:600], {"l2": 1.0}),
    "unit embeddings": (
        np.float32(PIXELS / np.linalg.norm(PIXELS, axis=1, keepdims=True))[:600],
        DIGITS[:600],
        {"l2": 1e-5},
    ),
    "measurements": (*load_breast_cancer(return_X_y=True), {"l2": 1e-3}),
    "very different scales": (X * np.logspace(-4, 4, 12), Y, {"l2": 1e-3}),
    "constant and repeated columns": (np.c_[X, X[:, :3], 0 * Y, 0 * Y + 1e3], Y, {"l2": 1e-4}),
    "heavy tails": (np.exp(1.5 * X), Y, {}),
    "100 rows": (*make_linear_dataset(100, 5, 3), {}),
    "more columns than rows": (*make_linear_dataset(100, 400, 3), {"l2": 1e-2}),
    "unbalanced": (*make_linear_dataset(10_000, 6, bias=np.array([0, -4, -7, -8])), {}),
    "rare words": (*make_sparse_word_dataset(), {"l2": 1e-4}),
    "a penalty that dominates": (X, Y, {"l2": 100.0}),
    "both penalties": (X * np.logspace(-2, 2, 12), Y, {"l1": 1e-2, "l2": 1e-3}),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_objective_matches_lbfgs(local_client, name):
    features, labels, penalty = PROBLEMS[name]
    minimum = minimize_with_lbfgs(features, labels, **penalty)[0]
    assert compute_objective(local_client, features, labels, **penalty) == pytest.approx(minimum, rel=1e-3)


@pytest.mark.parametrize("name", ["raw pixels", "measurements", "very different scales", "both penalties"])
def test_sgd_without_a_learning_rate_matches_lbfgs(local_client, name):
    features, labels, penalty = PROBLEMS[name]
    minimum = minimize_with_lbfgs(features, labels, **penalty)[0]
    objective = compute_objective(local_client, features, labels, batch_size=100, **penalty)
    assert objective == pytest.approx(minimum, rel=1e-3)


TRANSFORMED_FEATURES = {
    "scaled": np.float32(X * np.logspace(-20, 20, 12)),
    "shifted": np.float32(X + 1e4),
    "timestamps": X * 1e6 + 1.7e9,
    "nearly collinear": X * np.logspace(-3, 0, 12) @ ROTATION,
    "collinear beyond float32": X * np.logspace(-6, 0, 12) @ ROTATION,
    "half precision": np.float16(X),
}


@pytest.mark.parametrize("name", TRANSFORMED_FEATURES)
def test_unregularized_fit_is_invariant_to_feature_scaling(local_client, name):
    assert compute_objective(local_client, TRANSFORMED_FEATURES[name], Y) == pytest.approx(
        minimize_with_lbfgs(X, Y)[0], rel=1e-3
    )


@pytest.mark.parametrize("factor", [100, 3000])
def test_one_outlier_row_does_not_prevent_convergence(local_client, factor):
    features, labels = make_linear_dataset(1000, 30)
    features[0] *= factor
    assert compute_objective(local_client, features, labels) == pytest.approx(
        minimize_with_lbfgs(features, labels)[0], rel=1e-3
    )


@pytest.mark.slow
def test_fit_converges_on_a_million_rows(local_client):
    features, labels = make_linear_dataset(1_000_000, 8, 3, bias=np.array([0, -1, -6]))
    features = np.float32(features * np.logspace(-2, 2, 8))
    assert compute_objective(local_client, features, labels) == pytest.approx(
        minimize_with_lbfgs(features, labels)[0], rel=1e-3
    )


@pytest.mark.parametrize(
    "options", [{}, {"momentum": 0}, {"batch_size": 1000}, {"batch_size": 8, "epochs": 30}]
)
def test_l1_recovers_the_sparsity_of_the_optimum(local_client, options):
    features, labels = make_linear_dataset(1000, 40, 3, used=4)
    minimum, weight = minimize_with_lbfgs(features, labels, l1=0.03)
    fit = local_client.fit(features, labels, l1=0.03, **options)
    assert fit.history[-1].loss == pytest.approx(minimum, rel=1e-3)
    assert (weight == 0).sum() > 100
    assert ((fit.head.weight == 0) != (weight == 0)).sum() <= 2


@pytest.mark.parametrize("margin", [1, 100, 0.01])
def test_the_hinge_reaches_the_optimum_of_its_linear_program(local_client, margin):
    features, labels = make_linear_dataset(300, 6, 2)
    signed = (2 * labels[:, None] - 1) * np.c_[features, np.ones(300)]
    costs, limits = np.r_[np.zeros(7), np.full(300, 1 / 300)], [(None, None)] * 7 + [(0, None)] * 300
    minimum = linprog(costs, -np.c_[signed, np.eye(300)], np.full(300, -margin), bounds=limits).fun
    assert compute_objective(local_client, features, labels, loss="hinge", margin=margin) == pytest.approx(
        minimum, rel=1e-3
    )


SOFT = np.exp(log_softmax(X[:, :4], axis=1))


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (Y, {"loss": "svm"}),
        (Y, {"loss": "mshinge"}),
        (Y, {"loss": "squaredsvm"}),
        (Y, {"loss": "squaredsvm", "margin": 50}),
        (np.eye(4)[Y], {"loss": "logistic"}),
        (SOFT, {"loss": "logistic"}),
        (SOFT, {}),
        (SOFT, {"loss": "kl", "temperature": 4}),
        (SOFT, {"loss": "reversekl"}),
        (Y, {"loss": "focal", "gamma": 3}),
        (Y, {"softcap": 2, "z_loss": 0.01}),
        (np.eye(4)[Y], {"loss": "binaryfocal", "alpha": 0.25}),
        (np.eye(4)[Y], {"loss": "logistic", "pos_weight": [1, 5, 100, 0.1]}),
        (Y, {"label_smoothing": 0.2, "ignore_index": 1}),
        (Y, {"class_weights": [1e-12, 3e-11, 1e-11, 0], "instance_weights": np.exp(X[:, 0])}),
    ],
)
def test_lbfgs_cannot_improve_the_fitted_head(local_client, labels, options):
    options = {"l2": 1e-3, **options}
    fit = local_client.fit(X, labels, **options)

    def compute_loss_and_gradient(point):
        head = point[4:].reshape(4, 12), point[:4]
        result = local_client.evaluate(X, labels, head=head, head_gradient=True, **options)
        return result.loss, np.r_[result.dzdb, result.dzdw.ravel()]

    start = np.r_[fit.head.bias, fit.head.weight.ravel()]
    assert fit.converged
    refined = minimize(compute_loss_and_gradient, start, jac=True, method="L-BFGS-B", options={"maxfun": 200})
    assert fit.history[-1].loss == pytest.approx(compute_loss_and_gradient(start)[0])
    assert fit.history[-1].loss == pytest.approx(refined.fun, rel=1e-3)


@pytest.mark.parametrize("scale", [1 / 16, 16])
def test_validation_error_on_digits_matches_scikit_learn(local_client, scale):
    training, held_out = np.split(np.random.default_rng(0).permutation(len(DIGITS)), [1200])
    with threadpool_limits(1):
        peer = LogisticRegression(max_iter=1000).fit(PIXELS[training] / 16, DIGITS[training])
    validation = PIXELS[held_out] * scale, DIGITS[held_out]
    error = local_client.fit(PIXELS[training] * scale, DIGITS[training], validation=validation).history[-1][3]
    assert error <= 1 - peer.score(PIXELS[held_out] / 16, DIGITS[held_out]) + 0.01
