"""An OTLP receiver on loopback, over HTTP or gRPC, that decodes what it gets with the official schema."""

import gzip
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

_SERVICES = {"traces": "trace.v1.TraceService", "metrics": "metrics.v1.MetricsService"}


def plain(attributes):
    return {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in attributes}


@dataclass
class Span:
    raw: object
    resource: dict

    def __post_init__(self):
        self.name, self.attributes = self.raw.name, plain(self.raw.attributes)
        self.trace, self.id, self.parent = self.raw.trace_id, self.raw.span_id, self.raw.parent_span_id


# Tests ask again and again while they wait, so each body is read once.
@cache
def _spans_in(body):
    return [
        Span(span, resource)
        for group in ExportTraceServiceRequest.FromString(body).resource_spans
        for resource in [plain(group.resource.attributes)]
        for scope in group.scope_spans
        for span in scope.spans
    ]


@cache
def _points_in(body):
    return [
        (resource, metric, point)
        for group in ExportMetricsServiceRequest.FromString(body).resource_metrics
        for resource in [plain(group.resource.attributes)]
        for scope in group.scope_metrics
        for metric in scope.metrics
        for point in getattr(metric, metric.WhichOneof("data")).data_points
    ]


class Collector:
    """`mode` is "ok", "hang" or "refuse"."""

    def __init__(self, protocol="http", mode="ok"):
        self.protocol, self.mode = protocol, mode
        self.bodies = {"traces": [], "metrics": []}
        self.headers = []
        self._closing = threading.Event()

    def __enter__(self):
        port = self._serve_grpc() if self.protocol == "grpc" else self._serve_http()
        self.url = f"http://127.0.0.1:{port}"
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._stop()

    @property
    def variables(self):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc" if self.protocol == "grpc" else "http/protobuf",
        }

    def spans(self, name=None):
        return [span for body in self.bodies["traces"] for span in _spans_in(body) if name in (None, span.name)]

    def points(self):
        """(resource, metric, data point), in the order of arrival."""
        return [point for body in self.bodies["metrics"] for point in _points_in(body)]

    def total(self, name, **labels):
        """The sum of each series' last value."""
        last = {
            (resource["service.instance.id"], *sorted(found.items())): point.as_int or point.as_double
            for resource, metric, point in self.points()
            if metric.name == name and labels.items() <= (found := plain(point.attributes)).items()
        }
        assert last, f"no {name} with {labels}"
        return sum(last.values())

    def _take(self, signal, body, headers):
        if self.mode == "hang":
            self._closing.wait()
        elif self.mode == "ok":
            self.bodies[signal].append(body)
            self.headers.append({name.lower(): value for name, value in headers})
        return self.mode == "ok"

    def _serve_http(self):
        take = self._take

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(size := int(self.headers["Content-Length"]))
                if len(body) < size:
                    return
                body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
                taken = take(self.path.removeprefix("/v1/"), body, self.headers.items())
                self.send_response(200 if taken else 401)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        self._stop = lambda: (server.shutdown(), server.server_close())
        return server.server_port

    def _serve_grpc(self):
        def handler(signal):
            def export(body, context):
                if not self._take(signal, body, context.invocation_metadata()):
                    context.abort(grpc.StatusCode.UNAUTHENTICATED, "who?")
                return b""

            methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
            return grpc.method_handlers_generic_handler(f"opentelemetry.proto.collector.{_SERVICES[signal]}", methods)

        server = grpc.server(ThreadPoolExecutor(8), handlers=list(map(handler, _SERVICES)))
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self._stop = lambda: server.stop(0).wait()
        return port
