"""Traces and metrics over OTLP. Only `settings` is imported while telemetry is off."""
