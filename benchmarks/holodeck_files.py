"""Scores each HoloDeck agent under a folder against a loopback server, or says why it is refused.

    python -m benchmarks.holodeck_files FOLDER

It works on a copy. Sources, `npx` servers, models and the judge are stand-ins, and telemetry is off, so this
shows that the files run and nothing about how well.
"""

import argparse
import json
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import evaltune
from evaltune.errors import InputError
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.yaml_file import read_yaml
from tests.support.judges import verdicts
from tests.support.server import ModelServer, Request, Say
from tests.support.tools import Embeddings, offered, results

SHOP = Path(__file__).parent.parent / "tests" / "support" / "mcp_shop.py"
TEXT = "Stand-in text."


def stand_in(request: Request) -> Say | str | dict[str, Any]:
    """Uses every source and one MCP tool, and then fills in the schema. As a judge it gives 7."""
    if "\nCode: " in f"\n{request.input}":
        return verdicts(request.input, lambda *_: {"reason": "A stand-in.", "score": 7})
    tools = offered(request)
    if tools and not results(request):
        calls = [(name, {"query": TEXT}) for name in tools if name.endswith("_search")]
        return Say(tools=(*calls, *[("price", {"item": "tea"})] * ("price" in tools)))
    return example(request.schema) if request.schema else TEXT


def example(schema: dict[str, Any]) -> Any:
    if "enum" in schema:
        return schema["enum"][0]
    if schema["type"] == "object":
        return {key: example(part) for key, part in schema["properties"].items()}
    return {"array": [], "number": 1, "string": TEXT}[schema["type"]]


def write_sources(path: Path) -> None:
    for tool in read_yaml(path).get("tools", []):
        if "source" in tool:
            source = path.parent / tool["source"]
            source.parent.mkdir(exist_ok=True)
            searched = tool.get("vector_field", [])
            fields = [*([searched] if isinstance(searched, str) else searched), *tool.get("meta_fields", [])]
            record = dict.fromkeys([tool.get("id_field", "id"), *fields], TEXT)
            source.write_text(json.dumps([record]) if source.suffix == ".json" else TEXT)


def use_stand_ins(folder: Path, url: str) -> None:
    npx = folder / "npx"
    npx.write_text(f"#!/bin/sh\nexec {shlex.join([sys.executable, str(SHOP)])}\n")
    npx.chmod(0o755)
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
    os.environ.update(dict.fromkeys(["OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "AZURE_OPENAI_ENDPOINT"], url))
    names = ["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_DEPLOYMENT_NAME"]
    os.environ.update(dict.fromkeys(names, "stand-in"), OTEL_SDK_DISABLED="true")
    for path in folder.rglob("*.yaml"):
        path.write_text(path.read_text().replace("http://localhost:11434", url))


def score(file: AgentFile, server: ModelServer, output: Path) -> str:
    server.requests.clear()
    try:
        result = evaltune.evaluate(file, workers=0, output_dir=output, fresh=True)
    except InputError as error:
        return "  Refused: " + " ".join(str(error).replace(f"{file.source}: ", "").split())
    used = sum(len(results(request)) for request in server.requests)
    return (
        f"  {result.cases} cases, {result.failed} failed, {result.ungraded} ungraded, "
        f"{result.calls} calls, {used} tool results. Metrics: {', '.join(result.metrics)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ModelServer(stand_in, routes=[Embeddings().route]) as server:
        copy = shutil.copytree(given.folder, Path(scratch) / "copy")
        use_stand_ins(copy, server.url)
        for path in sorted(copy.rglob("*agent.yaml")):
            write_sources(path)
            print(f"{path.relative_to(copy)}:")
            file = AgentFile.read(path).with_settings({("observability", "enabled"): False})
            print(outcome := score(file, server, Path(scratch) / "results"))
            if "allow_self_judge" in outcome:
                allowed = file.with_settings({("evaluations", "allow_self_judge"): True})
                print("  With that:" + score(allowed, server, Path(scratch) / "results")[1:])


if __name__ == "__main__":
    main()
