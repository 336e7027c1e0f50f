"""Whether telemetry is on and where it goes: the `observability` block first, then the OTEL_* variables."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Literal
from urllib.parse import unquote, urlsplit

from evaltune.errors import InputError
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.schema.observability import ObservabilitySpec
from evaltune.spec.variables import expand_text

Signal = Literal["traces", "metrics"]

_GRPC_PORT, _HTTP_PORT = 4317, 4318
_HEADER_NAME = re.compile(r"[a-z0-9_.-]+")
# HoloDeck's blocks that do nothing here: whether one that is written is on by default, and what serves instead.
_UNUSED = {
    "logs": (True, "A run's log is its events.jsonl."),
    "exporters.console": (True, "--progress json prints the events."),
    "exporters.prometheus": (False, "Have a collector forward OTLP to it."),
    "exporters.azure_monitor": (False, "Have a collector forward OTLP to it."),
}


@dataclass(frozen=True)
class Destination:
    signal: Signal
    grpc: bool
    endpoint: str
    headers: Mapping[str, str] = field(repr=False)
    timeout: float
    compression: str
    insecure: bool

    @property
    def address(self) -> str:
        """For messages: without the user name, password and query that a URL can hold."""
        return _authority(self.endpoint).rpartition("@")[2]


@dataclass(frozen=True)
class Settings:
    traces: Destination | None
    metrics: Destination | None
    resource: Mapping[str, str | bool | int | float]
    sample_rate: float
    queue_size: int
    batch_size: int
    span_millis: float
    metric_millis: float


def read_settings(file: AgentFile) -> Settings | None:
    """None when nothing is to be sent."""
    block = file.spec.observability
    # Compose and Kubernetes pass an unset variable on as an empty one.
    env = {name: value.strip() for name, value in file.environment.items() if value.strip()}
    off = block.enabled is False or not block.exporters.otlp.enabled
    if off or env.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    traces, metrics = _destination(file, env, "traces"), _destination(file, env, "metrics")
    if not (traces or metrics):
        return None

    def number(group: str, key: str, variable: str) -> float:
        spec = getattr(block, group)
        written = key in spec.model_fields_set or variable not in env
        return float(getattr(spec, key)) if written else _number(env, variable)

    resource = {"service.name": "evaltune", **_pairs(env, "OTEL_RESOURCE_ATTRIBUTES"), **block.resource_attributes}
    if name := block.service_name or env.get("OTEL_SERVICE_NAME"):
        resource["service.name"] = name
    return Settings(
        traces,
        metrics,
        resource,
        sample_rate=_sample_rate(block, env),
        queue_size=math.ceil(number("traces", "max_queue_size", "OTEL_BSP_MAX_QUEUE_SIZE")),
        batch_size=math.ceil(number("traces", "max_export_batch_size", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE")),
        span_millis=number("traces", "schedule_delay_millis", "OTEL_BSP_SCHEDULE_DELAY"),
        metric_millis=number("metrics", "export_interval_ms", "OTEL_METRIC_EXPORT_INTERVAL"),
    )


def ignored_keys(block: ObservabilitySpec) -> Iterator[str]:
    """What the user has switched on, and will not get."""
    if block.enabled is False:
        return
    for key, (on_unless_stated, instead) in _UNUSED.items():
        written = attrgetter(key)(block)
        if written is not None and written.get("enabled", on_unless_stated):
            yield f"observability.{key} is not used. {instead}"
    if block.traces.capture_content or block.traces.capture_evaluation_content:
        yield "observability.traces asks for content, but spans never hold any. It is in report.html."


def _destination(file: AgentFile, env: Mapping[str, str], signal: Signal) -> Destination | None:
    block = file.spec.observability
    otlp, key = block.exporters.otlp, f"{file.source}: observability.exporters.otlp"

    def variable(suffix: str) -> str:
        own = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{suffix}"
        return own if own in env else f"OTEL_EXPORTER_OTLP_{suffix}"

    exporters = env.get(f"OTEL_{signal.upper()}_EXPORTER", "").lower()
    asked = block.enabled or variable("ENDPOINT") in env or "otlp" in exporters
    if not (asked and getattr(block, signal).enabled) or (exporters and "otlp" not in exporters):
        return None
    endpoint = otlp.endpoint or env.get(variable("ENDPOINT"), "")
    port = _port(endpoint, f"{key}.endpoint" if otlp.endpoint else variable("ENDPOINT"))
    # The block's default is HoloDeck's, and the variables' is the OpenTelemetry specification's.
    usual = "grpc" if port == _GRPC_PORT or (block.enabled and (otlp.endpoint or not endpoint)) else "http"
    protocol = otlp.protocol or env.get(variable("PROTOCOL"), "http" if port == _HTTP_PORT else usual).lower()
    if protocol not in ("grpc", "http", "http/protobuf", "http/json"):
        raise InputError(f"{variable('PROTOCOL')} is '{protocol}'. Set it to grpc or http/protobuf.")
    grpc = protocol == "grpc"
    endpoint = endpoint or f"http://localhost:{_GRPC_PORT if grpc else _HTTP_PORT}"
    if "://" not in endpoint:
        stated = env.get(variable("INSECURE"), "true" if otlp.endpoint else "false").lower() == "true"
        endpoint = f"{'http' if (stated if otlp.insecure is None else otlp.insecure) else 'https'}://{endpoint}"
    if not grpc and (otlp.endpoint or signal.upper() not in variable("ENDPOINT")):
        url = urlsplit(endpoint)
        base = re.sub(r"/v1/(traces|metrics)$", "", url.path.rstrip("/"))
        endpoint = url._replace(path=f"{base}/v1/{signal}").geturl()
    headers = _checked(_pairs(env, variable("HEADERS")), variable("HEADERS"))
    written = {n: expand_text(str(v), file.environment, f"{key}.headers.{n}") for n, v in otlp.headers.items()}
    timeout = _number(env, variable("TIMEOUT")) if variable("TIMEOUT") in env else 10
    compression = otlp.compression or env.get(variable("COMPRESSION"), "none").lower()
    if compression not in ("gzip", "deflate", "none"):
        raise InputError(f"{variable('COMPRESSION')} is '{compression}'. Set it to gzip, deflate or none.")
    return Destination(
        signal,
        grpc,
        endpoint,
        headers | _checked(written, f"{key}.headers"),
        otlp.timeout_ms / 1000 if otlp.timeout_ms else timeout,
        compression,
        insecure=endpoint.startswith("http://"),
    )


def _authority(endpoint: str) -> str:
    return urlsplit(endpoint if "://" in endpoint else f"//{endpoint}").netloc


def _port(endpoint: str, source: str) -> int | None:
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"http://{endpoint}")
        if not endpoint or (url.hostname and url.scheme in ("http", "https")):
            return url.port
    except ValueError:
        pass
    raise InputError(f"{source} is not a collector's address. Give one such as http://localhost:4317.")


def _pairs(env: Mapping[str, str], variable: str) -> dict[str, str]:
    items = [item.partition("=") for item in env.get(variable, "").split(",") if item.strip()]
    if not all(sign for _, sign, _ in items):
        raise InputError(f"{variable} must be name=value pairs with commas between them.")
    return {unquote(name).strip(): unquote(value).strip() for name, _, value in items}


def _checked(headers: Mapping[str, str], source: str) -> dict[str, str]:
    tidy = {name.lower(): value.strip() for name, value in headers.items()}
    for name, value in tidy.items():
        if not (_HEADER_NAME.fullmatch(name) and value.isascii() and value.isprintable()):
            # Not even the name is shown: with a slip in the syntax, it is a part of the secret.
            raise InputError(f"{source}: a header holds characters that no header may have. Copy it again.")
    return tidy


def _number(env: Mapping[str, str], variable: str, *, share: bool = False) -> float:
    try:
        value = float(env[variable])
    except ValueError:
        value = math.nan
    if not (0 <= value <= 1 if share else 0 < value < 1e9):
        wanted = "from 0 to 1" if share else "above 0"
        raise InputError(f"{variable} is '{env[variable]}'. Set it to a number {wanted}.")
    return value


def _sample_rate(block: ObservabilitySpec, env: Mapping[str, str]) -> float:
    sampler = "" if "sample_rate" in block.traces.model_fields_set else env.get("OTEL_TRACES_SAMPLER", "")
    if sampler.endswith("traceidratio") and "OTEL_TRACES_SAMPLER_ARG" in env:
        return _number(env, "OTEL_TRACES_SAMPLER_ARG", share=True)
    return 0.0 if sampler.endswith("always_off") else block.traces.sample_rate
