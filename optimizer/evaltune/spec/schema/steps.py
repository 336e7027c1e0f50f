"""The `steps` block: the model calls of the user's own program, as far as they can be tuned."""

from pydantic import Field, field_validator

from evaltune.spec.schema.base import Block
from evaltune.spec.step_templates import fixed_parts


class StepSpec(Block):
    """The calls that share one prompt. In both texts, `{{name}}` stands for a part that varies from call to call."""

    # What the provider gets.
    instructions: str
    # What the program itself sends, where that is not `instructions`.
    match: str | None = None
    model: str | None = Field(None, min_length=1)
    temperature: float | None = Field(None, ge=0, le=2)

    @field_validator("instructions", "match")
    @classmethod
    def _require_fixed_text(cls, text: str | None) -> str | None:
        if text is not None and not "".join(fixed_parts(text)).strip():
            raise ValueError("this has no fixed text, so it would match every call. Write the step's prompt here.")
        return text
