"""Real `lossd serve` processes on loopback."""

import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

LOSSD = (sys.executable, "-m", "lossd_server")


@dataclass
class Server:
    address: str
    process: subprocess.Popen
    metrics_address: str
    log_path: Path

    def read_log(self):
        """Returns the JSON log records written so far."""
        return [json.loads(line) for line in self.log_path.read_text().splitlines() if line.startswith("{")]

    def fetch_metrics_page(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.metrics_address}/metrics", timeout=30) as page:
            return page.read().decode()

    def get_metric(self, name, **labels):
        """Returns the sum of the samples that match `name` and `labels`."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.fetch_metrics_page())
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )


def build_environment(extra=None):
    """Returns this process's environment without the LOSSD_* variables, plus `extra`."""
    return {name: value for name, value in os.environ.items() if not name.startswith("LOSSD_")} | (
        extra or {}
    )


@contextmanager
def run_server(*args, env=None):
    """Runs `lossd serve ARGS` on the CPU and on free ports, unless `args` or `env` override that."""
    defaults = {"LOSSD_LISTEN": "127.0.0.1:0", "LOSSD_METRICS_LISTEN": "127.0.0.1:0", "LOSSD_DEVICE": "cpu"}
    with (
        tempfile.NamedTemporaryFile(suffix=".log") as log,
        subprocess.Popen(
            [*LOSSD, "serve", *map(str, args)],
            env=build_environment(defaults | (env or {})),
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as process,
    ):
        try:
            ready = process.stdout.readline()
            assert ready.startswith("listening on "), (
                f"the server did not start: {Path(log.name).read_text()}"
            )
            yield Server(ready.split()[-1], process, process.stdout.readline().split()[-1], Path(log.name))
        finally:
            process.kill()


@contextmanager
def suspend_server(server):
    """Stops the server process, so that connections are accepted but receive no response."""
    process = psutil.Process(server.process.pid)
    process.suspend()
    try:
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        process.resume()


def wait_until(condition, seconds=60):
    """Polls `condition` until it is true. The timeout only serves to end a failing test."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.02)
