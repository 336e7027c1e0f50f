"""Retrieval over XQuAD with the local embedding model, and a run that tunes `top_k` for the local chat model.

    python -m benchmarks.xquad DATA_DIR OUT_DIR

DATA_DIR holds the published xquad.en.json (CC BY-SA 4.0): Artetxe, Ruder and Yogatama (2019), "On the
cross-lingual transferability of monolingual representations", drawn from SQuAD (Rajpurkar et al., 2016).
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import evaltune
from evaltune.models.local import DEFAULT_EMBEDDING_MODEL
from tests.support.server import ModelServer, Request, Say
from tests.support.tools import results

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTIONS = 200
CHUNK_TOKENS = 64


def build(data: Path, out: Path, seed: int) -> dict[str, Any]:
    """Writes one file for each article, and gives the agent."""
    articles = json.loads((data / "xquad.en.json").read_text())["data"]
    (out / "articles").mkdir(parents=True, exist_ok=True)
    cases = []
    for number, article in enumerate(articles):
        paragraphs = article["paragraphs"]
        (out / "articles" / f"{number}.txt").write_text("\n\n".join(p["context"] for p in paragraphs))
        cases += [
            {"input": asked["question"], "ground_truth": asked["answers"][0]["text"]}
            for paragraph in paragraphs
            for asked in paragraph["qas"]
        ]
    tool = {"type": "vectorstore", "name": "wiki", "description": "Passages from Wikipedia:", "top_k": 1}
    tool |= {"source": str(out / "articles"), "chunk_size": CHUNK_TOKENS, "chunk_overlap": 0}
    axis = {"path": "tools[name=wiki].top_k", "type": "int", "range": [1, 5]}
    return {
        "name": "xquad",
        "model": {"provider": "local", "name": MODEL, "temperature": 0, "max_tokens": 32},
        "embedding_provider": {"provider": "local", "name": DEFAULT_EMBEDDING_MODEL},
        "instructions": {"inline": "Answer the last question in a few words, taken from the passages."},
        "tools": [tool],
        "test_cases": random.Random(seed).sample(cases, QUESTIONS),
        "evaluations": {
            "metrics": [{"type": "standard", "metric": "contains", "case_insensitive": True}],
            "optimizer": {"axes": {"numeric": [axis]}, "max_cycles": 1, "seed": seed},
        },
    }


def echo(request: Request) -> Say | str:
    """Answers with the passages, so that `contains` measures retrieval alone."""
    found = results(request)
    return found[0] if found else Say(tools=(("wiki_search", {"query": request.input}),))


def measure_retrieval(agent: dict[str, Any], out: Path) -> None:
    with ModelServer(echo) as server:
        model = {"provider": "ollama", "name": "echo", "endpoint": server.url}
        for top_k in (1, 3, 5):
            before = len(server.requests)
            tools = [agent["tools"][0] | {"top_k": top_k}]
            found = evaltune.evaluate(agent | {"model": model, "tools": tools}, workers=0, output_dir=out)
            print(
                f"top_k {top_k}: the passages hold the answer for {1 - found.loss:.1%} of {found.cases} "
                f"questions (95% interval {1 - found.high:.1%} to {1 - found.low:.1%}); "
                f"{found.calls - len(server.requests) + before} new embedding calls",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-calls", type=int, default=380, help="chat and embedding calls together")
    given = parser.parse_args()
    out = given.out.resolve()
    agent = build(given.data, out, given.seed)
    measure_retrieval(agent, out / "results")
    run = evaltune.optimize(agent, workers=0, output_dir=out / "results", max_calls=given.max_calls, progress="plain")
    print(run)


if __name__ == "__main__":
    main()
