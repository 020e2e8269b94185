"""Compares the gradients of `evaluate` with central differences, on a sample of coordinates."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from math import inf, isnan
from typing import NamedTuple

import numpy as np

from lossd._protocol.message import TensorMessage
from lossd.v1 import linear_pb2
from lossd_server.backends.base import FLOAT64, Array, Backend
from lossd_server.backends.context import CallContext
from lossd_server.backends.partitioning import split_by_size
from lossd_server.engine.batch.builder import build_batch
from lossd_server.engine.batch.conventions import Shape
from lossd_server.engine.batch.layout import build_row_layout
from lossd_server.engine.batch.options import LossOptions
from lossd_server.engine.batch.validation import get_required
from lossd_server.engine.evaluate import build_loss_passes, evaluate_scores
from lossd_server.engine.gradient_check.differences import (
    DerivativeBounds,
    FiniteDifferenceEvaluator,
    measure_penalty_derivative,
)
from lossd_server.engine.linear.blocks import choose_block_rows, find_ignored_rows
from lossd_server.engine.linear.blockwise import compute_scores, count_positions_per_row
from lossd_server.engine.linear.evaluate import build_head_batch, evaluate_head
from lossd_server.engine.linear.head import Head
from lossd_server.engine.linear.penalty import Penalty

TOLERANCE = 1e-6
RESOLUTION = 1e-7
"""A derivative too small to be measured this accurately is compared with the smallest that can be."""
SAMPLED_ROWS = 32
SAMPLED_CLASSES = 4
"""Fewer than rows, since each weight of a head changes the scores of every row."""


class Comparison(NamedTuple):
    gradient_name: str
    coordinate: Shape
    analytic: float
    measured: DerivativeBounds


@np.errstate(all="ignore")
def check_score_gradient(
    options: LossOptions, arrays: Mapping[str, Array], backend: Backend, context: CallContext
) -> TensorMessage:
    """Checks `dzdx` of a request without a head, in float64."""
    input_scores = get_required(arrays, "scores").astype(FLOAT64)
    options, context = replace(options, gradient=True), replace(context, owns_scores=False, dzdx_buffer=None)
    response = evaluate_scores(options, {**arrays, "scores": input_scores}, backend, context)

    layout = build_row_layout(input_scores.shape, options)
    convention, axis_order = layout.convention, layout.axis_order
    batch = build_batch(layout, arrays, FLOAT64, backend, context)
    scores = layout.reshape_to_3d(input_scores, FLOAT64, backend)[..., 0]
    dzdx = layout.reshape_to_3d(response.arrays["dzdx"], FLOAT64, backend)[..., 0]
    loss_pass = build_loss_passes(batch)["loss"]
    is_ignored = backend.to_host(find_ignored_rows(loss_pass, 1))
    labels = backend.to_host(batch.encoded_labels) if options.loss.categorical else None

    def compare_element(row: int, column: int) -> Comparison:
        evaluator = FiniteDifferenceEvaluator(
            batch, loss_pass, scores[row : row + 1], slice(row, row + 1), context
        )
        index = np.unravel_index(
            row * scores.shape[1] + column, [convention.shape[axis] for axis in axis_order]
        )
        rank = min(input_scores.ndim, len(axis_order))
        coordinate = tuple(int(index[axis_order.index(axis)]) for axis in range(rank))
        measured = evaluator.measure_derivative(slice(column, column + 1), np.ones(1))
        return Comparison("dzdx", coordinate, dzdx[row, column], measured)

    coordinates = _sample_coordinates(dzdx, is_ignored, SAMPLED_ROWS, labels)
    return _build_check_response((compare_element(*each) for each in coordinates), response.header.total)


@np.errstate(all="ignore")
def check_head_gradients(
    options: LossOptions,
    penalty: Penalty,
    arrays: Mapping[str, Array],
    head: Head,
    backend: Backend,
    context: CallContext,
) -> TensorMessage:
    """Checks `dzdx`, `dzdw` and `dzdb` of a request with a head, in float64."""
    input_features = get_required(arrays, "scores").astype(FLOAT64, order="C")
    options, arrays = replace(options, gradient=True), {**arrays, "scores": input_features}
    response = evaluate_head(options, penalty, arrays, head, (True, True), backend, context)
    analytic = {name: backend.to_host(array) for name, array in response.arrays.items()}
    head = Head(
        *(array if array is None else backend.to_host(array) for array in head.to_backend(backend, FLOAT64))
    )
    host, (class_count, feature_count) = backend.host_backend, head.weight.shape
    batch = build_head_batch(options, arrays, input_features, head.weight.shape, backend, context)
    loss_pass = build_loss_passes(batch)["loss"]
    is_ignored = backend.to_host(find_ignored_rows(loss_pass, count_positions_per_row(batch, class_count)))
    features, dzdx = input_features.reshape(-1, feature_count), analytic["dzdx"].reshape(-1, feature_count)
    features[is_ignored] = 0

    def create_evaluator(rows: slice) -> FiniteDifferenceEvaluator:
        scores = compute_scores(
            features[rows], head, np.empty((rows.stop - rows.start, class_count)), host.matmul
        )
        return FiniteDifferenceEvaluator(batch, loss_pass, scores, rows, context)

    def compare_feature_gradients() -> Iterator[Comparison]:
        for row, column in _sample_coordinates(dzdx, is_ignored, SAMPLED_ROWS // 2):
            coordinate = tuple(map(int, np.unravel_index(row * feature_count + column, input_features.shape)))
            measured = create_evaluator(slice(row, row + 1)).measure_derivative(
                slice(None), head.weight[:, column]
            )
            yield Comparison("dzdx", coordinate, dzdx[row, column], measured)

    def compare_head_gradients() -> Iterator[Comparison]:
        # A coordinate is (class, feature) for the weight, and (class,) for the bias.
        bounds: dict[Shape, DerivativeBounds] = {
            coordinate: measure_penalty_derivative(penalty, head.weight[coordinate], batch.scalar_dzdy, host)
            for coordinate in _sample_coordinates(
                analytic["dzdw"], np.zeros(class_count, bool), SAMPLED_CLASSES
            )
        }
        if head.bias is not None:
            bounds |= {coordinate[:1]: DerivativeBounds() for coordinate in bounds}
        block_rows = choose_block_rows(len(features), class_count + feature_count, FLOAT64, host)
        for rows in split_by_size(len(features), block_rows):
            evaluator = create_evaluator(rows)
            for coordinate, total in bounds.items():
                class_index, *feature_index = coordinate
                direction = features[rows, feature_index[0], None] if feature_index else np.ones(1)
                measured = evaluator.measure_derivative(slice(class_index, class_index + 1), direction)
                bounds[coordinate] = total.add_bounds(measured)
        for coordinate, total in bounds.items():
            name = "dzdw" if len(coordinate) == 2 else "dzdb"
            yield Comparison(name, coordinate, analytic[name][coordinate], total)

    return _build_check_response(
        [*compare_feature_gradients(), *compare_head_gradients()], response.header.total
    )


def _sample_coordinates(
    gradient: np.ndarray, is_ignored: np.ndarray, row_count: int, labels: np.ndarray | None = None
) -> list[Shape]:
    """Coordinates in about `row_count` rows. Most of a row is near 0, so its extrema and label are added."""
    if gradient.size <= 4 * row_count:
        # np.ndindex would allocate the indices of a long axis even if another axis is empty.
        return [divmod(index, gradient.shape[1]) for index in range(gradient.size)]
    random, coordinates = np.random.default_rng(0), set()
    for rows, max_rows in ((np.flatnonzero(~is_ignored), row_count), (np.flatnonzero(is_ignored), 2)):
        for row in random.choice(rows, min(max_rows, len(rows)), replace=False).tolist():
            columns = [gradient[row].argmin(), gradient[row].argmax()]
            columns.extend(random.integers(gradient.shape[1], size=max(row_count // len(rows), 1)))
            if labels is not None:
                columns.append(max(labels[row], 0))
            coordinates |= {(row, int(column)) for column in columns}
    return sorted(coordinates)


def _build_check_response(comparisons: Iterable[Comparison], total_loss: float) -> TensorMessage:
    response = linear_pb2.CheckGradientResponse()
    for name, coordinate, analytic, (low, high, rounding_error) in comparisons:
        central = (low + high) / 2
        magnitude = max(abs(analytic), abs(central), rounding_error / RESOLUTION)
        error = 0.0 if analytic == central else float(np.divide(abs(analytic - central), magnitude))
        margin = rounding_error + TOLERANCE * abs(analytic)
        is_subgradient = low - margin <= analytic <= high + margin or high - low == inf
        if is_subgradient and not error <= TOLERANCE:
            response.kinks += 1
            continue
        response.checked += 1
        # A NaN error is the worst, and stays so.
        if not (error < response.max_relative_error or isnan(response.max_relative_error)):
            response.max_relative_error, response.worst = (
                error,
                f"{name}{list(coordinate) if coordinate else ''}",
            )
    if isnan(total_loss) and not isnan(response.max_relative_error):
        response.max_relative_error, response.worst = total_loss, "loss"
    response.ok = response.max_relative_error <= TOLERANCE
    return TensorMessage(response, {})
