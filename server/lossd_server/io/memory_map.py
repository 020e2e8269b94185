"""Copies slices of memory-mapped files with a bounded resident set size."""

import mmap
from typing import Any

import numpy as np

MAX_MAPPED_BYTES = 32 << 20


def load_slice(view: np.ndarray) -> np.ndarray:
    """Returns `view` if it spans a small range of its file, and otherwise a compact copy."""
    if _find_mapping(view) is None or _get_span_bytes(view) <= max(view.nbytes, MAX_MAPPED_BYTES):
        return view
    gathered = np.empty_like(view, subok=False)
    copy_slice(gathered, view)
    return gathered


def copy_slice(target: np.ndarray, source: np.ndarray) -> None:
    """`target[...] = source`, bisected until each part spans at most `MAX_MAPPED_BYTES` of the file."""
    widest = max(
        target, source, key=lambda view: _get_span_bytes(view) if _find_mapping(view) is not None else 0
    )
    if _find_mapping(widest) is None or _get_span_bytes(widest) <= MAX_MAPPED_BYTES:
        target[...] = source
        release_pages(target)
        release_pages(source)
        return
    axis = max(range(widest.ndim), key=lambda axis: widest.strides[axis] * (widest.shape[axis] > 1))
    middle = widest.shape[axis] // 2
    for half in (slice(middle), slice(middle, None)):
        index = (slice(None),) * axis + (half,)
        copy_slice(target[index], source[index])


def release_pages(view: np.ndarray) -> None:
    """Removes the pages of a memory-mapped `view` from the resident set. Written data is preserved."""
    mapping = _find_mapping(view)
    if mapping is not None and view.size and hasattr(mapping, "madvise"):
        start = view.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data
        # A page fault also maps adjacent pages, so release a margin on both sides.
        aligned_start = max(start - MAX_MAPPED_BYTES, 0) // mmap.PAGESIZE * mmap.PAGESIZE
        mapping.madvise(
            mmap.MADV_DONTNEED,
            aligned_start,
            start - aligned_start + _get_span_bytes(view) + MAX_MAPPED_BYTES,
        )


def _get_span_bytes(view: np.ndarray) -> int:
    return view.itemsize + sum(
        (size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)
    )


def _find_mapping(view: Any) -> mmap.mmap | None:
    while isinstance(view, np.ndarray):
        view = view.base
    return view if isinstance(view, mmap.mmap) else None
