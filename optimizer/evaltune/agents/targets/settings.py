"""What a target is told about its candidate, and what the gateway puts in for it."""

from typing import Any

from evaltune.spec.schema.agent import AgentSpec


def settings_of(spec: AgentSpec) -> dict[str, Any]:
    """Plain JSON, with no key in it."""
    return {
        "instructions": spec.system_prompt,
        **({"prompt": spec.prompt} if spec.prompt else {}),
        **spec.model_dump(mode="json", include={"demos", "params", "response_format"}),
        "model": spec.model and spec.model.model_dump(exclude={"api_key", "api", "headers", "extra_body"}),
    }


def steps_of(spec: AgentSpec, original: AgentSpec) -> dict[str, Any]:
    """A program goes on sending the original's texts."""
    return {
        name: {"matches": original.steps[name].program_texts, **step.model_dump(exclude={"match"})}
        for name, step in spec.steps.items()
    }
