"""Records each call in the log and in Prometheus metrics."""

import logging
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from math import inf
from time import monotonic

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from lossd import Error
from lossd._protocol.address import Address
from lossd_server.backends.base import Backend
from lossd_server.service.admission import AdmissionController
from lossd_server.service.authentication import Caller

logger = logging.getLogger(__name__)

_LATENCY_BUCKETS = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, inf)
_LABEL_NAMES = ("method", "transport", "loss", "token")


@dataclass(slots=True)
class CallStatistics:
    """The measurements of one call. Its metric labels have low cardinality and are never client-supplied."""

    method: str
    transport: str
    caller: Caller
    start_time: float
    loss: str = ""
    queue_seconds: float = 0.0
    compute_seconds: float = 0.0
    received_bytes: int = 0
    sent_bytes: int = 0
    compute_start_time: float | None = None
    """Set while the call computes."""

    def stop_compute_timer(self) -> None:
        start_time, self.compute_start_time = self.compute_start_time, None
        if start_time is not None:
            self.compute_seconds += monotonic() - start_time


@dataclass(slots=True)
class _CallTotals:
    """The sums over the calls that have equal labels."""

    call_buckets: list[int] = field(default_factory=lambda: [0] * len(_LATENCY_BUCKETS))
    queue_buckets: list[int] = field(default_factory=lambda: [0] * len(_LATENCY_BUCKETS))
    call_seconds: float = 0.0
    queue_seconds: float = 0.0
    compute_seconds: float = 0.0
    received_bytes: int = 0
    sent_bytes: int = 0


class _DeviceCollector(Collector):
    """Reads the GPU's state at each scrape."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def collect(self) -> Iterator[Metric]:
        if self._backend.is_device_lost:
            return
        statistics = self._backend.get_device_statistics()
        for name, description, value in (
            ("pool_bytes", "GPU memory held by this server, in use or idle.", statistics.pool_bytes),
            ("used_bytes", "GPU memory held by all processes.", statistics.used_bytes),
            ("total_bytes", "The GPU's memory.", statistics.total_bytes),
            ("utilization_ratio", "Fraction of recent time in which a kernel ran.", statistics.utilization),
        ):
            yield GaugeMetricFamily(f"lossd_device_{name}", description, value)
        transfers = CounterMetricFamily(
            "lossd_device_transfer_bytes", "Array bytes copied between host and GPU.", labels=["direction"]
        )
        for direction, byte_count in statistics.transferred_bytes.items():
            transfers.add_metric([direction], byte_count)
        yield transfers


def add_gauge(name: str, description: str, read_value: Callable[[], float]) -> None:
    """Exports `read_value()` as `lossd_NAME`. Each scrape calls it, on another thread."""
    prometheus.Gauge(f"lossd_{name}", description).set_function(read_value)


def add_labelled_gauge(
    name: str, description: str, label: str, read_values: Callable[[], Mapping[str, float]]
) -> None:
    """Like `add_gauge`, with one series for each key of `read_values()`."""
    gauge = prometheus.Gauge(f"lossd_{name}", description, [label])
    for key in read_values():
        gauge.labels(key).set_function(lambda key=key: read_values()[key])  # type: ignore[misc]


class Metrics(Collector):
    """Adds calls up in plain numbers, because the library's locked counters are slow beside a small call."""

    def __init__(self, admission: AdmissionController, backend: Backend) -> None:
        self._totals: defaultdict[tuple[str, ...], _CallTotals] = defaultdict(_CallTotals)
        prometheus.disable_created_metrics()
        self._errors = prometheus.Counter("lossd_errors", "Calls that failed.", (*_LABEL_NAMES, "code"))
        prometheus.REGISTRY.register(self)
        for name, description, read_value in (
            ("memory_in_use_bytes", "Host memory reserved by calls.", lambda: admission.host.used),
            ("memory_limit_bytes", "Host memory limit.", lambda: admission.host.limit),
            ("device_memory_in_use_bytes", "GPU memory reserved by calls.", lambda: admission.device.used),
            ("device_memory_limit_bytes", "GPU memory limit.", lambda: admission.device.limit),
        ):
            add_gauge(name, description, read_value)
        if not backend.uses_host_memory:
            prometheus.REGISTRY.register(_DeviceCollector(backend))

    def collect(self) -> list[Metric]:
        calls, compute, received, sent = counters = [
            CounterMetricFamily(f"lossd_{name}", description, labels=_LABEL_NAMES)
            for name, description in (
                ("calls", "Completed calls, including failed ones."),
                ("compute_seconds", "Time that calls spent computing."),
                ("received_bytes", "Tensor bytes in requests."),
                ("sent_bytes", "Tensor bytes in responses."),
            )
        ]
        latency, queue_wait = histograms = [
            HistogramMetricFamily(f"lossd_{name}", description, labels=_LABEL_NAMES)
            for name, description in (
                ("call_seconds", "Time from request header to response."),
                ("queue_wait_seconds", "Time queued for memory or a thread."),
            )
        ]
        bounds = [floatToGoString(bound) for bound in _LATENCY_BUCKETS]
        for labels, totals in self._totals.copy().items():
            calls.add_metric(labels, sum(totals.call_buckets))
            compute.add_metric(labels, totals.compute_seconds)
            received.add_metric(labels, totals.received_bytes)
            sent.add_metric(labels, totals.sent_bytes)
            for histogram, counts, seconds in (
                (latency, totals.call_buckets, totals.call_seconds),
                (queue_wait, totals.queue_buckets, totals.queue_seconds),
            ):
                histogram.add_metric(labels, list(zip(bounds, accumulate(counts), strict=True)), seconds)
        return [*counters, *histograms]

    def start_http_server(self, address: Address) -> Address:
        """Serves the metrics on `address`, and returns it with the bound port."""
        try:
            server, _ = prometheus.start_http_server(address.port, address.host)
        except OSError as error:
            raise Error(f"cannot listen on {address} for metrics: {error.strerror}") from error
        return address._replace(port=server.server_port)

    def record_call(self, statistics: CallStatistics, code: str = "OK", details: str = "") -> None:
        statistics.stop_compute_timer()  # A cancelled call's thread may still be running.
        seconds = monotonic() - statistics.start_time
        labels = statistics.method, statistics.transport, statistics.loss, statistics.caller.name
        totals = self._totals[labels]
        totals.call_seconds += seconds
        totals.call_buckets[bisect_left(_LATENCY_BUCKETS, seconds)] += 1
        totals.queue_seconds += statistics.queue_seconds
        totals.queue_buckets[bisect_left(_LATENCY_BUCKETS, statistics.queue_seconds)] += 1
        totals.compute_seconds += statistics.compute_seconds
        totals.received_bytes += statistics.received_bytes
        totals.sent_bytes += statistics.sent_bytes
        if code != "OK":
            self._errors.labels(*labels, code).inc()
        # NOT_FOUND is routine: it precedes the first upload of every head.
        level = logging.DEBUG if code in ("OK", "NOT_FOUND") else logging.INFO
        if logger.isEnabledFor(level):
            fields = dict(
                zip(_LABEL_NAMES, labels, strict=True),
                peer=statistics.caller.peer,
                code=code,
                details=details,
            )
            logger.log(level, "call", extra=fields | {"seconds": round(seconds, 6)})
