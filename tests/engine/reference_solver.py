"""The objective of a fit and its minimum, from NumPy and SciPy alone."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import linprog, minimize
from scipy.special import expit, log_softmax
from threadpoolctl import threadpool_limits


class Problem(NamedTuple):
    """Labels are class indices. An attribute loss has one class, and labels of 0 or 1."""

    features: np.ndarray
    labels: np.ndarray
    class_count: int
    weights: np.ndarray
    loss: str
    l1: float
    l2: float

    def compute_loss(self, scores):
        """The mean loss, and its gradient for the scores of a differentiable loss."""
        one_hot, signs = np.eye(max(self.class_count, 2))[self.labels], 2 * self.labels[:, None] - 1
        hinges = np.maximum(scores - (scores * one_hot).sum(axis=1, keepdims=True) + 1, 0) * (1 - one_hot)
        match self.loss:
            case "softmaxlog":
                log_probabilities = log_softmax(scores, axis=1)
                losses, gradient = -log_probabilities * one_hot, np.exp(log_probabilities) - one_hot
            case "logistic":
                losses, gradient = np.logaddexp(0, -signs * scores), -signs * expit(-signs * scores)
            case "squaredsvm":
                losses, gradient = hinges**2, 2 * (hinges - one_hot * hinges.sum(axis=1, keepdims=True))
            case "svm":
                losses, gradient = hinges, 0
            case "mshinge":
                losses, gradient = hinges.max(axis=1, keepdims=True), 0
            case "hinge":
                losses, gradient = np.maximum(1 - signs * scores, 0), 0
        weights = self.weights[:, None] / self.weights.sum()
        return (weights * losses).sum(), weights * gradient

    def compute_objective(self, weight, bias):
        weight = np.float64(weight)
        penalty = self.l1 * abs(weight).sum() + self.l2 * np.square(weight).sum()
        return self.compute_loss(self.features @ weight.T + bias)[0] + penalty


def minimize_smooth(problem, weight, bias):
    """The objective that L-BFGS-B reaches from a head. Each weight is a difference of two that are ≥ 0."""
    centre = np.median(problem.features, axis=0)
    features = problem.features - centre
    scale = 1 / np.sqrt(np.quantile(features**2, 0.9, axis=0) + 10 * problem.l2 + 1e-12)
    features *= scale

    def evaluate_point(point):
        plus, minus = point[len(bias) :].reshape(2, *weight.shape)
        loss, score_gradients = problem.compute_loss(features @ (plus - minus).T + point[: len(bias)])
        unscaled = (plus - minus) * scale
        gradient = score_gradients.T @ features + 2 * problem.l2 * unscaled * scale
        value = loss + problem.l1 * ((plus + minus) * scale).sum() + problem.l2 * np.square(unscaled).sum()
        l1 = problem.l1 * scale
        return value, np.r_[score_gradients.sum(axis=0), (l1 + gradient).ravel(), (l1 - gradient).ravel()]

    start = np.r_[bias + weight @ centre, (weight / scale).clip(0).ravel(), (-weight / scale).clip(0).ravel()]
    bounds = [(None, None)] * len(bias) + [(0 if problem.l1 else None, None)] * (2 * weight.size)
    options = {"ftol": 1e-14, "gtol": 1e-12, "maxiter": 400}
    with threadpool_limits(1):
        return minimize(
            evaluate_point, start, jac=True, bounds=bounds, method="L-BFGS-B", options=options
        ).fun


def minimize_hinge(problem):
    """The minimum of a hinge loss: a linear program or, with l2, a small quadratic one.

    The variables are the biases, the weights' positive and negative parts, and a slack for each hinge.
    """
    (row_count, feature_count), class_count = problem.features.shape, problem.class_count
    if problem.loss == "hinge":
        rows, signs = np.arange(row_count), 2.0 * problem.labels[:, None] - 1
    else:
        rows, others = np.nonzero(np.arange(class_count) != problem.labels[:, None])
        signs = np.eye(class_count)[problem.labels[rows]] - np.eye(class_count)[others]
    slacks = rows if problem.loss == "mshinge" else np.arange(len(rows))
    products = (signs[:, :, None] * problem.features[rows, None]).reshape(len(rows), -1)
    margins = np.c_[signs, products, -products, np.eye(slacks[-1] + 1)[slacks]]
    size = class_count * feature_count
    costs = np.r_[np.zeros(class_count), np.full(2 * size, problem.l1), np.zeros(slacks[-1] + 1)]
    costs[class_count + 2 * size + slacks] = problem.weights[rows] / problem.weights.sum()
    bounds = [(None, None)] * class_count + [(0, None)] * (len(costs) - class_count)
    solution = linprog(costs, sparse.csr_array(-margins), -np.ones(len(rows)), bounds=bounds)
    if problem.l2:
        decay = np.r_[np.zeros(class_count), np.full(2 * size, problem.l2), np.zeros(slacks[-1] + 1)]
        constraint = {"type": "ineq", "fun": lambda point: margins @ point - 1, "jac": lambda _: margins}
        with threadpool_limits(1):
            solution = minimize(
                lambda point: ((costs + decay * point) @ point, costs + 2 * decay * point),
                solution.x,
                jac=True,
                bounds=bounds,
                constraints=constraint,
                method="SLSQP",
                options={"ftol": 1e-10, "maxiter": 1000},
            )
    assert solution.success
    return solution.fun
