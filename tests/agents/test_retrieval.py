"""Retrieval over local files, with embeddings from a loopback server."""

import asyncio
import json
import re
from collections import Counter

import pytest

import evaltune
from evaltune.agents.build import build_agent
from evaltune.errors import InputError
from evaltune.models.calls import Reply
from evaltune.models.catalog import Catalog
from evaltune.models.local import DEFAULT_EMBEDDING_MODEL
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.case_files.rows import parse_cases
from tests.support.server import ModelServer, Say
from tests.support.tools import Embeddings, offered, results, write_agent

CONTAINS = [{"type": "standard", "metric": "contains"}]
GUIDE = """# Guide

## Returns
Send it back within thirty days.

```
# not a heading
```

## Shipping
### Abroad
Parcels abroad take two weeks.
"""


def searcher(request):
    """Searches for the question, and answers with what it found."""
    if "<passage>" in request.input:
        return "About refunds." if "thirty" in request.input else "About delivery."
    if found := results(request):
        return found[-1]
    return Say(tools=((next(iter(offered(request))), {"query": request.input}),))


@pytest.fixture
def embeddings():
    return Embeddings()


@pytest.fixture
def server(embeddings):
    with ModelServer(searcher, routes=[embeddings.route]) as running:
        yield running


def store(source="docs", **more):
    return {"type": "vectorstore", "name": "kb", "description": "Facts.", "source": source} | more


def hierarchy(**more):
    return store("guide.md", type="hierarchical_document", contextual_embeddings=False) | more


def write_facts(folder, count):
    """For each question, a decoy that is nearer to it than the passage with its answer."""
    (folder / "docs").mkdir()
    for n in range(count):
        (folder / "docs" / f"{n}.md").write_text(f"item{n} part{n} kind{n} costs price{n}x")
        (folder / "docs" / f"{n}.txt").write_text(f"item{n} part{n} kind{n}")
    return [{"input": f"item{n} part{n} kind{n}?", "ground_truth": f"price{n}x"} for n in range(count)]


def found(folder, server, tool, question):
    """What the model is shown."""
    cases = [{"input": question, "ground_truth": "?"}]
    evaltune.evaluate(write_agent(folder, server.url, [tool], cases), workers=0, fresh=True)
    return results(server.requests[-1])[0]


def origins(text):
    return re.findall(r"^\[\d+\] (.*)", text, re.MULTILINE)


def test_tuning_top_k_and_the_minimum_score_embeds_each_text_once(tmp_path, server, embeddings):
    axes = [
        {"path": "tools[name=kb].top_k", "type": "int", "range": [1, 4]},
        {"path": "tools[name=kb].min_similarity_score", "type": "float", "range": [0.0, 0.9]},
    ]
    search = {"axes": {"numeric": axes}, "max_cycles": 1, "acceptance": {"repeats": 2}}
    search["numeric_phase"] = {"max_trials": 4}
    cases = write_facts(tmp_path, 40)
    path = write_agent(tmp_path, server.url, [store(top_k=1)], cases, metrics=CONTAINS, search=search)
    run = evaltune.optimize(path, workers=0)
    assert run.verdict == "improved"
    assert AgentFile.read(run.best).spec.tools[0].top_k > 1
    assert max(Counter(embeddings.texts).values()) == 1
    assert run.summary["calls"] == len(server.requests) + len(embeddings.requests)


