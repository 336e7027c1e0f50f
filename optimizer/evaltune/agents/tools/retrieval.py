"""`vectorstore` and `hierarchical_document`: search over local files."""

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

from evaltune.agents.tools.chunks import Chunking
from evaltune.agents.tools.documents import Passage, read_documents, read_records, source_files
from evaltune.agents.tools.index import Index, IndexSpec, Ranking, fused
from evaltune.agents.tools.tool import Action, Output
from evaltune.errors import InputError
from evaltune.models.calls import Caller
from evaltune.models.catalog import Catalog, Model
from evaltune.models.chat import ToolOffer
from evaltune.models.embeddings import Embedder
from evaltune.models.local import DEFAULT_EMBEDDING_MODEL
from evaltune.models.schemas import record
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.identity import digest
from evaltune.spec.schema.agent import AgentSpec
from evaltune.spec.schema.model import ModelSpec
from evaltune.spec.schema.tools import HierarchicalSpec, RetrievalSpec, VectorStoreSpec

_PARAMETERS = record(query={"type": "string", "description": "What to search for."})
_NO_EMBEDDINGS = ("anthropic", "bedrock", "vertex")
_DEFAULT_MODELS = {
    "gemini": "gemini-embedding-001",
    "openrouter": "openai/text-embedding-3-small",
    "ollama": "nomic-embed-text:latest",
    "local": DEFAULT_EMBEDDING_MODEL,
}
_DEFAULT_HOSTED_MODEL = "text-embedding-3-small"
_READING_KEYS = {"source", "vector_field", "id_field", "meta_fields", "field_separator", "delimiter", "record_path"}
_MAY_HOLD_KEYS = {"database", "keyword_index", "reranker_model", "context_model"}
# A model that thinks first would otherwise spend all of its tokens on that.
_THINKING_TOKENS = 2000


class RetrievalTool:
    def __init__(self, spec: VectorStoreSpec | HierarchicalSpec, agent: AgentSpec, catalog: Catalog) -> None:
        # Workers get this copy, and no password that they have no use for.
        self._spec = spec.model_copy(update=dict.fromkeys(_MAY_HOLD_KEYS & vars(spec).keys()))
        reading = spec.model_dump_json(include=_READING_KEYS)
        name, documents = catalog.once(("source", reading), lambda: _read(spec, catalog.file))
        catalog.documents.add(name)
        index_spec = _index_spec(name, spec, agent, catalog)
        # An index that no candidate uses any more is dropped. The ledger can give it back for free.
        indexes: WeakValueDictionary[IndexSpec, Index] = catalog.once("indexes", WeakValueDictionary)
        self._index = indexes.setdefault(index_spec, Index(index_spec, documents))

    async def actions(self, caller: Caller) -> list[Action]:
        await self._index.build(caller)
        offer = ToolOffer(f"{self._spec.name}_search", self._spec.description, _PARAMETERS)
        return [Action(offer, self._search, self._spec.name)]

    async def _search(self, arguments: Mapping[str, Any], caller: Caller, place: str) -> Output:
        spec, query = self._spec, arguments["query"]
        if not query.strip():
            return Output("The query is empty.", is_error=True)
        ranking, seconds = await self._rank(query, caller)
        least = (spec.min_similarity_score if isinstance(spec, VectorStoreSpec) else spec.min_score) or 0
        found = [self._index.passages[number] for number, score in ranking[: spec.top_k] if score >= least]
        texts = tuple(f"{passage.text}\n{passage.notes}".strip() for passage in found)
        shown = [f"[{n}] {hit.origin}\n{text}" for n, (hit, text) in enumerate(zip(found, texts, strict=True), 1)]
        return Output("\n\n".join(shown) or "Nothing was found.", retrieved=texts, seconds=seconds)

    async def _rank(self, query: str, caller: Caller) -> tuple[Ranking, float]:
        spec, index = self._spec, self._index
        if isinstance(spec, VectorStoreSpec) or spec.search_mode == "semantic":
            return await index.by_meaning(query, spec.top_k, caller)
        by_keywords = await index.by_keywords(query, spec.top_k)
        if spec.search_mode == "keyword":
            return by_keywords, 0.0
        by_meaning, seconds = await index.by_meaning(query, spec.top_k, caller)
        if not by_keywords:
            return by_meaning, seconds
        return fused([(spec.semantic_weight, by_meaning), (spec.keyword_weight, by_keywords)], spec.rrf_k), seconds


