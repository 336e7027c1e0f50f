"""HoloDeck's `claude` and `openai` blocks. Keys with `exclude=True` change no score, and are ignored."""

from typing import Any, Literal

from pydantic import Field, PositiveInt, ValidationInfo, field_validator

from evaltune.spec.schema.base import Block

_CLAUDE_CODE_TOOLS = frozenset(
    {"Agent", "Bash", "Edit", "Glob", "Grep", "NotebookEdit", "Read", "Skill", "Task", "TodoWrite"}
    | {"WebFetch", "WebSearch", "Write"}
)
_USE_A_TOOL = "Remove it, or give the agent a function tool or an MCP server for this."


class Backend(Block):
    # The most model calls that one turn of a case may take.
    max_turns: PositiveInt = 20
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    disallowed_tools: list[str] = Field(default_factory=list)
    max_budget_usd: Any = Field(None, exclude=True)
    fallback_model: Any = Field(None, exclude=True)
    max_concurrent_sessions: Any = Field(None, exclude=True)
    session_memory_estimate_mib: Any = Field(None, exclude=True)
    i_understand_this_is_unsafe: Any = Field(None, exclude=True)
    disable_default_hooks: Any = Field(None, exclude=True)
    disable_subprocess_env_scrub: Any = Field(None, exclude=True)

    @property
    def allowed(self) -> list[str] | None:
        raise NotImplementedError

    @property
    def denied(self) -> list[str]:
        return self.disallowed_tools

    @field_validator("max_budget_usd")
    @classmethod
    def _refuse_a_session_budget(cls, _: Any) -> None:
        raise ValueError(
            "a budget for each session is not supported. Under evaluations.optimizer.budget, "
            "set `cost_max` for one case or `max_usd` for the run."
        )


class ClaudeSpec(Backend):
    allowed_tools: list[str] | None = None
    permission_mode: Any = Field(None, exclude=True)
    working_directory: Any = Field(None, exclude=True)
    # These are accepted only while they ask for nothing.
    web_search: bool = Field(False, exclude=True)
    bash: dict[str, Any] | None = Field(None, exclude=True)
    file_system: dict[str, Any] | None = Field(None, exclude=True)
    agents: dict[str, Any] | None = Field(None, exclude=True)
    extended_thinking: dict[str, Any] | None = Field(None, exclude=True)
    setting_sources: list[str] | None = Field(None, exclude=True)

    @property
    def allowed(self) -> list[str] | None:
        return self.allowed_tools

    @field_validator("web_search", "bash", "file_system", "agents", "extended_thinking", "setting_sources")
    @classmethod
    def _refuse_when_on(cls, value: Any, info: ValidationInfo) -> Any:
        match info.field_name:
            case "extended_thinking":
                on, fix = value.get("enabled"), "Set `effort` instead."
            case "setting_sources":
                on, fix = value, "Move what those settings say into `instructions`."
            case "bash":
                on, fix = value.get("enabled"), _USE_A_TOOL
            case "file_system":
                on, fix = any(value.values()), _USE_A_TOOL
            case _:
                on, fix = value, _USE_A_TOOL
        if on:
            raise ValueError(f"this is not supported. {fix}")
        return value

    @field_validator("allowed_tools")
    @classmethod
    def _refuse_built_in_tools(cls, names: list[str]) -> list[str]:
        if built_in := sorted(_CLAUDE_CODE_TOOLS.intersection(name.partition("(")[0] for name in names)):
            raise ValueError(f"Claude Code's own tool {built_in[0]} is not supported. {_USE_A_TOOL}")
        return names


class Permissions(Block):
    allowed_tools: list[str] | None = None
    disallowed_tools: list[str] = Field(default_factory=list)


class OpenAiSpec(Backend):
    permissions: Permissions = Field(default_factory=Permissions)

    @property
    def allowed(self) -> list[str] | None:
        return self.permissions.allowed_tools

    @property
    def denied(self) -> list[str]:
        return self.disallowed_tools + self.permissions.disallowed_tools
