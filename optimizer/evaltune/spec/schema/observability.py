"""The `observability` block."""

from typing import Any, Literal

from pydantic import Field, PositiveInt, field_validator

from evaltune.spec.schema.base import Block


class TracesSpec(Block):
    enabled: bool = True
    # The share of rollouts that get spans. The run's own spans are always kept.
    sample_rate: float = Field(1.0, ge=0, le=1)
    max_queue_size: PositiveInt = 2048
    max_export_batch_size: PositiveInt = 512
    schedule_delay_millis: PositiveInt = 2000
    # HoloDeck accepts these. Spans never hold content here, so there is nothing to capture or redact.
    capture_content: bool = False
    capture_evaluation_content: bool = False
    redaction_patterns: list[str] = Field(default_factory=list)


class MetricsSpec(Block):
    enabled: bool = True
    export_interval_ms: PositiveInt = 5000


class OtlpSpec(Block):
    """A key that is left out comes from its OTEL_EXPORTER_OTLP_* variable."""

    enabled: bool = True
    endpoint: str | None = None
    protocol: Literal["grpc", "http", "http/protobuf"] | None = None
    # Not typed further, so that a validation error cannot echo a secret.
    headers: dict[str, Any] = Field(default_factory=dict, repr=False)
    timeout_ms: PositiveInt | None = None
    compression: Literal["gzip", "deflate", "none"] | None = None
    insecure: bool | None = None

    @field_validator("headers")
    @classmethod
    def _check_headers(cls, headers: dict[str, Any]) -> dict[str, Any]:
        for name, value in headers.items():
            if not isinstance(value, str | int):
                raise ValueError(f"the value of '{name}' must be text, such as \"${{OTLP_TOKEN}}\".")
        return headers


class ExportersSpec(Block):
    otlp: OtlpSpec = Field(default_factory=OtlpSpec)
    # HoloDeck accepts these. Only OTLP is sent here.
    console: dict[str, Any] | None = None
    prometheus: dict[str, Any] | None = None
    azure_monitor: dict[str, Any] | None = Field(None, repr=False)


class ObservabilitySpec(Block):
    # Left out, the OTEL_* variables decide.
    enabled: bool | None = None
    service_name: str | None = None
    resource_attributes: dict[str, str | bool | int | float] = Field(default_factory=dict)
    traces: TracesSpec = Field(default_factory=TracesSpec)
    metrics: MetricsSpec = Field(default_factory=MetricsSpec)
    exporters: ExportersSpec = Field(default_factory=ExportersSpec)
    # HoloDeck accepts these, and they change nothing here.
    disable_provider_tracing: bool = False
    logs: dict[str, Any] | None = None
