"""Writes output files atomically, and never over an input."""

import os
import signal
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import safetensors.numpy

from lossd._utils.arrays import BFLOAT16
from lossd._utils.atomic_write import write_atomically
from lossd_server.io.array_spec import ArraySpec

MULTI_ARRAY_SUFFIXES = (".safetensors", ".npz", ".mat")
SINGLE_ARRAY_SUFFIXES = (".npy", *MULTI_ARRAY_SUFFIXES, ".csv", ".parquet")
TABLE_SUFFIXES = (".csv", ".parquet")


class OutputFile:
    """An output whose contents go to `temporary_path` until `open_outputs` exits."""

    def __init__(self, spec: ArraySpec, temporary_path: Path) -> None:
        self.spec, self.temporary_path = spec, temporary_path

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype, *, fortran: bool) -> np.ndarray:
        """Returns an array to fill and pass to `write`. For `.npy`, it is a memory map of the file."""
        with self.spec.wrap_errors("write the file"):
            if self.spec.suffix != ".npy":
                return np.empty(shape, dtype, "F" if fortran else "C")
            array = np.lib.format.open_memmap(
                self.temporary_path, "w+", _get_storage_dtype(dtype), shape, fortran
            )
            # A full disk then raises OSError here, instead of SIGBUS on a page write.
            if hasattr(os, "posix_fallocate"):
                with self.temporary_path.open("r+b") as file:
                    os.posix_fallocate(file.fileno(), 0, self.temporary_path.stat().st_size)
            return array

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Writes `arrays` in the format of the file's suffix."""
        suffix = self.spec.suffix
        if suffix == ".npy" and isinstance(next(iter(arrays.values())), np.memmap):
            return
        # Given a path, NumPy would append ".npy" to a name that ends in ".NPY".
        with self.spec.wrap_errors("write the file"), self.temporary_path.open("wb") as file:
            if suffix == ".safetensors":
                # safetensors assumes row-major memory.
                dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
                file.write(safetensors.numpy.save(dense))
                return
            arrays = {
                name: array.astype(_get_storage_dtype(array.dtype), copy=False)
                for name, array in arrays.items()
            }
            array = next(iter(arrays.values()))
            if suffix == ".npz":
                np.savez(file, **arrays)  # type: ignore[arg-type]
            elif suffix == ".mat":
                from scipy.io import savemat

                savemat(file, arrays, oned_as="column")
            elif suffix in TABLE_SUFFIXES:
                self._write_matrix(file, next(iter(arrays)), array)
            else:
                np.save(file, array)

    def _write_matrix(self, file: BinaryIO, name: str, array: np.ndarray) -> None:
        """CSV has no header. The columns of Parquet are `name`, or `name_0`, `name_1`, ..."""
        if array.ndim == 0 or (array.ndim > 2 and array.size == max(array.shape)):
            array = array.ravel()
        if array.ndim > 2:
            format_name = "CSV" if self.spec.suffix == ".csv" else "Parquet"
            raise self.spec.build_error(f"{format_name} cannot store shape {array.shape}. Use .npy")
        if self.spec.suffix == ".csv":
            np.savetxt(file, array, fmt="%s", delimiter=",")
            return
        from lossd_server.io.table.writer import write_table

        names = [name] if array.ndim == 1 else [f"{name}_{index}" for index in range(array.shape[1])]
        write_table(file, ".parquet", [list(zip(names, np.atleast_2d(array.T), strict=True))])


def _get_storage_dtype(dtype: np.dtype) -> np.dtype:
    """Replaces bfloat16, which only safetensors supports, by float32, which represents it exactly."""
    return np.dtype(np.float32) if dtype == BFLOAT16 else dtype


@contextmanager
def open_outputs(
    paths: Mapping[str, Path | None], suffixes: Mapping[str, Collection[str]], inputs: Iterable[ArraySpec]
) -> Iterator[dict[str, OutputFile]]:
    """Yields an `OutputFile` for each path that is not None. If the block raises, no file is replaced."""
    outputs: dict[str, OutputFile] = {}
    input_paths = [spec.path for spec in inputs]
    with ExitStack() as cleanup:
        # SIGTERM then raises KeyboardInterrupt, so that the temporary files are deleted.
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        cleanup.callback(signal.signal, signal.SIGTERM, previous)
        for name, path in paths.items():
            if path is None:
                continue
            spec = ArraySpec(path)
            with spec.wrap_errors("write the file"):
                _check_output_path(spec, suffixes[name], input_paths, outputs.values())
            outputs[name] = cleanup.enter_context(_open_output(spec))
        yield outputs
        # A full disk must be detected before the first file is replaced.
        for output in outputs.values():
            with output.spec.wrap_errors("write the file"), output.temporary_path.open("r+b") as file:
                os.fsync(file.fileno())


@contextmanager
def _open_output(spec: ArraySpec) -> Iterator[OutputFile]:
    """`write_atomically`, whose own errors name the file. The caller's exceptions pass unchanged."""
    with ExitStack() as stack:
        with spec.wrap_errors("write the file"):
            temporary_path = stack.enter_context(write_atomically(spec.path))
        yield OutputFile(spec, temporary_path)
        with spec.wrap_errors("write the file"):
            stack.close()


def _check_output_path(
    spec: ArraySpec, suffixes: Collection[str], input_paths: list[Path], others: Iterable[OutputFile]
) -> None:
    destination = spec.path.resolve()
    if spec.suffix not in suffixes:
        raise spec.build_error(f"unsupported format for this output. Allowed: {', '.join(suffixes)}")
    if any(destination == other.spec.path.resolve() for other in others):
        raise spec.build_error("the path is used for two outputs")
    if destination.exists() and not destination.is_file():
        raise spec.build_error("not a regular file")
    if destination.exists() and any(path.exists() and destination.samefile(path) for path in input_paths):
        raise spec.build_error("cannot overwrite an input file")
