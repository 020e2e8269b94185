"""Values that are loaded again when their files change."""

import logging
from collections.abc import Callable
from pathlib import Path

from lossd import InvalidInput

logger = logging.getLogger(__name__)


class Reloadable[T]:
    """Holds the latest valid result of `load`, which reads `paths` and may raise `InvalidInput`."""

    def __init__(self, name: str, load: Callable[[], T], *paths: Path | None) -> None:
        self.name, self._load, self._paths = name, load, [path for path in paths if path]
        self._loaded_version = self._polled_version = self._read_version()
        self.value = load()
        self.has_failed = False
        """Whether the latest reload failed."""

    def poll_files(self, force: bool) -> bool:
        """Reloads if `force` is set or a file has changed. Returns whether `value` was replaced."""
        previous_version, self._polled_version = self._polled_version, self._read_version()
        # A file that is being written may parse, so it must be unchanged for two polls.
        if not (force or previous_version == self._polled_version != self._loaded_version):
            return False
        self._loaded_version = self._polled_version
        try:
            for path in self._paths:
                if path.is_fifo():
                    raise InvalidInput(f"{path} is a pipe, which can be read only once")
            self.value = self._load()
        except (InvalidInput, OSError) as error:
            self.has_failed = True
            logger.error(f"reload failed, so the previous {self.name} stay", extra={"details": str(error)})
            return False
        self.has_failed = False
        logger.info(f"reloaded the {self.name}")
        return True

    def _read_version(self) -> list[object]:
        return [_read_file_version(path) for path in self._paths]


def _read_file_version(path: Path) -> object:
    try:
        status = path.stat()  # This follows the symbolic link that Kubernetes replaces.
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
