"""What a target is told about its candidate."""

from typing import Any

from evaltune.spec.schema.agent import AgentSpec


def settings_of(spec: AgentSpec) -> dict[str, Any]:
    """Plain JSON, with no key in it."""
    return {
        "instructions": spec.system_prompt,
        **spec.model_dump(mode="json", include={"demos", "params", "response_format"}),
        "model": spec.model and spec.model.model_dump(exclude={"api_key"}),
    }
