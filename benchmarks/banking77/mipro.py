"""Runs DSPy's MIPROv2 on the Banking77 suite, against the same local server that evaltune uses.

DSPy is no dependency of evaltune, so give it an environment of its own:

    uv venv /tmp/dspy && uv pip install --python /tmp/dspy ".[local]" dspy==3.5.1
    /tmp/dspy/bin/python benchmarks/banking77/mipro.py DATA_DIR OUT_DIR --seeds 0 1 2

Writes OUT_DIR/mipro-SEED.json, and the suite to OUT_DIR/suite-SEED. Calls are counted at the server's
door, so answers from DSPy's cache are free; that cache starts empty for each seed.
"""

import argparse
import json
import sys
import threading
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any, Literal

import dspy
from dspy.adapters.base import Prompt
from dspy.lm15 import Message
from scoring import accuracy_on_test, chat_turns
from suite import FIRST_DRAFT, INTENTS, MAX_DEMOS, MAX_TOKENS, MODEL, TEMPERATURE, build, read_cases

from evaltune.models.local import LocalServer, label_grammar, serve

# The candidate counts and the 10 trials are those of auto="light", which comes to about 600 calls here.
# It may use as many demos as evaltune, where its default is 4.
OPTIMIZER = {"auto": "light", "max_labeled_demos": MAX_DEMOS, "max_bootstrapped_demos": 4}
# A one-step program has no structure worth the two calls a candidate that describing it costs.
COMPILE = {"program_aware_proposer": False}
PROPOSER_MAX_TOKENS = 200

# What the server may answer, by the model name that DSPy asks for.
GRAMMARS = {
    "task": label_grammar(INTENTS),
    "marked-task": label_grammar(f"[[ ## intent ## ]]\n{intent}\n\n[[ ## completed ## ]]" for intent in INTENTS),
}


class PlainTurnsAdapter(dspy.Adapter):
    """Sends the task as evaltune does: a system prompt, demos as chat turns, and a bare label back.

    The proposer is asked in plain words too. Shown DSPy's template, a 360M model proposes the
    template's own placeholder, "{proposed_instruction}", as the new instruction.
    """

    def format(self, signature: Any, demos: Any, inputs: Any) -> Any:
        if "intent" in signature.output_fields:
            text = inputs["message"]
        else:
            ((wanted, field),) = signature.output_fields.items()
            given = [f"{name}:\n{value}" for name, value in inputs.items() if name in signature.input_fields]
            text = "\n\n".join([*given, f"Reply with the {wanted} only. {field.json_schema_extra['desc']}"])
        system, *turns = chat_turns(signature.instructions, plain_demos(demos), text)
        messages = [getattr(Message, turn["role"])(turn["content"]) for turn in turns]
        return Prompt(system=system["content"], messages=messages)

    def parse(self, signature: Any, completion: str) -> dict[str, Any]:
        return dict.fromkeys(signature.output_fields, completion.strip())


def plain_demos(demos: Any) -> list[dict[str, str]]:
    return [{"input": demo["message"], "output": demo["intent"]} for demo in demos]


@contextmanager
def counting_relay(server: LocalServer, calls: Counter[str]) -> Iterator[str]:
    """A base URL that counts each call by model name, and holds task calls to the labels."""

    class Relay(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            calls[body["model"]] += 1
            if body["model"] in GRAMMARS:
                body["grammar"] = GRAMMARS[body["model"]]
            request = urllib.request.Request(
                f"{server.base_url}/chat/completions",
                json.dumps(body).encode(),
                {"Authorization": self.headers["Authorization"]},
            )
            with urllib.request.urlopen(request) as reply:
                self.send_response(reply.status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(reply.read())

        def log_message(self, *_: object) -> None:
            pass

    with HTTPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{relay.server_port}/v1"
        finally:
            relay.shutdown()


def language_model(name: str, url: str, server: LocalServer, **settings: Any) -> Any:
    return dspy.LM(f"openai/{name}", model_type="chat", api_base=url, api_key=server.api_key, **settings)


def examples(suite: Path, split: str) -> list[Any]:
    return [
        dspy.Example(message=case["input"], intent=case["ground_truth"]).with_inputs("message")
        for case in read_cases(suite, split)
    ]


def first_draft() -> Any:
    fields = {"message": (str, dspy.InputField()), "intent": (Literal[*INTENTS], dspy.OutputField())}
    return dspy.Predict(dspy.make_signature(fields, FIRST_DRAFT))


def is_right(example: Any, prediction: Any, trace: Any = None) -> bool:
    return bool(example.intent == prediction.intent)


def optimize(server: LocalServer, suite: Path, seed: int) -> dict[str, Any]:
    calls: Counter[str] = Counter()
    started = time.monotonic()
    with counting_relay(server, calls) as url:
        task = language_model("task", url, server, temperature=TEMPERATURE, max_tokens=MAX_TOKENS)
        proposer = language_model("proposer", url, server, max_tokens=PROPOSER_MAX_TOKENS)
        with dspy.context(lm=task, adapter=PlainTurnsAdapter()):
            mipro = dspy.MIPROv2(is_right, proposer, task, num_threads=server.slots, seed=seed, **OPTIMIZER)
            train, validation = examples(suite, "train"), examples(suite, "validation")
            tuned = mipro.compile(first_draft(), trainset=train, valset=validation, **COMPILE)
    seconds = round(time.monotonic() - started)
    found = {"instructions": tuned.signature.instructions, "demos": plain_demos(tuned.demos)}
    return {
        "seed": seed,
        "calls": calls.total(),
        "proposer_calls": calls["proposer"],
        "test_accuracy": accuracy_on_test(server, suite, **found, temperature=TEMPERATURE),
        "first_draft_test_accuracy": accuracy_on_test(
            server, suite, instructions=FIRST_DRAFT, demos=[], temperature=TEMPERATURE
        ),
        "validation_accuracy": tuned.score / 100,
        "seconds": seconds,
        "settings": {"dspy": dspy.__version__, "adapter": "plain turns", **OPTIMIZER, **COMPILE},
        **found,
    }


def compare_adapters(server: LocalServer, suite: Path, seed: int) -> dict[str, Any]:
    """Validation accuracy of one set of demos under DSPy's own format and under plain turns."""
    program = dspy.LabeledFewShot(MAX_DEMOS).compile(first_draft(), trainset=examples(suite, "train"))
    evaluate = dspy.Evaluate(devset=examples(suite, "validation"), metric=is_right, num_threads=server.slots)
    accuracy = {}
    with counting_relay(server, Counter()) as url:
        for name, adapter in {"marked-task": dspy.ChatAdapter(), "task": PlainTurnsAdapter()}.items():
            lm = language_model(name, url, server, temperature=TEMPERATURE, max_tokens=64)
            with dspy.context(lm=lm, adapter=adapter):
                accuracy[type(adapter).__name__] = evaluate(program).score / 100
    return {"seed": seed, **accuracy}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--compare-adapters", action="store_true", help=compare_adapters.__doc__)
    args = parser.parse_args()
    name, measure = ("adapters", compare_adapters) if args.compare_adapters else ("mipro", optimize)
    with serve(MODEL, notify=lambda line: print(line, file=sys.stderr)) as server:
        for seed in args.seeds:
            dspy.configure_cache(enable_disk_cache=False, enable_memory_cache=True)
            suite = build(args.data, args.out / f"suite-{seed}", seed).parent
            result = measure(server, suite, seed)
            (args.out / f"{name}-{seed}.json").write_text(json.dumps(result, indent=2) + "\n", "utf-8")


if __name__ == "__main__":
    main()
