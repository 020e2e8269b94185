"""Starts or connects to a lossd server for the examples."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import lossd


@contextmanager
def run_server() -> Iterator[str]:
    """Runs `lossd serve` on a free loopback port until the block exits, and yields its address."""
    command = [sys.executable, "-m", "lossd_server", "serve", "--listen=127.0.0.1:0", "--log-level=warning"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            if not line.startswith("listening on "):
                sys.exit("lossd serve did not start")
            yield line.split()[-1]
        finally:
            process.terminate()


@contextmanager
def open_client() -> Iterator[lossd.Client]:
    """Yields a client for the server at $LOSSD_ADDRESS, or for a new server if that is unset."""
    if os.environ.get("LOSSD_ADDRESS"):
        with lossd.Client() as client:
            yield client
    else:
        with run_server() as address, lossd.Client(address) as client:
            yield client
