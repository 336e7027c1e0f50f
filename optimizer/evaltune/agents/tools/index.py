"""An index in memory, built once from shared calls, and the three ways to rank its passages."""

import asyncio
import re
import zlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from evaltune.agents.tools.chunks import Chunking
from evaltune.agents.tools.documents import Passage
from evaltune.agents.tools.tool import ToolFailedError, ask
from evaltune.models.calls import Call, Caller, Reply
from evaltune.models.catalog import Model
from evaltune.models.chat import Message, Prompt
from evaltune.models.embeddings import Embedder, vectors_of

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

T = TypeVar("T")
R = TypeVar("R")

# A passage's number and its score, best first.
Ranking = list[tuple[int, float]]

# Hosted models refuse a text of over 8,192 tokens, and a request of over 300,000.
_LONGEST_TEXT_BYTES = 16_000
_BATCH_TEXTS, _BATCH_BYTES = 128, 256_000
# How much of a document a model reads to say what one passage is about.
_CONTEXT_CHARS = 20_000
_CALLS_AT_ONCE = 256
# Finer differences are rounding, which can vary between machines.
_DECIMALS = 4
# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|[^\W_\u3040-\u30ff\u4e00-\u9fff]+")


def words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


@dataclass(frozen=True)
class IndexSpec:
    """All that an index depends on. `top_k` and the minimum score are no part of it."""

    documents: str
    # None for records, which are never cut.
    chunking: Chunking | None
    embedder: Embedder | None
    keywords: bool = False
    # Writes a line of context for each passage, of up to `context_tokens`, which is searched with it.
    context_model: Model | None = None
    context_tokens: int = 0


class Index:
    def __init__(self, spec: IndexSpec, documents: Sequence[Passage]) -> None:
        self._spec, self._documents = spec, documents
        self._building = asyncio.Lock()
        self._built = False
        self._pieces: list[tuple[Passage, int, Passage]] = []
        self.passages: Sequence[Passage] = ()

    def __getstate__(self) -> dict[str, Any]:
        """Once it is built, workers need no more than what they search."""
        return vars(self) | {"_building": asyncio.Lock(), "_pieces": []} | ({"_documents": ()} if self._built else {})

    async def build(self, caller: Caller) -> None:
        async with self._building:
            if self._built:
                return
            spec = self._spec
            pieces = self._pieces = self._pieces or await asyncio.to_thread(self._cut)
            self.passages = [passage for _, _, passage in pieces]
            texts = [passage.text for passage in self.passages]
            dry_run = None
            if spec.context_model:
                try:
                    texts = await _each(self._in_context, pieces, caller)
                except ToolFailedError as error:
                    # A dry run goes on, to see the embedding calls.
                    if not error.dry_run:
                        raise
                    dry_run = error
            if spec.embedder:
                self._vectors = await _embed(spec.embedder, texts, caller)
            if dry_run:
                raise dry_run
            if spec.keywords:
                self._keywords = await asyncio.to_thread(_keyword_index, texts)
            self._built = True

    async def by_meaning(self, query: str, count: int, caller: Caller) -> tuple[Ranking, float]:
        """Scores are cosines, from 0. Also gives the seconds that the query's embedding took."""
        assert self._spec.embedder
        reply = await ask(caller, self._spec.embedder.call([_shortened(query)]))
        wanted = vectors_of(reply.value)[0]
        ranking = await asyncio.to_thread(lambda: _best(self._vectors @ wanted, count))
        return [(number, min(1.0, max(0.0, score))) for number, score in ranking], reply.seconds

    async def by_keywords(self, query: str, count: int) -> Ranking:
        """Scores are BM25, as shares of the best one."""
        if not (self._keywords and (asked := words(query))):
            return []
        ranking = await asyncio.to_thread(lambda: _best(self._keywords.get_scores(asked), count))
        return [(number, score / ranking[0][1]) for number, score in ranking if score > 0]

    def _cut(self) -> list[tuple[Passage, int, Passage]]:
        """Each passage, after its document and its position there."""
        chunking = self._spec.chunking
        return [
            (document, position, passage)
            for document in self._documents
            for position, passage in (chunking.cut(document) if chunking else [(0, document)])
        ]

    async def _in_context(self, piece: tuple[Passage, int, Passage], caller: Caller) -> str:
        document, position, passage = piece
        assert self._spec.context_model
        # Neighbours get the same part of the document, which the provider can then cache.
        system = _context_prompt(document, position - position % _CONTEXT_CHARS, self._spec.context_tokens)
        prompt = Prompt(system, [Message("user", f"<passage>\n{passage.text}\n</passage>")])
        completion = await self._spec.context_model.complete(caller, prompt, "embedding")
        # A passage that the model will not describe is searched as it is.
        if completion.failure and completion.failure.kind != "refusal":
            raise ToolFailedError(completion.failure)
        return f"{completion.text}\n\n{passage.text}".strip()


