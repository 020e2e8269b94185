"""The `lossd` command."""

from lossd_server.cli.main import app, main

__all__ = ["app", "main"]
