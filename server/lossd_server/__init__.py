"""The server of lossd, and `LocalClient`, which runs its engine in this process."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lossd_server.local_client import LocalClient

__all__ = ["LocalClient"]


def __getattr__(name: str) -> Any:
    # Imported on first access, so that `lossd --help` does not load the engine.
    if name == "LocalClient":
        from lossd_server.local_client import LocalClient

        return LocalClient
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
