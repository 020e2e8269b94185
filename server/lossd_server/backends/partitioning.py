"""Splits ranges and arrays into blocks. The result depends on sizes alone, so sums are reproducible."""

from collections.abc import Iterator, Sequence

Index = tuple[slice, ...]


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def split_by_size(length: int, size: int) -> Iterator[slice]:
    """Consecutive slices of `size` items that cover `range(length)`. The last may be shorter."""
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def split_by_count(length: int, count: int) -> Iterator[slice]:
    """`count` consecutive slices that cover `range(length)`, with lengths that differ by at most 1."""
    return (slice(index * length // count, (index + 1) * length // count) for index in range(count))


def split_array(
    shape: Sequence[int], axes: Sequence[int], byte_count: int, max_bytes: int
) -> Iterator[Index]:
    """Indices of blocks that cover an array in order.

    Args:
        shape: The array's shape.
        axes: The axes that may be split, outermost first. Only as many are split as `max_bytes` requires.
        byte_count: The array's size.
        max_bytes: The maximum size of a block. It is exceeded if all of `axes` have length 1 in the block.
    """

    def split_block(index: Index, axes: Sequence[int], byte_count: int) -> Iterator[Index]:
        if byte_count <= max_bytes or not axes:
            yield index
            return
        axis, length = axes[0], shape[axes[0]]
        step = max(max_bytes * length // byte_count, 1)
        for start in range(0, length, step):
            block = (*index[:axis], slice(start, start + step), *index[axis + 1 :])
            yield from split_block(block, axes[1:], byte_count * step // length)

    return split_block((slice(None),) * len(shape), axes, byte_count)
