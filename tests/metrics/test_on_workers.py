"""Agents and metrics are built on the driver, pickled, and run on Ray's workers."""

import json
import shutil
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import evaltune
from evaltune.rollouts import remote
from tests.support.judges import JUDGE, blocks, verdicts
from tests.support.own_code import write
from tests.support.router import chance
from tests.support.server import ModelServer, Say
from tests.support.tools import Embeddings, results

SHOP = Path(__file__).parents[1] / "support" / "mcp_shop.py"
ITEMS = ["tea", "rice", "salt", "flour", "pepper", "vinegar"]
SECRETS = {
    name: f"sk-{name.lower()}-8f3a61c9d27e4b50" for name in ("MODEL_KEY", "SHOP_TOKEN", "DB_PASSWORD", "UNUSED_KEY")
}
FILES = {
    "kb/stock.md": "\n".join(f"# {item}\nWe keep {item} on shelf {n}.\n" for n, item in enumerate(ITEMS)),
    "mine.py": """
        def double(number: int):
            return 2 * number

        def is_short(ctx):
            return 1 / (len(ctx.turn_input) - 3) if ctx.tool_invocations and ctx.retrieval_context else 0

        class Asking:
            def __init__(self, prefix):
                self.prefix = prefix

            async def score(self, ctx):
                return float(ctx.ask(self.prefix + ctx.agent_response))
    """,
    ".env": "".join(f"{name}={value}\n" for name, value in SECRETS.items()),
}


@dataclass
class Length(evaltune.Metric):
    most: int

    def score(self, ctx):
        return len(ctx.turn_input) / self.most


def models(request):
    if request.model == JUDGE:
        if request.input.startswith("Rate"):
            return str(chance(request.input))
        if blocks(request.input).get("input") == "salt" and "panel" not in request.system:
            return "I cannot say."
        return verdicts(request.input, lambda shown, _: {"reason": "So.", "score": round(10 * chance(shown))})
    item, seen = request.turns[0], results(request)
    if not seen:
        tools = [("double", {"number": len(item)}), ("price", {"item": item}), ("kb_search", {"query": item})]
        return Say(tools=(*tools, ("manual_search", {"query": item}))[item == "rice" :])
    # One answer breaks response_format, and one offers every label, which `contains` knows only from the suite.
    label = {"vinegar": 5, "flour": "cheap or dear"}.get(item, "cheap")
    return {"label": label, "count": len(item), "text": " ".join(seen)}


def agent(url):
    server = {"provider": "openai", "endpoint": url, "api_key": "${MODEL_KEY}"}
    unused = {"provider": "openai", "name": "gpt-4o", "api_key": SECRETS["UNUSED_KEY"]}
    source = {"description": "Stock.", "source": "kb", "top_k": 1}
    database = {"provider": "postgres", "connection_string": f"postgresql://me:{SECRETS['DB_PASSWORD']}@localhost/kb"}
    tools = [
        {"type": "function", "name": "double", "description": "Doubles.", "file": "mine.py", "function": "double"},
        {"type": "mcp", "name": "shop", "description": "Shop.", "command": sys.executable, "args": ["shop.py"]}
        | {"env": {"TOKEN": "${SHOP_TOKEN}"}},
        {"type": "vectorstore", "name": "kb", "database": database, **source},
        {"type": "hierarchical_document", "name": "manual", "contextual_embeddings": False, **source},
    ]
    paths = {"label": ("equality", "macro_f1", "contains", "regex"), "count": ("numeric",), "text": ("bleu", "rouge")}
    metrics = [
        *({"type": "standard", "metric": name, "response_path": path} for path in paths for name in paths[path]),
        {"type": "standard", "metric": "expected_tools"},
        {"type": "standard", "metric": "regex", "name": "dear", "pattern": "dear", "model": unused},
        {"type": "code", "grader": "mine.py:is_short"},
        {"type": "code", "grader": "mine.py:Asking", "params": {"prefix": "Rate "}, "judge_calls": 1},
        {"type": "code", "name": "length", "grader": Length(10).score},
        {"type": "geval", "name": "helpful", "criteria": "It helps."},
        {"type": "rag", "metric_type": "faithfulness"},
        {"type": "panel", "rounds": 1},
    ]
    cases = [
        {
            "input": item,
            "ground_truth": json.dumps({"label": ("dear", "cheap")[n % 2], "count": 4, "text": f"{item} costs 4"}),
            "expected_tools": ["double", "price"],
        }
        for n, item in enumerate(ITEMS)
    ]
    fields = {"label": {"type": "string"}, "count": {"type": "integer"}, "text": {"type": "string"}}
    return {
        "name": "everything",
        "model": server | {"name": "a-model-with-no-price"},
        "instructions": {"inline": "Help."},
        "response_format": {"type": "object", "properties": fields, "required": list(fields)},
        "tools": tools,
        "test_cases": cases,
        "evaluations": {"model": server | {"name": JUDGE}, "metrics": metrics},
    }


def test_every_metric_and_tool_gives_the_same_on_ray_and_no_job_holds_a_secret(monkeypatch):
    write(FILES)
    shutil.copy(SHOP, "shop.py")
    sent, pack = [], remote.pack
    monkeypatch.setattr(remote, "pack", lambda *arguments: sent.append(pack(*arguments)) or sent[-1])

    def evaluated(workers):
        embeddings.requests, server.requests = [], []
        result = evaltune.evaluate(agent(server.url), workers=workers, output_dir=f"{workers}")
        fields = {key: value for key, value in asdict(result).items() if key not in ("per_case", "folder", "rows")}
        fields["rows"] = [(row["answer"], row["metrics"], row["reasons"]) for row in result.rows]
        asked = sorted(request.key for request in server.requests), sorted(embeddings.texts)
        return fields | {"usd": round(result.usd, 9)}, asked

    embeddings = Embeddings()
    with ModelServer(models, routes=[embeddings.route]) as server:
        alone, on_ray = evaluated(0), evaluated(2)

    assert on_ray == alone
    result = alone[0]
    assert all(0 < score < 1 for score in result["metrics"].values()) and len(result["metrics"]) == 15 + 4
    assert (result["failures"].keys(), result["ungraded"]) == ({"unparseable", "grader"}, 1)
    assert "a-model-with-no-price" in result["unpriced"]
    assert any(b"Help." in job.data for job in sent) and any(b"It helps." in job.data for job in sent)
    assert [name for name, secret in SECRETS.items() if any(secret.encode() in job.data for job in sent)] == []
