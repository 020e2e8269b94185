"""Evaluates arrays that may be larger than memory, in slices along the position axes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from lossd import Client, InvalidInput, Result, SparseLabels, Teacher
from lossd._utils.arrays import get_axis_order
from lossd._utils.reductions import compute_mean
from lossd_server.backends.partitioning import Index, split_array
from lossd_server.cli.dataset import get_array_name
from lossd_server.cli.shapes import ScoreLayout, Shape
from lossd_server.io.memory_map import copy_slice, load_slice, release_pages

SLICE_BYTES = 32 << 20

type Allocator = Callable[[str, Shape, np.dtype], np.ndarray]
"""Returns the full-size output array for `dzdx`, `predictions`, `loss` or `entropy`."""
type ProgressCallback = Callable[[float], None]


class SlicedCall:
    """One `Client.evaluate` call, executed as one call per slice.

    Args:
        arrays: "scores", "labels", and the other arguments with a value per position.
        options: The remaining arguments, including `reduction`.
        layout: The layout of the scores.
        teacher: If given, "labels" are its features. With "label_indices", they are sparse probabilities.
    """

    def __init__(
        self,
        arrays: Mapping[str, np.ndarray],
        options: dict[str, Any],
        layout: ScoreLayout,
        teacher: Teacher | None = None,
    ) -> None:
        self.arrays, self.options, self.layout, self.teacher = arrays, options, layout, teacher
        self.has_label_vectors = teacher is not None or "label_indices" in arrays
        self.aligned: dict[str, np.ndarray] = {}
        self.indices: list[Index] = []
        scores = arrays["scores"]
        if options.get("head") is not None:
            unsplit_axis: int | None = scores.ndim - 1
        else:
            needs_all_attributes = options["metrics"] or "pos_weight" in options
            unsplit_axis = layout.attribute_axis if needs_all_attributes else layout.class_axis
            scores = scores.reshape(layout.shape)
        self.aligned["scores"] = scores
        for name in arrays.keys() - {"scores"}:
            align = layout.align_labels if name == "labels" else layout.align_weights
            if self.has_label_vectors and name in ("labels", "label_indices"):
                align = layout.align_label_vectors
            if (shape := align(arrays[name].shape)) is None:
                # The call is sent unsliced, so that the server's error reports the full shapes.
                return
            self.aligned[name] = arrays[name].reshape(shape)
        axes = [axis for axis in get_axis_order(scores) if axis != unsplit_axis]
        byte_count = scores.nbytes + arrays["labels"].itemsize * prod(layout.position_shape)
        self.indices = list(split_array(scores.shape, axes, byte_count, SLICE_BYTES))

    def evaluate(self, client: Client, allocate: Allocator, on_progress: ProgressCallback) -> Result:
        """Returns the result of the full arrays. `on_progress` receives the completed fraction."""
        slice_count = len(self.indices)
        if slice_count <= 1:
            return self._call_client(client, {**self.options, **self.arrays})
        is_mean = self.options["reduction"] == "mean" and "normalizer" not in self.options
        if not (is_mean and _requires_gradient(self.options)):
            return self._evaluate_slices(client, [self.options] * slice_count, allocate, on_progress)
        # The gradient of a mean depends on the total weight, which a forward pass computes first.
        excluded = ("gradient", "head_gradient", "dzdy", "predictions", "entropy")
        forward_options = {name: value for name, value in self.options.items() if name not in excluded}
        weights = []
        for index in self.indices:
            weights.append(self._evaluate_slice(client, index, forward_options).weight)
            on_progress(len(weights) / slice_count / 2)
        slice_options = [self._build_mean_options(weight, sum(weights)) for weight in weights]
        return self._evaluate_slices(
            client, slice_options, allocate, lambda fraction: on_progress((1 + fraction) / 2)
        )

    def _call_client(self, client: Client, arguments: dict[str, Any]) -> Result:
        if self.teacher is not None:
            arguments["labels"] = self.teacher._replace(features=arguments["labels"])
        elif "label_indices" in arguments:
            arguments["labels"] = SparseLabels(arguments.pop("label_indices"), arguments["labels"])
        return client.evaluate(**arguments)

    def _build_mean_options(self, slice_weight: float, total_weight: float) -> dict[str, Any]:
        """Returns the options with which a slice's gradient is its part of the gradient of the full mean."""
        if "l1" not in self.options and "l2" not in self.options:
            return self.options | {"normalizer": total_weight}
        # A penalty excludes `normalizer`. The fractions sum to 1, so the penalty is counted once.
        fraction = slice_weight / total_weight if total_weight else 1 / len(self.indices)
        return self.options | {"dzdy": fraction * self.options.get("dzdy", 1.0)}

    def _evaluate_slices(
        self,
        client: Client,
        slice_options: list[dict[str, Any]],
        allocate: Allocator,
        on_progress: ProgressCallback,
    ) -> Result:
        total: Any = 0
        outputs: dict[str, np.ndarray] = {}
        for count, (index, options) in enumerate(zip(self.indices, slice_options, strict=True), 1):
            result = self._evaluate_slice(client, index, options)
            total += result
            for name in ("dzdx", "predictions", "loss", "entropy", "dzdw", "dzdb"):
                if isinstance(part := getattr(result, name), np.ndarray):
                    self._store_output(outputs, name, index, part, allocate)
            on_progress(count / len(self.indices))
        if "normalizer" in self.options:
            total.loss = compute_mean(total.total, self.options["normalizer"])
        return replace(total, **outputs)

    def _store_output(
        self, outputs: dict[str, np.ndarray], name: str, index: Index, part: np.ndarray, allocate: Allocator
    ) -> None:
        if name in ("dzdw", "dzdb"):
            outputs[name] = outputs.get(name, 0) + part
            return
        shape, aligned_shape = self.layout.result_shape, self.layout.position_shape
        if name == "dzdx":
            shape, aligned_shape = self.arrays["scores"].shape, self.aligned["scores"].shape
        if name not in outputs:
            outputs[name] = allocate(name, shape, part.dtype)
        target = outputs[name].reshape(aligned_shape)[index[: len(aligned_shape)]]
        copy_slice(target, part.reshape(target.shape))

    def _evaluate_slice(self, client: Client, index: Index, options: dict[str, Any]) -> Result:
        views = {name: array[_broadcast_index(index, array.shape)] for name, array in self.aligned.items()}
        if not (_requires_gradient(options) or self.layout.is_matlab):
            views.pop("dzdy", None)
        arrays = {name: load_slice(view) for name, view in views.items()}
        if self.aligned["labels"].shape != self.layout.shape and not self.has_label_vectors:
            # A per-sample label applies to all positions of its sample.
            positions = np.broadcast_to(0, self.layout.position_shape)[index[: len(self.layout.shape)]]
            arrays["labels"] = np.broadcast_to(arrays["labels"], positions.shape)
        try:
            return self._call_client(client, options | arrays)
        except InvalidInput as error:
            if get_array_name(error) not in (*self.aligned, "head"):
                raise
            raise self._build_slice_error(error, index) from error
        finally:
            for view in views.values():
                release_pages(view)

    def _build_slice_error(self, error: InvalidInput, index: Index) -> InvalidInput:
        """Adds the slice's bounds to `error`, and converts `error.index` to an index in the input array."""
        bounds = ", ".join(":" if part.start is None else f"{part.start}:{part.stop}" for part in index)
        message, name = f"in the slice [{bounds}], {error}", get_array_name(error)
        if error.index is None or name not in self.aligned:
            return InvalidInput(message, error.argument)
        array = self.arrays[name]
        coordinates = [offset + (part.start or 0) for offset, part in zip(error.index, index, strict=False)]
        # Clipping maps the coordinate of a broadcast axis to 0.
        flat_index = np.ravel_multi_index(coordinates, self.aligned[name].shape, mode="clip")
        input_index = tuple(map(int, np.unravel_index(flat_index, array.shape)))
        element = f"{error.argument}{list(input_index) or ''} is {array[input_index]!s}"
        return InvalidInput(f"{element}; {message}", error.argument, input_index)


def _requires_gradient(options: dict[str, Any]) -> bool:
    return bool(options.get("gradient") or options.get("head_gradient"))


def _broadcast_index(index: Index, shape: Shape) -> Index:
    """Returns `index` for an array of `shape`, whose axes of length 1 are broadcast."""
    return tuple(part if size > 1 else slice(None) for part, size in zip(index, shape, strict=False))
