"""`ArraySpec`: the location of an array, and errors that name it."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from lossd import Error, InvalidInput

ARRAY_SUFFIXES = (".npy", ".npz", ".safetensors", ".mat")
BINARY_SUFFIXES = (*ARRAY_SUFFIXES, ".parquet")
"""A file with any other suffix is read as delimited text."""


class FileError(InvalidInput):
    """An `InvalidInput` whose message starts with the file's name."""

    path: Path


class MissingArrayError(FileError):
    """The file has no array with the requested name."""


class EmptyTableError(FileError):
    """The table has a header, but no rows."""


@dataclass(frozen=True)
class ArraySpec:
    """`FILE`, or `FILE:name` to select an array or columns in the file."""

    path: Path
    name: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Splits `text` at the first colon that follows an existing file, or else a suffix."""
        splits = [(text[: colon.start()], text[colon.end() :]) for colon in re.finditer(":", text)]
        for path, name in [(text, None), *splits]:
            if os.path.isfile(path):  # noqa: PTH113 (`Path.is_file` raises for a long name on Python 3.12)
                return cls(Path(path), name)
        return next((cls(Path(path), name) for path, name in splits if Path(path).suffix), cls(Path(text)))

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    @property
    def is_table(self) -> bool:
        return self.suffix not in ARRAY_SUFFIXES

    def __str__(self) -> str:
        return str(self.path) if self.name is None else f"{self.path}:{self.name}"

    def build_error(self, message: str, error_type: type[FileError] = FileError) -> FileError:
        error = error_type(escape_unprintable(f"{self}: {message}"))
        error.path = self.path
        return error

    def resolve_name(self, names: Collection[str]) -> str:
        """Returns the selected one of the file's array `names`. A single array needs no selector."""
        if self.name is not None and self.name in names:
            return self.name
        if not names:
            raise self.build_error("the file contains no arrays")
        if self.name is not None:
            raise self.build_error(
                f"array not found. The file contains: {format_names(names)}", MissingArrayError
            )
        if len(names) > 1:
            raise self.build_error(
                f"the file contains {format_names(names)}. Select one, as in {self.path}:{next(iter(names))}"
            )
        return next(iter(names))

    @contextmanager
    def wrap_errors(self, action: str) -> Iterator[None]:
        """Converts a library's exception to a `FileError` that reads "cannot `action`"."""
        try:
            yield
        except Error:
            raise
        except Exception as error:  # A parser can raise any exception type on a corrupt file.
            message = getattr(error, "strerror", None) or str(error) or type(error).__name__
            raise self.build_error(f"cannot {action}: {' '.join(message.split()):.300}") from error


def format_names(names: Collection[str], max_count: int = 12) -> str:
    shown = ", ".join(f"{name:.40}" for name in list(names)[:max_count])
    return shown if len(names) <= max_count else f"{shown} and {len(names) - max_count} more"


def escape_unprintable(text: str) -> str:
    """Escapes newlines and terminal control characters in `text`."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