def fused(rankings: Sequence[tuple[float, Ranking]], k: int) -> Ranking:
    """Weighted reciprocal rank fusion, scaled so that a passage that is first in all of them scores 1."""
    total = sum(weight for weight, _ in rankings)
    scores: dict[int, float] = {}
    for weight, ranking in rankings:
        for rank, (number, _) in enumerate(ranking, 1):
            share = weight / total if total else 1 / len(rankings)
            scores[number] = scores.get(number, 0.0) + share * (k + 1) / (k + rank)
    return sorted(((n, round(score, 12)) for n, score in scores.items() if score), key=lambda hit: -hit[1])


@dataclass(frozen=True)
class _SharingCaller:
    caller: Caller

    async def call(self, call: Call) -> Reply:
        return await self.caller.call(replace(call, shared=True))


async def _each(work: Callable[[T, Caller], Awaitable[R]], items: Sequence[T], caller: Caller) -> list[R]:
    """Makes every call shared. No call is left running when one fails, and a dry run sees them all."""
    results: list[R] = []
    dry_run = None
    for start in range(0, len(items), _CALLS_AT_ONCE):
        group = [work(item, _SharingCaller(caller)) for item in items[start : start + _CALLS_AT_ONCE]]
        for result in await asyncio.gather(*group, return_exceptions=True):
            if isinstance(result, ToolFailedError) and result.dry_run:
                dry_run = result
            elif isinstance(result, BaseException):
                raise result
            else:
                results.append(result)
    if dry_run:
        raise dry_run
    return results


@lru_cache(maxsize=16)
def _context_prompt(document: Passage, start: int, tokens: int) -> str:
    return (
        "You prepare passages for a search index. Say where the given passage stands in the document "
        f"and what it is about, in at most {tokens * 3 // 4} words. Write nothing else.\n"
        f"<document>\n{document.origin}\n{document.text[start : start + _CONTEXT_CHARS]}\n</document>"
    )


async def _embed(embedder: Embedder, texts: Sequence[str], caller: Caller) -> "NDArray[np.float32]":
    import numpy as np

    async def vectors(batch: list[str], caller: Caller) -> "NDArray[np.float32]":
        return vectors_of((await ask(caller, embedder.call(batch))).value)

    batches = await asyncio.to_thread(lambda: list(_batches(texts)))
    return await asyncio.to_thread(np.concatenate, await _each(vectors, batches, caller))


def _batches(texts: Sequence[str]) -> Iterator[list[str]]:
    """The texts themselves decide where a batch ends, so that after an edit most batches are reused."""
    batch: list[str] = []
    size = 0
    for text in map(_shortened, texts):
        batch.append(text)
        size += len(encoded := text.encode())
        if zlib.crc32(encoded) % (_BATCH_TEXTS // 2) == 0 or len(batch) == _BATCH_TEXTS or size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _shortened(text: str) -> str:
    return text.encode()[:_LONGEST_TEXT_BYTES].decode(errors="ignore")


def _keyword_index(texts: Sequence[str]) -> Any:
    import bm25s

    if not any(worded := [words(text) for text in texts]):
        return None
    index = bm25s.BM25()
    index.index(worded, show_progress=False)
    return index


def _best(scores: "NDArray[np.float32]", count: int) -> Ranking:
    rounded = scores.astype(float).round(_DECIMALS)
    return [(int(number), float(rounded[number])) for number in (-rounded).argsort(kind="stable")[:count]]
