"""Whole runs against a real Ollama and a real llama.cpp server, with instructions of over 4,096 tokens.

    python -m benchmarks.model_servers --ollama PATH --llama-server PATH

Each server keeps its default context. A prompt was read whole if the server counts at least as many
tokens in it as llama.cpp's tokenizer finds in the instructions and the case. Needs the `local` extra.
conda-forge has both servers. Give each an environment of its own: beside llama.cpp's libraries, Ollama crashes.
"""

import argparse
import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import evaltune
from evaltune.gateway.events import CallAttempted
from evaltune.models.local.weights import find_weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = {
    "billing": ("invoice", "payment", "receipt", "bill"),
    "shipping": ("parcel", "delivery", "package", "shipment"),
}
CHATML = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
RULES = "\n".join(f"Desk {number} is open on weekdays and closed at night." for number in range(100, 400))
INSTRUCTIONS = f"You route tickets.\n{RULES}\nAnswer with the ticket's topic: billing or shipping."
QUESTIONS = ("Where is my {}?", "The {} is wrong.", "I never got the {}.", "Please check the {}.", "Help with a {}")
CASES = [
    {"input": question.format(word), "ground_truth": topic}
    for question in QUESTIONS
    for topic, words in TOPICS.items()
    for word in words
]


def agent(model: dict[str, str], cases: int = len(CASES)) -> dict[str, Any]:
    return {
        "name": "router",
        "model": model | {"name": "smol", "temperature": 1.0, "max_tokens": 16},
        "instructions": {"inline": INSTRUCTIONS},
        "response_format": {"type": "string", "enum": list(TOPICS)},
        "test_cases": CASES[:cases],
        # Reading the instructions for the first time can take minutes on a shared core.
        "execution": {"llm_timeout": 1800},
        "evaluations": {
            "metrics": [{"type": "standard", "metric": "equality"}],
            "optimizer": {"axes": {}, "candidates": [{"model.temperature": 0}], "budget": {"max_calls": 150}},
        },
    }


@contextmanager
def served(command: list[str], folder: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Gives the server's address, and the environment in which its own client finds it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    own = {"HOME": str(folder), "OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": "1", "LLAMA_ARG_PORT": str(port)}
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OLLAMA_")} | own
    with (
        (folder / f"{port}.log").open("w") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            while server.poll() is None:
                with suppress(OSError), OPENER.open(f"{url}/v1/models"):
                    break
                time.sleep(0.5)
            else:
                raise SystemExit(Path(log.name).read_text())
            yield url, environment
        finally:
            server.terminate()


def count_tokens(url: str, text: str) -> int:
    with OPENER.open(f"{url}/tokenize", json.dumps({"content": text}).encode()) as reply:
        return len(json.load(reply)["tokens"])


def whole_run(title: str, model: dict[str, str], sizes: dict[str, int], folder: Path) -> bool:
    heard: list[Any] = []
    result = evaltune.optimize(agent(model), workers=0, output_dir=folder / title, on_event=heard.append)
    attempts = [event for event in heard if isinstance(event, CallAttempted)]
    faults = Counter(str(each.outcome.fault) for each in attempts if each.outcome.fault)
    answers = [each for each in attempts if not each.outcome.fault]
    read = [sum(each.outcome.value["usage"][:3]) for each in answers]
    sent = [sizes[INSTRUCTIONS] + sizes[each.call.payload["messages"][-1]["content"]] for each in answers]
    whole = sum(seen >= least for seen, least in zip(read, sent, strict=True))
    print(
        f"{title}: {result.verdict}. {whole} of {len(answers)} prompts were read whole, at {min(read)} to "
        f"{max(read)} tokens. Failed attempts: {dict(faults) or 'none'}",
        flush=True,
    )
    return whole == len(answers)


def is_refused(title: str, model: dict[str, str], folder: Path) -> bool:
    try:
        evaltune.evaluate(agent(model, cases=1), workers=0, output_dir=folder / title)
    except evaltune.InputError as error:
        print(f"{title}: refused. {error}", flush=True)
        return "context is too short" in str(error)
    print(f"{title}: SCORED, on a part of the prompt")
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ollama", default="ollama")
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--threads", default=str(os.cpu_count()))
    parser.add_argument("--slots", default="1", help="llama.cpp's; -1 is its default of 4, which share one context")
    parser.add_argument("--only", choices=("ollama", "llama.cpp"))
    options = parser.parse_args()
    weights = find_weights(MODEL, print, embeddings=False)
    llama = [options.llama_server, "--model", str(weights), "--threads", options.threads]
    passed = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with served([*llama, "--ctx-size", "4096"], folder) as (url, _):
            sizes = {text: count_tokens(url, text) for text in (INSTRUCTIONS, *(case["input"] for case in CASES))}
            print(f"The instructions have {sizes[INSTRUCTIONS]} tokens.", flush=True)
            assert sizes[INSTRUCTIONS] > 4096
            passed.append(is_refused("llama.cpp with 4096", {"provider": "openai", "endpoint": f"{url}/v1"}, folder))
        if options.only != "llama.cpp":
            with served([options.ollama, "serve"], folder) as (url, environment):
                lines = (f"FROM {weights}", f'TEMPLATE """{CHATML}"""', f"PARAMETER num_thread {options.threads}")
                (folder / "Modelfile").write_text("\n".join(lines))
                create = [options.ollama, "create", "smol"]
                subprocess.run(create, cwd=folder, env=environment, check=True, capture_output=True)
                passed.append(whole_run("Ollama", {"provider": "ollama", "endpoint": url}, sizes, folder))
                passed.append(is_refused("Ollama as openai", {"provider": "openai", "endpoint": f"{url}/v1"}, folder))
        if options.only != "ollama":
            with served([*llama, "--parallel", options.slots], folder) as (url, _):
                passed.append(whole_run("llama.cpp", {"provider": "openai", "endpoint": f"{url}/v1"}, sizes, folder))
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
