"""Tool blocks of the built-in agent.

A key with `exclude=True` is one of HoloDeck's that changes no score. It is accepted, but is no part of
the run id and cannot be an axis.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from evaltune.spec.schema.base import Block
from evaltune.spec.schema.model import ModelSpec

Share = Annotated[float, Field(ge=0, le=1)]

_STORES_THAT_FUSE = ("azure-ai-search", "azure-cosmos-nosql", "azure-cosmos-mongo", "qdrant", "weaviate")
_USE_A_FUNCTION = "Remove it, or call your own search from a function tool."


class ToolBase(Block):
    name: str = Field(pattern=r"^[0-9A-Za-z_]+$", max_length=57)
    description: str
    defer_loading: Any = Field(None, exclude=True)


class FunctionSpec(ToolBase):
    type: Literal["function"]
    file: str = Field(min_length=1)
    function: str = Field(pattern=r"^\w+$")
    # Each argument's JSON Schema. Without it, the function's signature describes them.
    parameters: dict[str, dict[str, Any]] | None = None


class McpSpec(ToolBase):
    type: Literal["mcp"]
    transport: Literal["stdio", "http", "sse"] = "stdio"
    command: str | None = None
    args: list[str] = Field(default_factory=list)
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    env_file: str | None = None
    encoding: str = "utf-8"
    config: dict[str, Any] | None = None
    url: str | None = Field(None, pattern=r"^https?://")
    headers: dict[str, str] = Field(default_factory=dict, repr=False)
    terminate_on_close: bool = True
    request_timeout: PositiveFloat = 60
    load_tools: bool = True
    is_retrieval: bool = False
    timeout: Any = Field(None, exclude=True)
    sse_read_timeout: Any = Field(None, exclude=True)
    load_prompts: Any = Field(None, exclude=True)
    registry_name: Any = Field(None, exclude=True)

    @field_validator("transport", mode="before")
    @classmethod
    def _refuse_websocket(cls, transport: Any) -> Any:
        if transport == "websocket":
            raise ValueError("websocket is not supported. Use http, sse or stdio.")
        return transport

    @model_validator(mode="after")
    def _check_address(self) -> Self:
        if self.transport == "stdio" and not self.command:
            raise ValueError("add `command`, or `url` with `transport: http`.")
        if self.transport != "stdio" and not self.url:
            raise ValueError(f"`transport: {self.transport}` needs `url`. Add it.")
        return self


class RetrievalSpec(ToolBase):
    source: str = Field(min_length=1)
    embedding_model: str | None = None
    database: dict[str, Any] | str | None = Field(None, exclude=True, repr=False)

    @field_validator("source")
    @classmethod
    def _refuse_remote_sources(cls, source: str) -> str:
        source = source.removeprefix("file://")
        if "://" in source:
            raise ValueError("a remote source is not supported. Download it, and give its path.")
        return source


class VectorStoreSpec(RetrievalSpec):
    type: Literal["vectorstore"]
    top_k: int = Field(5, ge=1, le=100)
    min_similarity_score: Share | None = None
    chunk_size: PositiveInt = 512
    chunk_overlap: NonNegativeInt = 50
    embedding_dimensions: PositiveInt | None = None
    vector_field: list[str] | str | None = None
    id_field: str | None = None
    meta_fields: list[str] | None = None
    field_separator: str = "\n"
    delimiter: str | None = Field(None, min_length=1, max_length=1)
    record_path: str | None = None
    record_prefix: Any = Field(None, exclude=True)
    meta_prefix: Any = Field(None, exclude=True)

    @model_validator(mode="after")
    def _check_records(self) -> Self:
        for key in ("id_field", "meta_fields", "record_path"):
            if getattr(self, key) and not self.vector_field:
                raise ValueError(f"`{key}` needs `vector_field`, the field of each record to search. Add it.")
        return self


class HierarchicalSpec(RetrievalSpec):
    type: Literal["hierarchical_document"]
    top_k: int = Field(10, ge=1, le=100)
    min_score: Share | None = None
    search_mode: Literal["hybrid", "semantic", "keyword"] = "hybrid"
    semantic_weight: Share = 0.5
    keyword_weight: Share = 0.3
    rrf_k: PositiveInt = 60
    chunking_strategy: Literal["structure", "token"] = "structure"
    max_chunk_tokens: int = Field(800, ge=100, le=2000)
    chunk_overlap: int = Field(50, ge=0, le=200)
    contextual_embeddings: bool = True
    context_model: ModelSpec | None = None
    context_max_tokens: PositiveInt = 100
    exact_weight: Any = Field(None, exclude=True)
    context_concurrency: Any = Field(None, exclude=True)
    extract_definitions: Any = Field(None, exclude=True)
    extract_cross_references: Any = Field(None, exclude=True)
    reranker_model: Any = Field(None, exclude=True, repr=False)
    # These are accepted only while they ask for nothing.
    document_domain: str = Field("none", exclude=True)
    max_subsection_depth: Any = Field(None, exclude=True)
    enable_reranking: bool = Field(False, exclude=True)
    keyword_index: dict[str, Any] | None = Field(None, exclude=True, repr=False)

    @field_validator("document_domain", "max_subsection_depth", "enable_reranking")
    @classmethod
    def _refuse_when_set(cls, value: Any) -> Any:
        if value is not False and value != "none":
            raise ValueError(f"this is not supported. {_USE_A_FUNCTION}")
        return value

    @field_validator("keyword_index")
    @classmethod
    def _refuse_keyword_servers(cls, index: dict[str, Any]) -> dict[str, Any]:
        if index.get("provider", "in-memory") != "in-memory":
            raise ValueError(f"{index['provider']} is not supported: it ranks in its own way. {_USE_A_FUNCTION}")
        return index

    @model_validator(mode="after")
    def _check_hybrid(self) -> Self:
        store = self.database.get("provider") if isinstance(self.database, dict) else None
        if self.search_mode == "hybrid" and store in _STORES_THAT_FUSE:
            raise ValueError(
                f"hybrid search in the `database` {store} is not supported: it ranks in its own way. " + _USE_A_FUNCTION
            )
        return self


def _refuse_prompt_tools(block: Any) -> Any:
    if isinstance(block, dict) and block.get("type") == "prompt":
        raise ValueError("`type: prompt` is not supported. Remove the tool, or write it as a function.")
    return block


ToolSpec = Annotated[
    FunctionSpec | McpSpec | VectorStoreSpec | HierarchicalSpec,
    Discriminator("type"),
    BeforeValidator(_refuse_prompt_tools),
]