def test_the_index_is_billed_but_is_no_cases_cost(tmp_path, server, embeddings):
    cases = write_facts(tmp_path, 12)
    prices = {"gpt-4o-mini": {"input": 0, "output": 0}, "text-embedding-3-small": {"input": 1e6, "output": 0}}
    search = {"budget": {"prices": prices}}
    path = write_agent(tmp_path, server.url, [store()], cases[:10], metrics=CONTAINS, search=search)
    result = evaltune.compare(path, path, workers=0)
    assert result.usd == pytest.approx(sum(len(text) // 4 + 1 for text in embeddings.texts))
    assert result.a["usd_per_case"] == pytest.approx(len(cases[0]["input"]) // 4 + 1)


def test_a_cap_that_cannot_pay_for_the_index_is_refused(tmp_path, server, embeddings):
    path = write_agent(tmp_path, server.url, [store()], write_facts(tmp_path, 300)[:2], metrics=CONTAINS)
    with pytest.raises(InputError, match="max_calls is 4"):
        evaltune.evaluate(path, workers=0, max_calls=4)
    assert not embeddings.requests


def test_an_edited_source_starts_a_new_run_that_embeds_only_what_is_near_the_edit(tmp_path, server, embeddings):
    cases = write_facts(tmp_path, 400)[:12]
    search = {"candidates": [{"patch": {"tools[name=kb].top_k": 2}}]}
    path = write_agent(tmp_path, server.url, [store(top_k=1)], cases, metrics=CONTAINS, search=search)
    first = evaltune.optimize(path, workers=0)
    assert len(embeddings.texts) > 800
    embeddings.requests.clear()
    assert evaltune.optimize(path, workers=0).folder == first.folder
    (tmp_path / "docs" / "00.md").write_text("A new first page.")
    assert evaltune.optimize(path, workers=0).folder != first.folder
    assert "A new first page." in embeddings.texts
    assert len(embeddings.texts) <= 256


def test_top_k_and_the_minimum_score_cut_the_ranking(tmp_path, server):
    question = write_facts(tmp_path, 5)[3]["input"]
    assert origins(found(tmp_path, server, store(top_k=3), question))[:2] == ["3.txt", "3.md"]
    assert origins(found(tmp_path, server, store(top_k=1), question)) == ["3.txt"]
    # The cosine of three words with five that hold them is 0.7746.
    assert origins(found(tmp_path, server, store(min_similarity_score=0.77), question)) == ["3.txt", "3.md"]
    assert origins(found(tmp_path, server, store(min_similarity_score=0.78), question)) == ["3.txt"]
    assert found(tmp_path, server, store(min_similarity_score=0.5), "else") == "Nothing was found."


def test_chunks_keep_to_their_size_and_lose_no_word(tmp_path, server, embeddings):
    words = [f"word{n}" for n in range(500)]
    (tmp_path / "long.txt").write_text(" ".join(words))
    found(tmp_path, server, store("long.txt", chunk_size=50, chunk_overlap=10), "word7")
    chunks = embeddings.texts[:-1]
    assert max(map(len, chunks)) <= 200
    uses = Counter(word for chunk in chunks for word in chunk.split())
    assert (set(uses), max(uses.values())) == (set(words), 2)


@pytest.mark.parametrize(
    ("name", "text", "keys"),
    [
        ("faq.csv", "\ufeffid;q;a;topic\r\n1;reset password;Click.;login\r\n2;late parcel;Wait.;post\r\n", {}),
        (
            "faq.json",
            '{"data": {"rows": [{"id": 1, "q": "reset password", "a": "Click.", "topic": "login"}]}}',
            {"record_path": "data.rows"},
        ),
    ],
)
def test_records_are_searched_by_some_fields_and_shown_with_others(tmp_path, server, embeddings, name, text, keys):
    (tmp_path / name).write_bytes(text.encode())
    tool = store(name, id_field="id", vector_field=["q", "a"], meta_fields=["topic"], top_k=1, **keys)
    assert found(tmp_path, server, tool, "password") == "[1] 1\nreset password\nClick.\ntopic: login"
    assert embeddings.texts[0] == "reset password\nClick."


def test_a_pdf_is_searched_by_its_text(tmp_path, server):
    from pypdf import PdfWriter
    from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

    def dictionary(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer, text = PdfWriter(), DecodedStreamObject()
    page = writer.add_blank_page(200, 200)
    writer.write(tmp_path / "scan.pdf")
    text.set_data(b"BT /F 12 Tf (Tea costs three.) Tj ET")
    font = dictionary(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    page.update(dictionary(Resources=dictionary(Font=dictionary(F=font))))
    page.replace_contents(text)
    writer.write(tmp_path / "menu.pdf")
    assert found(tmp_path, server, store("menu.pdf"), "tea") == "[1] menu.pdf\nTea costs three."
    with pytest.raises(InputError, match="holds no text, as in a scan"):
        found(tmp_path, server, store("scan.pdf"), "tea")


@pytest.mark.parametrize("mode", ["hybrid", "semantic", "keyword"])
def test_a_hierarchical_document_is_cut_at_its_headings(tmp_path, server, embeddings, mode):
    (tmp_path / "guide.md").write_text(GUIDE)
    tool = hierarchy(search_mode=mode, top_k=1)
    assert origins(found(tmp_path, server, tool, "parcels")) == ["guide.md > Guide > Shipping > Abroad"]
    assert origins(found(tmp_path, server, tool, "heading")) == ["guide.md > Guide > Returns"]
    assert bool(embeddings.requests) == (mode != "keyword")


def test_hybrid_scores_are_weighted_reciprocal_ranks(tmp_path, server):
    (tmp_path / "guide.md").write_text(GUIDE)
    # The other passage is second by meaning and has no keyword: 0.5 / 0.8 * 61 / 62 = 0.615.
    assert len(origins(found(tmp_path, server, hierarchy(min_score=0.61), "parcels"))) == 2
    assert len(origins(found(tmp_path, server, hierarchy(min_score=0.62), "parcels"))) == 1


def test_context_is_written_once_for_each_passage_and_is_searched_but_not_shown(tmp_path, server):
    (tmp_path / "guide.md").write_text(GUIDE)
    cases = [{"input": f"delivery {n}", "ground_truth": "two weeks"} for n in range(12)]
    search = {"candidates": [{"patch": {"model.temperature": 0.9}}]}
    tool = hierarchy(contextual_embeddings=True, top_k=1)
    evaltune.optimize(write_agent(tmp_path, server.url, [tool], cases, metrics=CONTAINS, search=search), workers=0)
    assert sum("<passage>" in request.input for request in server.requests) == 2
    shown = {text for request in server.requests for text in results(request)}
    assert [("two weeks" in text, "About" in text) for text in shown] == [(True, False)]


def test_anthropic_uses_the_embedding_provider(tmp_path, server, embeddings):
    provider = {"provider": "ollama", "name": "nomic-embed-text", "endpoint": server.url}
    cases, tool = write_facts(tmp_path, 2), store(top_k=2)
    path = write_agent(
        tmp_path, server.url, [tool], cases, provider="anthropic", metrics=CONTAINS, embedding_provider=provider
    )
    assert evaltune.evaluate(path, workers=0).loss == 0
    assert {request["model"] for request in embeddings.requests} == {"nomic-embed-text"}


def test_anthropic_without_an_embedding_provider_uses_the_local_model(tmp_path, monkeypatch):
    monkeypatch.setattr("evaltune.models.local.check_installed", lambda: None)
    cases = write_facts(tmp_path, 2)
    file = AgentFile.read(write_agent(tmp_path, None, [store()], cases, provider="anthropic"))
    build_agent(file.spec, catalog := Catalog(file))
    assert {service.name for service in catalog.services} == {"claude-haiku-4-5", DEFAULT_EMBEDDING_MODEL}


def test_refused_embeddings_stop_a_run_before_any_model_call_and_are_asked_again(tmp_path, server, embeddings):
    search = {"candidates": [{"patch": {"tools[name=kb].top_k": 2}}]}
    path = write_agent(tmp_path, server.url, [store()], write_facts(tmp_path, 12), metrics=CONTAINS, search=search)
    embeddings.status = 400
    with pytest.raises(InputError, match=r"text-embedding-3-small.*no such size"):
        evaltune.optimize(path, workers=0)
    assert not server.requests
    embeddings.status = 200
    assert evaltune.optimize(path, workers=0).verdict == "unchanged"


def test_a_local_model_gets_the_passages_with_the_question(tmp_path, monkeypatch):
    monkeypatch.setattr("evaltune.models.local.check_installed", lambda: None)
    (tmp_path / "guide.md").write_text(GUIDE)
    sent = []

    class Model:
        async def call(self, call):
            sent.append(call.payload)
            return Reply({"parts": [{"kind": "text", "content": "ok"}], "stop": "end"})

    def agent(tool):
        model = {"provider": "local", "name": "owner/model"}
        file = AgentFile.of({"name": "a", "model": model, "instructions": {"inline": "Help."}, "tools": [tool]})
        return build_agent(file.spec, Catalog(file))

    (case,) = parse_cases([{"turns": [{"input": "parcels?"}, {"input": "thirty?"}]}], "cases", base=tmp_path)
    first, second = asyncio.run(agent(hierarchy(search_mode="keyword")).answer(case, Model()))
    assert "tools" not in sent[0]
    assert re.fullmatch(r"(?s)Facts\..*two weeks\.\n\nparcels\?", sent[0]["messages"][-1]["content"])
    assert ([use.name for use in second.tools], len(first.retrieved), len(second.retrieved)) == (["kb_search"], 1, 2)
    with pytest.raises(InputError, match=r"tools\[name=f\].*cannot call mcp tools"):
        agent({"type": "mcp", "name": "f", "description": "", "command": "server"})


@pytest.mark.parametrize(
    ("tool", "top", "message"),
    [
        (store("gone"), {}, r"tools\[name=kb\].source: there is no .*gone"),
        (store("s3://bucket/docs"), {}, "remote source is not supported"),
        (store("empty.md"), {}, "holds no text"),
        (store("agent.yaml"), {}, "holds nothing to search"),
        (store("rows.json", vector_field="titel"), {}, "no record has a field 'titel'. Did you mean 'title'"),
        (store("."), {"test_cases": None, "test_cases_file": "rows.json"}, "could look up the answers"),
        (store("rows.json", embedding_model="text-embedding-3-small"), {"provider": "anthropic"}, "embedding_provider"),
    ],
)
def test_a_source_that_cannot_work_is_refused(tmp_path, server, embeddings, tool, top, message):
    (tmp_path / "empty.md").write_text("\n")
    (tmp_path / "rows.json").write_text(json.dumps([{"title": "a", "input": "a", "ground_truth": "b"}]))
    with pytest.raises(InputError, match=message):
        evaltune.evaluate(write_agent(tmp_path, server.url, [tool], [{"input": "a"}], **top), workers=0)
    assert not embeddings.requests
