"""The `steps` block: the model calls of the user's own program, as far as they can be tuned."""

from pydantic import Field, field_validator

from evaltune.spec.schema.base import Block
from evaltune.spec.step_templates import fixed_parts


class StepSpec(Block):
    """The calls that share one prompt. In both texts, `{{name}}` stands for a part that varies from call to call."""

    # What the provider gets.
    instructions: str
    # What the program itself sends, where that is not `instructions`. A list if it may be any of several.
    match: str | list[str] | None = None
    model: str | None = Field(None, min_length=1)
    temperature: float | None = Field(None, ge=0, le=2)

    @property
    def program_texts(self) -> list[str]:
        """A call belongs to the step if its prompt matches any of these."""
        return [*_listed(self.match), self.instructions]

    @field_validator("instructions", "match")
    @classmethod
    def _require_fixed_text(cls, texts: str | list[str] | None) -> str | list[str] | None:
        if not all("".join(fixed_parts(text)).strip() for text in _listed(texts)):
            raise ValueError("this has no fixed text, so it would match every call. Write the step's prompt here.")
        return texts


def _listed(texts: str | list[str] | None) -> list[str]:
    return [texts] if isinstance(texts, str) else texts or []