def _read(spec: RetrievalSpec, file: AgentFile) -> tuple[str, Sequence[Passage]]:
    """The source's content, after its hash."""
    source = file.root / spec.source
    table = spec if isinstance(spec, VectorStoreSpec) and spec.vector_field else None
    case_files = [file.spec.test_cases_file, *file.spec.evaluations.optimizer.split_files.values()]
    try:
        files = source_files(source, records=bool(table))
        # Naming the very file, with the field to search, is a choice. Sweeping it up with a folder is not.
        for name in filter(None, case_files if source.is_dir() else ()):
            if (file.root / name).resolve() in {path.resolve() for path in files}:
                raise InputError(f"it holds {name}, so the agent could look up the answers. Move that file.")
        if not (documents := read_records(table, files) if table else read_documents(source, files)):
            raise InputError(f"{source} holds no text. Add some, or name another source.")
    except InputError as error:
        raise InputError(f"{file.source}: tools[name={spec.name}].source: {error}") from None
    return digest([list(document) for document in documents]), documents


def _index_spec(name: str, spec: VectorStoreSpec | HierarchicalSpec, agent: AgentSpec, catalog: Catalog) -> IndexSpec:
    if isinstance(spec, VectorStoreSpec):
        chunking = None if spec.vector_field else Chunking(spec.chunk_size, spec.chunk_overlap)
        return IndexSpec(name, chunking, _embedder(spec, agent, catalog, spec.embedding_dimensions))
    return IndexSpec(
        name,
        Chunking(spec.max_chunk_tokens, spec.chunk_overlap, spec.chunking_strategy == "structure"),
        None if spec.search_mode == "keyword" else _embedder(spec, agent, catalog),
        keywords=spec.search_mode != "semantic",
        context_model=_context_model(spec, catalog) if spec.contextual_embeddings else None,
        context_tokens=spec.context_max_tokens,
    )


def _embedder(spec: RetrievalSpec, agent: AgentSpec, catalog: Catalog, dimensions: int | None = None) -> Embedder:
    assert agent.model
    # As in HoloDeck, a tool that names no model takes the one that another names.
    named = [tool.embedding_model for tool in (spec, *agent.tools) if isinstance(tool, RetrievalSpec)]
    name, provider = next(filter(None, named), None), agent.embedding_provider
    if provider:
        name = name or provider.name
    elif agent.model.provider not in _NO_EMBEDDINGS:
        provider = agent.model
    elif not name or "/" in name or name.endswith(".gguf"):
        provider = ModelSpec(provider="local", name=DEFAULT_EMBEDDING_MODEL)
    if provider is None or provider.provider in _NO_EMBEDDINGS:
        raise InputError(
            f"{catalog.file.source}: embedding_provider: no embeddings come from Anthropic, Bedrock or Vertex AI. "
            "Name another provider, such as\n"
            f"  embedding_provider: {{provider: openai, name: {_DEFAULT_HOSTED_MODEL}}}"
        )
    name = name or _DEFAULT_MODELS.get(provider.provider, _DEFAULT_HOSTED_MODEL)
    return Embedder.of(provider.model_copy(update={"name": name}), catalog, dimensions)


def _context_model(spec: HierarchicalSpec, catalog: Catalog) -> Model:
    if spec.context_model:
        return catalog.model(spec.context_model)
    # The original's model, so that an axis under `model` never asks for a new index.
    model = catalog.file.spec.model
    assert model
    tokens = spec.context_max_tokens + _THINKING_TOKENS * model.likely_thinks
    return catalog.model(model.overruled(temperature=0.0, top_p=None, effort=None, max_tokens=tokens)).sized(tokens)
