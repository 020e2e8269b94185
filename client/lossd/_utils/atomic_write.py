"""Atomic replacement of files."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields an empty temporary file that replaces `path` if the block succeeds, and is deleted otherwise.

    The temporary file is in the destination's directory and has the suffix of `path`. A symbolic link is
    followed. An existing file keeps its mode and, if this process may set them, its group and owner.

    Raises:
        OSError: The file cannot be written. An error about the temporary file names `path` instead.
    """
    destination = Path(os.path.realpath(path))
    temporary_path = destination.parent / f".lossd-{secrets.token_hex(8)}{Path(path).suffix}"
    try:
        previous = destination.stat() if destination.exists() else None
        # The new contents of a private file must not be readable while they are being written.
        temporary_path.touch(0o666 if previous is None else 0o600, exist_ok=False)
        try:
            yield temporary_path
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
            if previous is not None:
                _copy_permissions(previous, temporary_path)
            temporary_path.replace(destination)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        if error.filename == str(temporary_path):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise


def _copy_permissions(source: os.stat_result, path: Path) -> None:
    if os.name == "posix":
        # Changing the group requires membership of it, and changing the owner requires root.
        with suppress(OSError):
            os.chown(path, -1, source.st_gid)
            os.chown(path, source.st_uid, -1)
    path.chmod(stat.S_IMODE(source.st_mode))
