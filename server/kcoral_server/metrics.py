"""`/healthz` and `/metrics` over HTTP. They name no user and no session, and need no token."""

import socket
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kcoral_jupyter.errors import UsageError
from kcoral_server import tasks
from kcoral_server.scheduling.scheduler import SlotRequest
from kcoral_server.server import Server

_STALLED_AFTER = 10
_BUCKETS = (0.1, 1, 10, 60, 300, 1800, 3600, 4 * 3600)
_waits = Histogram(
    "kcoral_wait_seconds", "From a request to its slot.", buckets=_BUCKETS, registry=None
)


def observe_wait(request: SlotRequest) -> None:
    """Record how long a request that has just got its slot was queued."""
    _waits.observe(time.monotonic() - request.submitted)


class _Collector:
    """Reads the server's gauges and counters once a second, for Prometheus.

    The server's own thread takes the readings, so that a scrape touches none of its state.
    """

    def __init__(self, server: Server) -> None:
        self._server = server
        tasks.repeat(1, self._read)

    def collect(self) -> list[Metric]:
        return self._readings

    def _read(self) -> None:
        self._readings = list(self._families())

    def _families(self) -> Iterator[Metric]:
        server = self._server
        where = ["host", "device"]
        yield (slots := GaugeMetricFamily("kcoral_slots", "Slots on offer.", labels=where))
        yield (taken := GaugeMetricFamily("kcoral_slots_taken", "Slots in use.", labels=where))
        for device in server.backend.devices():
            labels = [device.host, "cpu" if device.index is None else str(device.index)]
            slots.add_metric(labels, device.slots)
            taken.add_metric(labels, device.slots_taken)
        queued = server.scheduler.queued
        active = server.scheduler.active
        longest = max((time.monotonic() - each.submitted for each in queued), default=0)
        yield GaugeMetricFamily("kcoral_requests_active", "Requests with a slot.", len(active))
        yield GaugeMetricFamily("kcoral_requests_queued", "Requests that wait.", len(queued))
        yield GaugeMetricFamily("kcoral_longest_wait_seconds", "Of those that wait.", longest)
        received = server.listener.bytes_received
        yield CounterMetricFamily("kcoral_received_bytes", "From clients.", received)
        yield CounterMetricFamily("kcoral_sent_bytes", "To clients.", server.connections.bytes_sent)


def serve(server: Server, host: str, port: int) -> int:
    """Start serving HTTP on a thread of its own. Returns the port."""
    registry = CollectorRegistry()
    registry.register(_Collector(server))
    registry.register(_waits)

    def page(path: str) -> tuple[int, bytes]:
        if path == "/metrics":
            return 200, generate_latest(registry)
        if path != "/healthz":
            return 404, b"Try /healthz or /metrics.\n"
        is_stalled = time.monotonic() - server.last_tick > _STALLED_AFTER
        return (503, b"stalled\n") if is_stalled else (200, b"ok\n")

    class _Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, body = page(self.path.partition("?")[0])
            self.send_response(status)
            self.send_header("Content-Type", CONTENT_TYPE_LATEST)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args: Any) -> None:
            """Requests are not logged."""

    class _HttpServer(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def handle_error(self, *args: Any) -> None:
            """A scraper that hangs up is no news."""

    try:
        http = _HttpServer((host, port), _Handler)
    except OSError as error:
        raise UsageError(f"Cannot listen on --metrics-port {port}: {error.strerror}.") from None
    threading.Thread(target=http.serve_forever, daemon=True).start()
    return http.server_port
